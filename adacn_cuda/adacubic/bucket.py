"""AdaCubic's state, and the arguments of its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import records
from ..flat.bucket import Bucket
from ..flat.options import POSITIVE
from ..flat.schema import ANY, COUNTER, Buffer, Per, Schema, float64, wide
from ..flat.slots import Slot
from ..flat.table import Table
from ..flat.tiling import Rows
from ..records import AdaCubicArgs, AdaCubicGroup, AdaCubicSettings, Control

SCHEMA = Schema(
    (
        Buffer("hessian", Per.ELEMENT, wide, ANY),
        Buffer("estimates", Per.TENSOR, float64, COUNTER),
        Buffer("xi", Per.OPTIMIZER, float64, POSITIVE),
        Buffer("step", Per.OPTIMIZER, float64, COUNTER),
        Buffer("seed", Per.OPTIMIZER, float64, COUNTER),
        Buffer("skipped", Per.OPTIMIZER, float64, COUNTER),
    )
)


class AdaCubicBucket(Bucket[AdaCubicArgs]):
    """Needs `join` before it runs, since all buckets share one trust region."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        table = Table(slots, 3, len(AdaCubicSettings._fields), len(AdaCubicGroup._fields))
        super().__init__(slots, [Rows(1, slot.numel, True, True) for slot in slots], SCHEMA, table)
        # The gradient and the sample are one buffer, for one all-reduce.
        self.work = torch.zeros(2 * self.tiling.size, dtype=self.dtype, device=self.device)
        self.blocks = dict.fromkeys(records.ADACUBIC_PASSES, self.tiling.tiles)
        self.blocks |= {f"adacubic_{name}": 1 for name in ("bracket", "narrow", "verdict")}

    def join(self, scalars: Tensor, control: Control, all_partials: Tensor, first: int) -> None:
        """Shares the region's scalars and tallies, or copies them from another device."""
        size, tiles = self.tiling.size, self.tiling.tiles
        shared = (buffer.name for buffer in SCHEMA.buffers if buffer.per is Per.OPTIMIZER)
        self._shared = {name: getattr(control, name) for name in shared}
        self.partials_there = all_partials[first : first + tiles]
        self._define(
            AdaCubicArgs,
            control=scalars.to(self.home),
            partials=self.partials_there.to(self.home),
            all_partials=all_partials,
            all_tiles=len(all_partials),
            moved=torch.zeros(tiles, dtype=torch.int32, device=self.home),
            gradient=self.work[:size],
            sample=self.work[size:],
        )

    def state(self, i: int) -> dict[str, Tensor]:
        return super().state(i) | self._shared
