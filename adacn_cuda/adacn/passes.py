"""The order of AdaCN's passes, and the sums that go between buckets and ranks."""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..flat import ranks
from ..interrupts import uninterrupted
from ..records import GRADIENTS, AdaCNGroup, AdaCNSettings, AdaCNTotals
from .bucket import AdaCNBucket

_grad = attrgetter("grad")


class Plan(NamedTuple):
    """The hyperparameters of one step."""

    settings: AdaCNSettings
    groups: Sequence[AdaCNGroup]
    clips: bool
    global_scope: bool
    ranks: "dist.ProcessGroup | None"  # that hold the other parts of the model


class Queue:
    """Gathers a bucket's passes, so that one call runs all that need nothing from the host."""

    def __init__(self, bucket: AdaCNBucket) -> None:
        self.bucket = bucket
        self.passes: list[str] = []

    def add_summed(self, name: str) -> None:
        """A pass, then the sums of its tallies per range, and each tensor's over its shards."""
        self.passes += name, "adacn_reduce"
        if (bucket := self.bucket).sharding:
            self.run()
            bucket.sharding.all_reduce(bucket.args.sums[: len(bucket.slots)])

    def run(self) -> None:
        self.bucket.run(*self.passes)
        self.passes = []


def take_step(buckets: Sequence[AdaCNBucket], plan: Plan, free: bool = False) -> None:
    """Steps each parameter that has a gradient. Ctrl-C leaves the step whole or absent."""
    try:
        live = []
        for bucket in buckets:
            table = bucket.table
            table.point(GRADIENTS, list(map(_grad, table.params)))
            if active := table.active():
                table.stage_weights()
                table.send(plan.settings, plan.groups)
                torch.autograd.graph.increment_version(active)
                live.append(bucket)
        if len(live) == 1 and live[0].needs_no_host and not (free or plan.ranks):
            _run(live, plan, free)  # one call, which no signal can split
        else:
            uninterrupted(partial(_run, live, plan, free))
    finally:
        for bucket in buckets:
            bucket.table.release()


def _run(buckets: Sequence[AdaCNBucket], plan: Plan, free: bool) -> None:
    queues, group = list(map(Queue, buckets)), plan.ranks
    if plan.clips:
        for queue in queues:
            queue.add_summed("adacn_norm")
        _total(queues, group)
    for queue in queues:
        queue.passes.append("adacn_prepare")
        if queue.bucket.splits:
            queue.add_summed("adacn_dot")
    if plan.global_scope:
        _total(queues, group)
    for queue in queues:
        queue.add_summed("adacn_update")
        queue.passes.append("adacn_commit")
        queue.run()
        queue.bucket.table.write_back()
        for param in queue.bucket.table.params if free else ():
            param.grad = None


def _total(queues: Sequence[Queue], group: "dist.ProcessGroup | None") -> None:
    """Gives every bucket the model-wide sums."""
    for queue in queues:
        queue.passes.append("adacn_total")
    if len(queues) < 2 and group is None:
        return
    for queue in queues:
        queue.run()
    parts = [queue.bucket.args.totals for queue in queues]
    parts = parts or [torch.zeros(len(AdaCNTotals._fields), dtype=torch.float64, device="cpu")]
    totals = torch.stack([part.to(parts[0].device) for part in parts]).sum(0)
    if group is not None:
        ranks.all_reduce(totals, group)
    for part in parts:
        part.copy_(totals)
