"""One AdaCubic step, in three phases that can each be captured in a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..records import GRADIENTS, PRODUCTS, AdaCubicGroup, AdaCubicSettings
from .closure import USAGE, Closure, RandomState
from .derivatives import ByParameter, Derivatives, add_into
from .region import Region


class Plan(NamedTuple):
    """The hyperparameters of one step."""

    settings: AdaCubicSettings
    groups: Sequence[AdaCubicGroup] | Tensor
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
                try:
                    self.judge()
                except RuntimeError as error:
                    if region.trial_needs_grad or "require grad" not in str(error):
                        raise
                    region.trial_needs_grad = True
                    start.restore()
                    self.judge()
        finally:
            self.settle()


class Attempt:
    def __init__(self, closure: Any, plan: Plan, locate: Callable[[], Region]) -> None:
        """`locate` is called after the closure, since a forward pass may move the weights."""
        self._second_order = plan.settings.probes > 0
        self.closure = Closure(closure, self._second_order)
        self._plan, self._settings, self._locate = plan, plan.settings, locate
        self._surveyed = False
        self.ranks: Any = None  # the process group to average over

    def phases(self) -> Phases:
        return Phases(self._propose, self._judge, self._settle)

    def _propose(self) -> None:
        self._region = self._locate()
        try:
            with self.closure.paths():
                self._estimate()
        finally:
            for bucket in self._region.buckets:
                bucket.table.release()
        region = self._region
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
        trial_loss.copy_(self.closure.again(self._region.trial_needs_grad))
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

    def _estimate(self) -> None:
        """Leaves the loss, gradient and Hessian sample in the region's buffers."""
        gradients: ByParameter = {}
        losses = [self._add_part(i, gradients) for i in range(len(self.closure.parts))]
        region, loss = self._region, reduce(torch.add, losses)
        self.moved = [p for p in gradients if self.ranks is not None or gradients[p] is not None]
        if not self.moved:
            raise RuntimeError(f"the loss depends on none of AdaCubic's parameters. {USAGE}")
        for bucket in region.buckets:
            bucket.table.stage_weights()
        self._send()
        region.run("adacubic_gather")
        region.control.loss.copy_(loss)
        self.loss_dtype = loss.dtype

    def _add_part(self, index: int, gradients: ByParameter) -> Tensor:
        loss = self.closure.first(self.closure.parts[index], self._region.probe_of)
        region = self._locate()
        if index and region is not self._region:
            raise RuntimeError("a closure changed the parameters in the middle of a step")
        self._region = region
        self._join_ranks(region)
        params = [param for param in region.probe_of if param.requires_grad]
        derivatives = Derivatives(loss, params, self._second_order)
        self._settings = self._settings._replace(
            share=1 if self.ranks is None else 1 / self.ranks.size(),
            noise=max(derivatives.noise, self._settings.noise),
            tiny=region.tiny,
        )
        add_into(gradients, derivatives.gradients)
        self._point(GRADIENTS, gradients)
        region.share()
        probes, count = [region.probe_of[param] for param in params], int(self._settings.probes)
        for probe in range(count):
            self._settings = self._settings._replace(probe=probe, adds=index + probe > 0)
            self._send()
            region.run("adacubic_probe")
            self._point(PRODUCTS, derivatives.product(probes, last=probe == count - 1))
            self._send()
            region.run("adacubic_accumulate")
        return loss.detach().reshape(())

    def _point(self, array: int, tensors: ByParameter) -> None:
        for bucket in self._region.buckets:
            bucket.table.point(array, [tensors.get(param) for param in bucket.table.params])

    def _send(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.send(self._settings, self._plan.groups)

    def _join_ranks(self, region: Region) -> None:
        """autograd.grad never reaches DDP's reducer, so the averaging falls to us."""
        for module in self.closure.modules:
            if isinstance(module, DistributedDataParallel) and any(
                param in region.probe_of for param in module.parameters()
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
