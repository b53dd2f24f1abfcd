"""Parameters that are DTensors: their local parts, and sums over the ranks that share them."""

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Size, Tensor

from . import ranks

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then there are none
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def local_like(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's part of `tensor`, if it were placed as `like` is."""
    if not is_dtensor(like):
        return tensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import distribute_tensor

    if not is_dtensor(tensor):
        tensor = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    elif tensor.placements != like.placements:
        tensor = tensor.redistribute(placements=like.placements)
    part = local(tensor)
    return part.wait() if isinstance(part, AsyncCollectiveTensor) else part


@dataclass(frozen=True)
class Sharding:
    """The mesh dimensions along which a parameter is cut."""

    mesh: Any
    dims: tuple[int, ...]

    def all_reduce(self, tensor: Tensor) -> None:
        for dim in self.dims:
            ranks.all_reduce(tensor, self.mesh.get_group(dim))


def sharding_of(param: Tensor) -> Sharding | None:
    if not is_dtensor(param):
        return None
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(
            "a parameter with a Partial placement cannot be optimized; reduce it first"
        )
    cuts = (dim for dim, placement in enumerate(param.placements) if not placement.is_replicate())
    return Sharding(param.device_mesh, tuple(cuts))


def cuts_rows(param: Tensor) -> bool:
    """Whether a slice along dim 0 is spread over ranks."""
    return is_dtensor(param) and any(getattr(p, "dim", 0) != 0 for p in param.placements)


def first_index(param: Tensor) -> int:
    """The logical index, in the whole parameter, of this rank's first element."""
    if not is_dtensor(param):
        return 0
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offset = compute_local_shape_and_global_offset(
        param.shape, param.device_mesh, param.placements
    )
    return sum(at * Size(param.shape[dim + 1 :]).numel() for dim, at in enumerate(offset))


def placed_like(part: Tensor, param: Tensor, shape: Size) -> Tensor:
    """Wraps this rank's `part` of a tensor that is cut as `param` is, without copying it.

    `DTensor.from_local` would move a part that is offloaded to the CPU to the mesh's device.
    """
    if not is_dtensor(param):
        return part
    spec: Any = param._spec
    stride = torch.empty(shape, device="meta").stride()
    meta = spec.tensor_meta._replace(shape=shape, stride=stride, dtype=part.dtype)
    kind: Any = type(param)
    return kind(part, replace(spec, tensor_meta=meta), requires_grad=False)
