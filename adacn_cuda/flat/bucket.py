"""Flat buffers for the parameters that one launch can serve: one device, dtype and sharding."""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from ..backends.interface import Args, Backend, Job, Launch
from ..devices import home_of
from .schema import Per, Schema, chosen
from .sharding import placed_like
from .slots import Slot
from .table import Table
from .tiling import Rows, Tiling


class Bucket(Generic[Args]):
    """It owns its buffers. Users are only ever lent parts of them: see state.py."""

    job: Job[Args]
    blocks: dict[str, int]  # per pass
    backend: Backend
    launch: Launch

    def __init__(
        self, slots: Sequence[Slot], rows: Sequence[Rows], schema: Schema, table: Table
    ) -> None:
        self.slots, self.schema, self.table = slots, schema, table
        self.device, self.dtype = slots[0].device, slots[0].dtype
        self.sharding = slots[0].sharding
        self.home = home_of(self.device)
        self.tiling = Tiling(slots, rows, table.groups)
        sizes = {
            Per.ELEMENT: self.tiling.size,
            Per.SEGMENT: self.tiling.rows,
            Per.TENSOR: len(slots),
        }
        self.buffers = {
            buffer.name: torch.zeros(
                sizes[buffer.per],
                dtype=schema.dtype(buffer, self.dtype),
                device=self.home if buffer.per is Per.TENSOR else self.device,
            )
            for buffer in schema.buffers
            if buffer.per in sizes
        }

    @property
    def args(self) -> Args:
        return self.job.args

    def _define(self, record: type[Args], **others: Any) -> None:
        """Makes the job, whose arguments are the tiles, the buffers and `others`."""
        others.update(self.buffers)
        self.job = Job(
            record(
                entries=torch.tensor(self.tiling.entries, dtype=torch.int64, device=self.home),
                owners=self.tiling.owners.to(self.home),
                tensors=len(self.slots),
                **others,
            ),
            self.table,
            self.tiling.entries,
            [slot.arrange for slot in self.slots],
            self.device,
            self.dtype,
            chosen(self.dtype, self.schema.state_dtype),
        )

    def _scalars(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.home)

    def state(self, i: int) -> dict[str, Tensor]:
        """Parameter i's part of each buffer."""
        param, state = self.slots[i].param, {}
        for buffer in self.schema.buffers:
            flat, shape = self.buffers.get(buffer.name), self.schema.shape(buffer, param.shape)
            if flat is None:
                continue
            if buffer.per is Per.ELEMENT:
                state[buffer.name] = placed_like(self.job.view(flat, i), param, shape)
            elif buffer.per is Per.SEGMENT:
                part = self.job.segments(flat, i)
                state[buffer.name] = placed_like(part, param, shape) if shape else part[0]
            else:
                state[buffer.name] = flat[i]
        return state

    def run(self, *passes: str) -> None:
        blocks = self.blocks
        self.launch([(name, blocks[name]) for name in passes if blocks[name]])


def bind(buckets: Sequence[Bucket[Any]], backends: Sequence[Backend]) -> None:
    """Gives each of an optimizer's buckets its backend. One backend's jobs are bound together."""
    together: dict[object, list[Bucket[Any]]] = {}
    for bucket, backend in zip(buckets, backends, strict=True):
        bucket.backend = backend
        together.setdefault(backend.bind, []).append(bucket)
    for members in together.values():
        launches = members[0].backend.bind([bucket.job for bucket in members])
        for bucket, launch in zip(members, launches, strict=True):
            bucket.launch = launch
