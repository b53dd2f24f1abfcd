"""AdaCubic's trust region: its scalars, and the passes that span all buckets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..flat.bucket import bind
from ..flat.schema import Schema
from ..flat.slots import Slot
from ..monitor import SkipMonitor
from ..records import POINTS, AdaCubicSettings, Control
from .bucket import ONE_BLOCK, AdaCubicBucket

RELATIVE_SPAN = 3.0  # |m| is under 2 sqrt(v), which keeps that bracket narrow
STALLED = (
    "AdaCubic has stalled (count: {}): even very short steps did not lower the loss, so it has "
    "reset its radius. Check that the closure's two runs "
    "differ only in the weights: it must not load data, keep state outside its modules, or draw "
    "from a generator of its own or one that another thread uses, and it must hold the whole "
    "forward pass. Otherwise the loss is not smooth here, as with an L1 term or hard routing"
)


class Region:
    def __init__(self, members: Sequence[Sequence[Slot]], schema: Schema, backend: str) -> None:
        self.buckets = [AdaCubicBucket(slots, schema) for slots in members]
        self.buckets.sort(key=lambda bucket: bucket.home.type == "cpu")
        self.lead = self.buckets[0]  # its device takes the decisions
        self.devices = {bucket.device for bucket in self.buckets}
        self._remote = [bucket for bucket in self.buckets if bucket.home != self.lead.home]
        self.buffer = torch.zeros(
            len(Control._fields) + POINTS, dtype=torch.float64, device=self.lead.home
        )
        self.control = Control.of(self.buffer)
        single = any(bucket.dtype == torch.float32 for bucket in self.buckets)
        self.tiny = 1e-30 if single else 1e-150

        chosen = [backends.choose(backend, bucket.device) for bucket in self.buckets]
        if any(choice.name == "reference" for choice in chosen):  # it solves for all at once
            chosen = [backends.choose("reference", bucket.device) for bucket in self.buckets]
        partials = self.buffer.new_zeros(sum(b.tiling.tiles for b in self.buckets), POINTS)
        first = 0
        for bucket in self.buckets:
            bucket.join(self.buffer, self.control, partials, first)
            first += bucket.tiling.tiles
        bind(self.buckets, chosen)
        # Where each parameter's probe is written, and its gradient to average it over ranks.
        self.probe_of: dict[Tensor, Tensor] = {
            slot.param: bucket.job.view(bucket.args.scratch, i)
            for bucket in self.buckets
            for i, slot in enumerate(bucket.slots)
        }
        self.monitor = SkipMonitor(STALLED)
        self.seeded_from: object = None  # the process group whose seed it has

    def run(self, *passes: str) -> None:
        """Runs each pass over every bucket's tiles or, if it has one block, over their tallies."""
        if len(self.buckets) == 1:
            self.lead.run(*(f"adacubic_{name}" for name in passes))
            return
        for name in passes:
            if name not in ONE_BLOCK:
                for bucket in self.buckets:
                    bucket.run(f"adacubic_{name}")
                continue
            for bucket in self._remote:
                bucket.partials_there.copy_(bucket.args.partials)
            self.lead.run(f"adacubic_{name}")
            self.share()

    def share(self) -> None:
        for bucket in self._remote:
            bucket.args.control.copy_(self.buffer)

    def propose(self, settings: AdaCubicSettings) -> None:
        """Solves for the step, and moves the weights. Without a trial, that ends the step."""
        if not settings.relative:
            search = ("measure", "narrow") * _rounds(-2 * math.log(self.tiny), settings)
            self.run("survey", "bracket", *search, "trial")
            return
        search = ("gauge", "narrow") * (_rounds(RELATIVE_SPAN, settings) if settings.curved else 0)
        ending = () if settings.judged else ("review",)
        self.run("screen", "admit", "absorb", "bound", *search, "move", *ending)


def _rounds(span: float, settings: AdaCubicSettings) -> int:
    """The passes that a bracket of ratio exp(span) can need. Spare ones return at once.

    |s| changes no faster than the shift does, so a cell of ratio 1 + kappa is narrow enough.
    """
    return math.ceil(math.log(span / math.log1p(settings.kappa_easy), POINTS - 1))
