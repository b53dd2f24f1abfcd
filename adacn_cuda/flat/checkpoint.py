"""The checkpoint format: torch.optim's, with the optimizer's name and a version in every group.

torch.distributed.checkpoint drops anything that is not in a group or in a parameter's state.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from .options import Group
from .sharding import is_dtensor, local, placed_like

FORMAT_VERSION = 1


def stamp(optimizer: str) -> Group:
    return {"optimizer": optimizer, "format_version": FORMAT_VERSION}


def _own_storage(value: Any) -> Any:
    """The same memory, under a storage that ends where the tensor does.

    Given views, pickle and deepcopy would write out a whole flat buffer for every one of them.
    """
    if not isinstance(value, Tensor):
        return value
    if is_dtensor(value):
        return placed_like(_own_storage(local(value)), value, value.shape)
    if value._base is None:
        return value
    if not value.numel() or value.device.type not in ("cpu", "cuda"):
        return value.clone()
    start = int(value.storage_offset()) * value.itemsize
    last = sum((n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True))
    storage = value.untyped_storage()[start : start + (last + 1) * value.itemsize]
    return value.new_empty(0).set_(storage, 0, value.shape, value.stride())


def export(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Plain dictionaries. Whatever else users have put in the state comes through as it is."""
    return {
        key: {k: _own_storage(v) for k, v in entry.items()} if isinstance(entry, dict) else entry
        for key, entry in state.items()
    }


def check_groups(saved: Sequence[Group], current: Sequence[Group], optimizer: str) -> None:
    sizes, expected = ([len(group["params"]) for group in groups] for groups in (saved, current))
    for group in saved:
        if group.get("optimizer") != optimizer:
            source = group.get("optimizer", "another optimizer")
            raise ValueError(f"this checkpoint was saved by {source}, not by {optimizer}")
        if group.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"this checkpoint has format version {group.get('format_version')}, and this "
                f"release reads version {FORMAT_VERSION}; upgrade adacn-cuda"
            )
    if sizes != expected:
        raise ValueError(
            f"the checkpoint's parameter groups have sizes {sizes} but the optimizer's have "
            f"{expected}; create the optimizer with the groups that it was saved with"
        )


def check_entry(entry: Mapping[str, Any], shapes: Mapping[str, Size], what: str) -> None:
    for key, shape in shapes.items():
        if key not in entry:
            raise ValueError(f"{what} has no {key!r}")
        if (found := torch.as_tensor(entry[key]).shape) != shape:
            raise ValueError(
                f"{what} has {key!r} of shape {tuple(found)} where {tuple(shape)} is needed; it "
                "belongs to another model. After resizing a parameter, `del optimizer.state[p]`"
            )
