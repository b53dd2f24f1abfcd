"""AdaCubic's trust region: its scalars, and the passes that span all buckets."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import backends
from ..flat.bucket import bind
from ..flat.slots import Slot
from ..monitor import SkipMonitor
from ..records import POINTS, Control
from .bucket import AdaCubicBucket

STALLED = (
    "AdaCubic has stalled (count: {}): even very short steps did not lower the loss, so it has "
    "reset its radius and tolerates small rises for a while. Check that the closure's two runs "
    "differ only in the weights: it must not load data, keep state outside its modules, or draw "
    "from a generator of its own or one that another thread uses, and it must hold the whole "
    "forward pass. Otherwise the loss is not smooth here, as with an L1 term or hard routing"
)


class Region:
    def __init__(self, members: Sequence[Sequence[Slot]], backend: str) -> None:
        self.buckets = [AdaCubicBucket(slots) for slots in members]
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
        # Where each parameter's probe is written, until its gradient takes that place.
        self.probe_of: dict[Tensor, Tensor] = {
            slot.param: bucket.job.view(bucket.args.gradient, i)
            for bucket in self.buckets
            for i, slot in enumerate(bucket.slots)
        }
        self.monitor = SkipMonitor(STALLED)
        self.seeded_from: object = None  # the process group whose seed it has

    def run(self, *passes: str) -> None:
        for bucket in self.buckets:
            bucket.run(*passes)

    def share(self) -> None:
        for bucket in self._remote:
            bucket.args.control.copy_(self.buffer)

    def decide(self, name: str) -> None:
        """Runs a one-block pass over every bucket's tallies."""
        for bucket in self._remote:
            bucket.partials_there.copy_(bucket.args.partials)
        self.lead.run(name)
        self.share()

    def solve(self, kappa: float) -> None:
        """Launches as many passes as the widest bracket needs. Spare ones return at once.

        |s| changes no faster than the shift does, so a cell of ratio 1 + kappa is narrow enough.
        """
        cells = -2 * math.log(self.tiny) / math.log1p(kappa)
        rounds = math.ceil(math.log(cells, POINTS - 1))
        if len(self.buckets) == 1:
            self.run("adacubic_bracket", *("adacubic_measure", "adacubic_narrow") * rounds)
            return
        self.decide("adacubic_bracket")
        for _ in range(rounds):
            self.run("adacubic_measure")
            self.decide("adacubic_narrow")
