"""The ranks that take each AdaCubic step together."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..flat import ranks
from ..flat.slots import fingerprint
from .modules import Modules
from .region import Region

UNSAID = (
    "other ranks hold the same weights as this AdaCubic and see other data, but its closure runs "
    "no DistributedDataParallel module, so each rank would train alone. Run the DDP wrapper in the "
    "closure, or call optimizer.set_process_group(torch.distributed.group.WORLD) to average "
    "without one. If the ranks are meant to train alone, call optimizer.set_process_group(None)"
)
APART = (
    "the ranks of AdaCubic's process group hold different weights, so their gradients cannot be "
    "averaged; broadcast the weights first, or build the model from one seed"
)


class Team:
    """autograd.grad never reaches DDP's reducer, so the averaging falls to the optimizer."""

    def __init__(self) -> None:
        self.named: list[Any] = []  # the user's choice, if there is one
        self._alone = False  # whether no other rank turned out to hold these weights

    def seeks_ddp(self, modules: Modules, region: Region) -> bool:
        in_a_job = not self.named and ranks.world_size() > 1
        return in_a_job and modules.ddp_of(region.probe_of) is None

    def group(self, modules: Modules, region: Region, loss: Tensor) -> Any:
        """The process group to average over, or None."""
        if self.named:
            group = self.named[0]
        elif not (dist.is_available() and dist.is_initialized()):
            return None
        elif (wrapper := modules.ddp_of(region.probe_of)) is not None:
            group = wrapper.process_group
        else:
            if not self._alone and ranks.world_size() > 1:
                _require_no_partners(_fingerprint(region), loss)
                self._alone = True
            return None
        if group is not None and region.seeded_from is not group:
            if self.named:
                _require_same_weights(region, group)
            dist.broadcast(region.control.seed, group=group, group_src=0)
            region.seeded_from = group
        return group


def _fingerprint(region: Region) -> str:
    return fingerprint([slot for bucket in region.buckets for slot in bucket.slots])


def _require_no_partners(weights: str, loss: Tensor) -> None:
    """Ranks with the same loss too only repeat each other, and an average would add nothing."""
    same_model = ranks.meet(weights) is ranks.Peers.SAME
    if same_model and ranks.meet(repr(loss.item())) is ranks.Peers.DIFFERENT:
        raise RuntimeError(UNSAID)


def _require_same_weights(region: Region, group: Any) -> None:
    mark = int(_fingerprint(region)[:12], 16)
    bounds = torch.tensor([mark, -mark], device=region.lead.home)
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    if bounds.sum().item():
        raise RuntimeError(APART)
