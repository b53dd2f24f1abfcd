"""Catches a forward pass that was made outside the closure, where no trial can repeat it."""

from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from .derivatives import graph_of, leaves_of
from .modules import tensors_in
from .usage import misuse


def _operands(args: Any, kwargs: Any) -> Iterable[Tensor]:
    return tensors_in((args, *(kwargs or {}).values()))


class OutsideResults:
    """The tensors that the loss was computed from, that came from the parameters by operations
    that were not seen, and that are still there to be used by the second run.
    """

    def __init__(self) -> None:
        self._made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._taken: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._stale: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def take(self, args: Any, kwargs: Any = None) -> None:
        for tensor in _operands(args, kwargs):
            if tensor.requires_grad and id(tensor) not in self._made and not tensor.is_leaf:
                self._taken[id(tensor)] = tensor

    def make(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._made[id(tensor)] = tensor

    def sift(self, loss: Tensor, params: Collection[Tensor]) -> None:
        self.take(loss)
        nodes = set(graph_of(loss))
        storages = {param.untyped_storage() for param in params}
        for key, tensor in list(self._taken.items()):
            if tensor.grad_fn not in nodes or tensor.layout != loss.layout:
                continue
            moves_along = tensor.untyped_storage() in storages  # a view of a parameter
            if not moves_along and any(leaf in params for leaf in leaves_of(graph_of(tensor))):
                self._stale[key] = tensor
        self._taken.clear()

    def __bool__(self) -> bool:
        return bool(self._stale)

    def refuse(self, args: Any, kwargs: Any = None) -> None:
        for tensor in _operands(args, kwargs):
            if id(tensor) in self._stale:
                raise misuse(
                    f"uses a tensor of shape {tuple(tensor.shape)} that was computed from the "
                    "weights outside it, so its loss cannot follow them. Move the whole forward "
                    "pass into the closure"
                )
