"""One AdaCubic step, in three phases that can each be captured in a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .closure import USAGE, Closure, RandomState
from .derivatives import Derivatives
from .records import AdaCubicSettings, Value
from .region import Region
from .table import GRADIENTS, PRODUCTS


class Plan(NamedTuple):
    """The hyperparameters of one step."""

    settings: AdaCubicSettings
    groups: Sequence[Value]
    average_conv_kernel: bool


class Phases(NamedTuple):
    propose: Callable[[], None]  # differentiates the loss and moves the weights
    judge: Callable[[], None]  # evaluates the loss there
    settle: Callable[[], None]  # keeps or undoes the move; safe after any part of the other two

    def run(self, region: Region) -> None:
        start = RandomState(region.devices)
        try:
            self.propose()
            with start.rewound():
                self.judge()
        finally:
            self.settle()


class Attempt:
    def __init__(self, closure: Any, plan: Plan, locate: Callable[[], Region]) -> None:
        """`locate` is called after the closure, since a forward pass may move the weights."""
        self._second_order = plan.settings.probes > 0
        self.closure = Closure(closure, self._second_order)
        self._plan, self._locate = plan, locate
        self._surveyed = False
        self.ranks: Any = None  # the process group to average over

    def phases(self) -> Phases:
        return Phases(self._propose, self._judge, self._settle)

    def _propose(self) -> None:
        region = self._region = self._estimate()
        if self.ranks is not None:
            self._average_over_ranks()
        if self._second_order and self._plan.average_conv_kernel:
            region.run("adacubic_average")
        region.run("adacubic_survey")
        region.solve(self._plan.settings.kappa_easy)
        self._surveyed = True
        region.run("adacubic_trial")
        self._publish()

    def _judge(self) -> None:
        trial_loss = self._region.control.trial_loss
        trial_loss.copy_(self.closure.again().reshape(()))
        if self.ranks is not None:
            dist.all_reduce(trial_loss.div_(self.ranks.size()), group=self.ranks)
        self._region.decide("adacubic_verdict")

    def _settle(self) -> None:
        if not self._surveyed:
            return
        for bucket in self._region.buckets:
            if not bucket.table.in_place():
                bucket.table.follow_weights()
        self._region.run("adacubic_settle")
        self._publish()

    def _publish(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.write_back()
        torch.autograd.graph.increment_version(self.moved)
        torch.clear_autocast_cache()

    def _estimate(self) -> Region:
        """Leaves the loss, gradient and Hessian sample in the region's buffers."""
        region = self._locate()
        try:
            with self.closure.paths():
                loss = self.closure.first(region.probes)
                region = self._locate()
                params = [param for param in region.probes if param.requires_grad]
                self._join_ranks(region)
                derivatives = Derivatives(loss, params, self._second_order)
                self._gather(region, derivatives, params)
        finally:
            for bucket in region.buckets:
                bucket.table.release()
        region.control.loss.copy_(loss.detach().reshape(()))
        self.loss_dtype = loss.dtype
        return region

    def _gather(self, region: Region, derivatives: Derivatives, params: list[Tensor]) -> None:
        settings = self._plan.settings._replace(
            share=1 if self.ranks is None else 1 / self.ranks.size(),
            noise=derivatives.noise,
            tiny=region.tiny,
        )

        def send(array: int, tensors: dict[Tensor, Tensor | None], probes_done: int) -> None:
            values = [*settings._replace(probes_done=probes_done), *self._plan.groups]
            for bucket in region.buckets:
                bucket.table.point(array, [tensors.get(param) for param in bucket.table.params])
                bucket.table.send(values)

        for bucket in region.buckets:
            bucket.table.stage_weights()
        send(GRADIENTS, derivatives.gradients, 0)
        active = [param for bucket in region.buckets for param in bucket.table.active()]
        if not active and self.ranks is None:
            raise RuntimeError(f"the loss depends on none of AdaCubic's parameters. {USAGE}")
        self.moved = active if self.ranks is None else params
        region.share()
        probes = [region.probes[param] for param in params]
        for done in range(1, int(settings.probes) + 1):
            region.run("adacubic_probe")
            send(PRODUCTS, derivatives.product(probes, last=done == settings.probes), done)
            region.run("adacubic_gather")
        if not self._second_order:
            region.run("adacubic_gather")

    def _join_ranks(self, region: Region) -> None:
        """autograd.grad never reaches DDP's reducer, so the averaging falls to us."""
        for module in self.closure.modules:
            if isinstance(module, DistributedDataParallel) and any(
                param in region.probes for param in module.parameters()
            ):
                self.ranks = module.process_group
                if region.seeded_from is not self.ranks:
                    dist.broadcast(region.control.seed, group=self.ranks, group_src=0)
                    region.seeded_from = self.ranks
                return

    def _average_over_ranks(self) -> None:
        region = self._region
        for bucket in region.buckets:
            both = bucket.work if self._second_order else bucket.args.gradient
            dist.all_reduce(both, group=self.ranks)
        # A parameter takes part if it has a gradient on any rank.
        addresses = [bucket.table.addresses(GRADIENTS) for bucket in region.buckets]
        loss = region.control.loss
        flags = [(words != 0).to(loss) for words in addresses]
        summary = torch.cat([loss[None] / self.ranks.size(), *flags])
        dist.all_reduce(summary, group=self.ranks)
        loss.copy_(summary[0])
        for words, users in zip(addresses, summary[1:].split(list(map(len, flags))), strict=True):
            words.copy_(users)
