"""AdaCubic's state, and the arguments of its passes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import records
from ..flat.bucket import Bucket
from ..flat.schema import Per, Schema
from ..flat.slots import Slot
from ..flat.table import Table
from ..flat.tiling import ALIGNMENT, Rows
from ..records import AdaCubicArgs, AdaCubicGroup, AdaCubicSettings, Control

ONE_BLOCK = "bracket", "narrow", "verdict", "admit", "bound", "review"


class AdaCubicBucket(Bucket[AdaCubicArgs]):
    """Needs `join` before it runs, since all buckets share one trust region."""

    def __init__(self, slots: Sequence[Slot], schema: Schema) -> None:
        table = Table(slots, 3, len(AdaCubicSettings._fields), len(AdaCubicGroup._fields))
        super().__init__(slots, [Rows(1, slot.numel, True, True) for slot in slots], schema, table)
        self.blocks = dict.fromkeys(records.ADACUBIC_PASSES, self.tiling.tiles)
        self.blocks |= {f"adacubic_{name}": 1 for name in ONE_BLOCK}

    def join(self, scalars: Tensor, control: Control, all_partials: Tensor, first: int) -> None:
        """Shares the region's scalars and tallies, or copies them from another device."""
        size, tiles = self.tiling.size, self.tiling.tiles
        shared = (buffer.name for buffer in self.schema.buffers if buffer.per is Per.OPTIMIZER)
        self._shared = {name: getattr(control, name) for name in shared}
        self.partials_there = all_partials[first : first + tiles]
        # What these units keep no buffer for gets a stand-in, which no pass reads.
        absent = dict.fromkeys(("exp_avg", "exp_avg_sq", "hessian"), self._elements(ALIGNMENT))
        absent |= dict.fromkeys(("estimates", "updates", "scale"), self._scalars(len(self.slots)))
        self._define(
            AdaCubicArgs,
            control=scalars.to(self.home),
            partials=self.partials_there.to(self.home),
            all_partials=all_partials,
            all_tiles=len(all_partials),
            moved=torch.zeros(tiles, dtype=torch.int32, device=self.home),
            scratch=self._elements(size),
            sample=self._elements(size if "xi" in self._shared else ALIGNMENT),
            **absent,
        )

    def _elements(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=self.dtype, device=self.device)

    def state(self, i: int) -> dict[str, Tensor]:
        return super().state(i) | self._shared
