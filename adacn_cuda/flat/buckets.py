"""Flat buffers for the parameters that one launch can serve: one device, dtype and sharding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Size, Tensor

from .. import records
from ..backends import Backend
from .sharding import placed_like
from .slots import Slot
from .table import Table
from .tiling import Rows, Tiling, ceil_div


def control_device(device: torch.device) -> torch.device:
    """Where tables and float64 scalars live. Other accelerators may have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


class Bucket:
    args: Any
    blocks: dict[str, int]  # per pass
    state_dtype: torch.dtype

    def __init__(self, slots: Sequence[Slot], rows: Sequence[Rows], arrays: int, values: int):
        self.slots, self.rows = slots, rows
        self.device, self.dtype = slots[0].device, slots[0].dtype
        self.sharding = slots[0].sharding
        self.home = control_device(self.device)
        self.tiling = Tiling(slots, rows)
        self.table = Table(slots, arrays, values, self.home)

    def _tiles(self) -> tuple[Tensor, Tensor, int]:
        entries = torch.tensor(self.tiling.entries, dtype=torch.int64, device=self.home)
        return entries, self.tiling.owners.to(self.home), len(self.slots)

    def _scalars(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.home)

    def _flat(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.device)

    def _bind(self, backend: Backend) -> None:
        self.backend = backend
        self._launch = backend.bind(self)

    def view(self, flat: Tensor, i: int) -> Tensor:
        """Parameter i's part of a flat buffer."""
        offset = self.tiling.entries[i].offset
        return self.slots[i].arrange(flat[offset : offset + self.slots[i].numel])

    def state(self, i: int) -> dict[str, Tensor]:
        """What `optimizer.state` holds for parameter i."""
        raise NotImplementedError

    def run(self, *passes: str) -> None:
        for name in passes:
            if blocks := self.blocks[name]:
                self._launch(self, name, blocks)


def segments(shape: Size, scope: str) -> Size:
    """The shape of a value that AdaCN keeps per segment."""
    return shape[:1] if scope == "row" and len(shape) > 1 else Size()


def _adacn_rows(slot: Slot, scope: str) -> Rows:
    if segments(slot.shape, scope):
        width = slot.shape[1:].numel()
        return Rows(slot.shape[0], width, split=width > records.LONG_ROW, whole=False)
    shared = scope == "global" or bool(slot.sharding and slot.sharding.dims)
    return Rows(1, slot.numel, split=shared or slot.numel > records.LONG_ROW, whole=True)


class AdaCNBucket(Bucket):
    args: records.AdaCNArgs

    def __init__(
        self,
        slots: Sequence[Slot],
        backend: Backend,
        groups: int,
        scope: str,
        state_dtype: torch.dtype | None,
    ) -> None:
        values = len(records.AdaCNSettings._fields) + groups * len(records.AdaCNGroup._fields)
        super().__init__(slots, [_adacn_rows(slot, scope) for slot in slots], 2, values)
        tiling, count, ranges = self.tiling, len(slots), len(self.tiling.ranges)
        wide = torch.promote_types(self.dtype, torch.float32)
        self.state_dtype = state_dtype or wide
        self.splits = any(rows.split for rows in self.rows)
        self.args = records.AdaCNArgs(
            *self._tiles(),
            ranges=torch.tensor(tiling.ranges, dtype=torch.int64, device=self.home),
            range_count=ranges,
            global_scope=int(scope == "global"),
            partials=self._scalars(tiling.tiles, records.ADACN_RECORD),
            sums=self._scalars(ranges, records.ADACN_RECORD),
            totals=self._scalars(records.ADACN_RECORD),
            scalars=self._scalars(count, len(records.ADACN_SCALARS)),
            steps=self._flat(count * records.ADACN_STEP_SIZE, wide),
            last_scale=self._flat(tiling.rows, wide),
            last_slope=self._flat(tiling.rows, wide),
            exp_avg=self._flat(tiling.size, self.state_dtype),
            exp_avg_sq=self._flat(tiling.size, self.state_dtype),
            curvature=self._flat(tiling.size, self.state_dtype),
        )
        self.skipped = self.args.scalars[:, records.ADACN_SCALARS.index("skipped")]
        self.blocks = {
            "adacn_norm": tiling.tiles,
            "adacn_prepare": ceil_div(count, records.THREADS),
            "adacn_dot": tiling.split_tiles,
            "adacn_reduce": ranges,
            "adacn_total": 1,
            "adacn_update": tiling.tiles,
            "adacn_commit": ceil_div(ranges, records.THREADS),
        }
        self._bind(backend)

    def segment_view(self, flat: Tensor, i: int) -> Tensor:
        first = self.tiling.entries[i].first_row
        return flat[first : first + self.rows[i].count]

    def state(self, i: int) -> dict[str, Tensor]:
        param = self.slots[i].param
        state = dict(zip(records.ADACN_SCALARS, self.args.scalars[i].unbind(), strict=True))
        for key in ("exp_avg", "exp_avg_sq", "curvature"):
            state[key] = placed_like(self.view(getattr(self.args, key), i), param, param.shape)
        for key in ("last_scale", "last_slope"):
            part = self.segment_view(getattr(self.args, key), i)
            whole = self.rows[i].whole
            state[key] = part[0] if whole else placed_like(part, param, param.shape[:1])
        return state

    def reduce(self) -> None:
        """Sums the last pass's records per range, and each tensor's over the ranks."""
        self.run("adacn_reduce")
        if self.sharding:
            self.sharding.all_reduce(self.args.sums[: len(self.slots)])


class AdaCubicBucket(Bucket):
    """Needs `join` before it runs, since all buckets share one trust region."""

    args: records.AdaCubicArgs
    peers: list["AdaCubicBucket"]  # on the lead bucket: all of them

    def __init__(self, slots: Sequence[Slot], groups: int) -> None:
        values = len(records.AdaCubicSettings._fields) + groups * len(records.AdaCubicGroup._fields)
        super().__init__(slots, [Rows(1, slot.numel, True, True) for slot in slots], 3, values)
        self.state_dtype = self.dtype
        self.work = self._flat(2 * self.tiling.size, self.dtype)  # one buffer, for one all-reduce
        per_tile = (
            "probe",
            "accumulate",
            "gather",
            "average",
            "survey",
            "measure",
            "trial",
            "settle",
        )
        self.blocks = {f"adacubic_{name}": self.tiling.tiles for name in per_tile}
        self.blocks |= {f"adacubic_{name}": 1 for name in ("bracket", "narrow", "verdict")}

    def join(self, backend: Backend, control: Tensor, all_partials: Tensor, first: int) -> None:
        """Shares the region's scalars and records, or copies them from another device."""
        size, tiles = self.tiling.size, self.tiling.tiles
        self.partials_there = all_partials[first : first + tiles]
        self.args = records.AdaCubicArgs(
            *self._tiles(),
            control=control.to(self.home),
            partials=self.partials_there.to(self.home),
            all_partials=all_partials,
            all_tiles=len(all_partials),
            moved=torch.zeros(tiles, dtype=torch.int32, device=self.home),
            estimates=self._scalars(len(self.slots)),
            hessian=self._flat(size, self.dtype),
            gradient=self.work[:size],
            sample=self.work[size:],
        )
        self._bind(backend)

    def state(self, i: int) -> dict[str, Tensor]:
        return {"hessian": self.view(self.args.hessian, i), "estimates": self.args.estimates[i]}
