"""What a backend is: something that runs named passes over a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..records import AdaCNArgs, AdaCubicArgs, Entry

Args = TypeVar("Args", AdaCNArgs, AdaCubicArgs)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class SentTable(Protocol):
    """What changes from call to call."""

    sent: Tensor  # arrays of addresses, then hyperparameters, on the device
    operands: list[list[Any]]  # the tensors at those addresses, or None
    gradient_dtype: torch.dtype

    def addresses(self, array: int) -> Tensor: ...

    def values(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Job(Generic[Args]):
    """All that a backend sees of a bucket."""

    args: Args
    table: SentTable
    entries: Sequence[Entry]
    arrangers: Sequence[Callable[[Tensor], Tensor]]  # give consecutive elements a tensor's shape
    device: torch.device
    dtype: torch.dtype
    state_dtype: torch.dtype

    def view(self, flat: Tensor, i: int) -> Tensor:
        """Tensor i's part of a buffer that has a value per element."""
        entry = self.entries[i]
        return self.arrangers[i](flat[entry.offset : entry.offset + entry.rows * entry.width])

    def segments(self, flat: Tensor, i: int) -> Tensor:
        """Tensor i's part of a buffer that has a value per segment."""
        entry = self.entries[i]
        return flat[entry.first_row : entry.first_row + entry.rows]


# Runs these passes in order, each over so many blocks, on the table last sent. It never waits.
Launch = Callable[[Sequence[tuple[str, int]]], None]


class Backend(NamedTuple):
    name: str
    bind: Callable[[Sequence[Job[Any]]], list[Launch]]  # for the jobs of one optimizer
    compiled: bool = False  # whether a launch runs no Python, so that no signal can split it


class Unavailable(Exception):
    """A backend cannot run on a device. The message says why."""
