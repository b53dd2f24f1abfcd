"""Warns about skipped updates, without waiting for the device that counts them."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .devices import capturing

GPU_INTERVAL = 8  # steps between looks; a look costs two launches


class SkipMonitor:
    def __init__(self, message: str, known: float = 0) -> None:
        self._message = message
        self._known = known
        self._reported = 0.0
        self._countdown = 0
        self._count: Tensor | None = None
        self._arrival: torch.Event | None = None

    def after_step(self, device: torch.device, count: Callable[[], Tensor]) -> None:
        """Reports the count that was sent for earlier, and sends for the next."""
        if capturing(device) or (self._arrival and not self._arrival.query()):
            return
        new = 0.0 if self._count is None else self._count.item() - self._known
        self._count = self._arrival = None
        self._countdown -= 1
        if device.type != "cuda":
            self._count = count()
        elif self._countdown <= 0:
            self._countdown = GPU_INTERVAL
            self._count = count().to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(device).record_event()
        if new > 0 and new >= 2 * self._reported:  # on each doubling, so that logs stay short
            self._reported = new
            warnings.warn(self._message.format(int(new)), RuntimeWarning, stacklevel=2)
