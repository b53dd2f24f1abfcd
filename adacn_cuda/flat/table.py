"""The table that one call passes to the kernels: tensor addresses, then hyperparameters."""

import struct
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..backends import native
from ..records import Value
from .sharding import local, local_like
from .slots import Slot, check_tensor

WEIGHTS, GRADIENTS, PRODUCTS = range(3)
EMPTY = 16  # stands for the address of an empty tensor, since null means that there is none


class PythonReader:
    """csrc/tensors.h's Reader, for when the extension is missing or cannot see the device."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._known = self._signatures(parameters)

    @staticmethod
    def _signatures(parameters: list[Tensor]) -> list[tuple[Any, ...]]:
        return [(p.data_ptr(), p.device, p.dtype, p.shape, p.stride()) for p in parameters]

    def unchanged(self, parameters: list[Tensor]) -> bool:
        return self._signatures(parameters) == self._known

    def read(self, tensors: list[Tensor | None], out: int) -> range:
        return range(len(tensors))


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Table:
    """Filled on the host, then sent. Each sending is a fresh copy, which no later one can touch."""

    def __init__(self, slots: Sequence[Slot], arrays: int, values: int, device: torch.device):
        self._slots, self._device = slots, device
        self.params = [slot.param for slot in slots]
        self._staged = [i for i, slot in enumerate(slots) if slot.staged]
        self._start = arrays * len(slots)
        self._format = struct.Struct(f"{values}d")
        self._bytes = bytearray(8 * (self._start + values))
        self._words = memoryview(self._bytes).cast("q")
        self._host = torch.frombuffer(self._bytes, dtype=torch.int64)
        self.sent = self._host
        self.captured: list[Tensor] = []  # what CUDA graphs copy their tables from
        self.operands: list[list[Any]] = [[] for _ in range(arrays)]
        self._complete = [False] * arrays  # whether an array is known to have no None
        self.locate()

    def _parts(self) -> list[Tensor]:
        return list(map(local, self.params)) if self._slots[0].sharding else self.params

    def locate(self) -> None:
        """Notes where the parameters are now."""
        parts = self.operands[WEIGHTS] = list(self._parts())
        fast = native.extension() is not None and self._device == self._slots[0].device
        self._reader = native.extension().Reader(parts) if fast else PythonReader(parts)
        for i, part in enumerate(parts):
            self._words[i] = part.data_ptr()

    def in_place(self) -> bool:
        return self._reader.unchanged(self._parts())

    def point(self, array: int, tensors: list[Tensor | None]) -> None:
        """Fills one array with a tensor or None per parameter, copying any in another layout."""
        if self._slots[0].sharding:
            pairs = zip(tensors, self.params, strict=True)
            tensors = [t if t is None else local_like(t, param) for t, param in pairs]
        first = array * len(tensors)
        others = self._reader.read(tensors, self._host.data_ptr() + 8 * first)
        self._complete[array] = not others
        for i in {*others, *self._staged}:
            tensor, slot = tensors[i], self._slots[i]
            if tensor is not None:
                tensors[i] = tensor = self._walkable(tensor, slot)
            self._words[first + i] = 0 if tensor is None else tensor.data_ptr() or EMPTY
        self.operands[array] = tensors

    @staticmethod
    def _walkable(tensor: Tensor, slot: Slot) -> Tensor:
        check_tensor(tensor, f"the gradient of parameter {slot.ordinal}")
        if slot.device.type == "meta":
            raise RuntimeError(f"parameter {slot.ordinal} is on the meta device; materialize it")
        if tensor.shape != slot.shape:
            raise ValueError(
                f"parameter {slot.ordinal} has shape {tuple(slot.shape)} but its gradient has "
                f"{tuple(tensor.shape)}; call zero_grad() after resizing a parameter"
            )
        fits = tensor.dtype == slot.dtype and tensor.device == slot.device and tensor.data_ptr()
        return tensor if fits and slot.is_arranged(tensor) else slot.stage(tensor)

    def active(self) -> list[Tensor]:
        """The parameters that have a gradient."""
        if self._complete[GRADIENTS]:
            return self.params
        count = len(self.params)
        return list(compress(self.params, self._words[count : 2 * count]))

    def stage_weights(self) -> None:
        for i in self._staged:
            copy = self.operands[WEIGHTS][i] = self._slots[i].stage(local(self.params[i]))
            self._words[i] = copy.data_ptr()

    def write_back(self) -> None:
        """Copies them all, since under DDP only the device knows which moved. Bumps no version."""
        for i in self._staged:
            local(self.params[i]).data.copy_(self.operands[WEIGHTS][i])

    def release(self) -> None:
        """Lets go of gradients and products. Their addresses still say who takes part."""
        self.operands[GRADIENTS:] = [[] for _ in self.operands[GRADIENTS:]]

    def send(self, values: Sequence[Value]) -> None:
        late = [(i, value) for i, value in enumerate(values) if isinstance(value, Tensor)]
        if late:
            if capturing(self._device) and any(value.is_cpu for _, value in late):
                raise RuntimeError(
                    "a CUDA graph cannot follow a hyperparameter held in a CPU tensor; "
                    "create the tensor on the GPU"
                )
            values = [v if not isinstance(v, Tensor) or v.is_cpu else 0.0 for v in values]
        self._format.pack_into(self._bytes, 8 * self._start, *values)
        if self._device.type == "cuda":
            # torch's allocator keeps the pinned block until the copy has run.
            pinned = torch.empty_like(self._host, device="cpu", pin_memory=True).copy_(self._host)
            self.sent = pinned.to(self._device, non_blocking=True)
            if capturing(self._device):
                self.captured.append(pinned)
        for i, value in late:
            if not value.is_cpu:
                self.values()[i].copy_(value.detach().reshape(()))

    def addresses(self, array: int) -> Tensor:
        """One array of the table as sent."""
        return self.sent[array * len(self.params) : (array + 1) * len(self.params)]

    def values(self) -> Tensor:
        """The hyperparameters as sent."""
        return self.sent[self._start :].view(torch.float64)

    def follow_weights(self) -> None:
        """Points the table that was sent at parameters that have moved since."""
        self.locate()
        self.stage_weights()
        self.addresses(WEIGHTS).copy_(self._host[: len(self.params)].clone())
