"""AdaCN's step as hooks of the backward pass."""

import gc
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp import GradScaler

from ..flat.buckets import AdaCNBucket

if TYPE_CHECKING:
    from .optimizer import AdaCN

NO_SCALER = "step_in_backward() cannot unscale gradients; delete the GradScaler, or use bfloat16"


def _refuse_scalers() -> None:
    """A scaler meets the optimizer only after the backward pass, too late to save the weights."""

    def in_use() -> bool:
        scalers = (each for each in gc.get_objects() if issubclass(type(each), GradScaler))
        return any(getattr(scaler, "_scale", None) is not None for scaler in scalers)

    if in_use():
        gc.collect()  # it may be garbage
        if in_use():
            raise RuntimeError(NO_SCALER)


class InBackward:
    """The hooks of `AdaCN.step_in_backward`. They do not keep the optimizer alive."""

    def __init__(self, optimizer: "AdaCN") -> None:
        self._optimizer = weakref.ref(optimizer)
        self._buckets: dict[int, AdaCNBucket] = {}
        self._handles: dict[int, Any] = {}
        self._cleared = False  # whether the first backward pass was found to be unscaled

    def attach(self, buckets: Sequence[AdaCNBucket]) -> None:
        self._buckets = {id(bucket.slots[0].param): bucket for bucket in buckets}
        optimizer = self._optimizer

        def hook(param: Tensor) -> None:
            if (alive := optimizer()) and alive._in_backward:
                alive._in_backward._step(alive, param)

        for key, bucket in self._buckets.items():
            if key not in self._handles and bucket.slots[0].param.requires_grad:
                self._handles[key] = bucket.slots[0].param.register_post_accumulate_grad_hook(hook)

    def _step(self, optimizer: "AdaCN", param: Tensor) -> None:
        if not self._cleared:
            _refuse_scalers()
            self._cleared = True
        # Checking every parameter from every hook would take quadratic time.
        bucket = self._buckets.get(id(param))
        if not (bucket and bucket.table.in_place() and optimizer._state_in_sync()):
            optimizer._sync()
        if bucket := self._buckets.get(id(param)):
            optimizer._update([bucket])
            param.grad = None

    def remove(self) -> None:
        for handle in self._handles.values():
            handle.remove()
        self._buckets = {}
        if (optimizer := self._optimizer()) and optimizer._in_backward is self:
            optimizer._in_backward = optimizer._watched = None
