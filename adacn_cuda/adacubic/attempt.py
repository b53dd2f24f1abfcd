"""One AdaCubic step, in three phases that can each be captured in a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import capturing
from ..records import GRADIENTS, PRODUCTS, AdaCubicGroup, AdaCubicSettings
from .closure import Closure, Habits
from .derivatives import ByParameter, Derivatives, add_into
from .randomness import Draws
from .region import Region
from .team import Team
from .undo import Undo, undoing
from .usage import USAGE


class Plan(NamedTuple):
    """The hyperparameters of one step."""

    settings: AdaCubicSettings
    groups: Sequence[AdaCubicGroup] | Tensor
    average_conv_kernel: bool


class Context(NamedTuple):
    """What a step takes from its optimizer."""

    locate: Callable[[], Region]  # called after the closure too, which may move the weights
    habits: Habits
    team: Team


class Phases(NamedTuple):
    propose: Callable[[], None]  # differentiates the loss and moves the weights
    judge: Callable[[], None]  # evaluates the loss there
    settle: Callable[[], None]  # keeps or undoes the move; safe after any part of the other two

    def run(self, draws: Draws | None = None) -> None:
        """Phases that are replays run no closure, so they need `draws` to rewind for them."""
        undoing(partial(self._run, draws))

    def _run(self, draws: Draws | None, undo: Undo) -> None:
        undo.append(self.settle)
        self.propose()
        if draws:
            draws.end()
            draws.rewind(undo)
        self.judge()


class Attempt:
    def __init__(self, plan: Plan, context: Context, region: Region) -> None:
        self._second_order = plan.settings.probes > 0
        self._plan, (self._locate, habits, self._team) = plan, context
        self._region = region
        devices = () if capturing(region.lead.home) else region.devices
        self.closure = Closure(habits, devices, self._second_order, judged=True)
        self._settings = self._plan.settings
        self._losses: list[Tensor] = []
        self._gradients: ByParameter = {}
        self._sampled = self._surveyed = False
        self.ranks: Any = None  # the process group to average over

    def add(self, function: Callable[..., Any]) -> Tensor:
        """Differentiates one part of the loss, and returns it."""
        self.closure.seeks_ddp = self._team.seeks_ddp(self.closure.modules, self._region)
        try:
            loss, gradients = self.closure.first(function, self._region.probe_of, self._consume)
        finally:
            self._release()
        add_into(self._gradients, gradients)
        self._losses.append(loss)
        return loss

    def follow(self, plan: Plan) -> None:
        """Takes up the groups' values, which may have changed since the first part was added."""
        self._plan = self._plan._replace(groups=plan.groups)

    def phases(self, functions: Sequence[Callable[..., Any]]) -> Phases:
        return Phases(partial(self._propose, functions), self._judge, self._settle)

    def _propose(self, functions: Sequence[Callable[..., Any]]) -> None:
        for function in functions:
            self.add(function)
        if not functions:
            self._relocate()
        try:
            self._gather()
        finally:
            self._release()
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
        trial_loss.copy_(self.closure.again())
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

    def _release(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.release()

    def _consume(
        self, loss: Tensor, derive: Callable[[Sequence[Tensor]], Derivatives]
    ) -> Derivatives:
        """Differentiates a loss, and adds its Hessian sample to the region's."""
        region = self._relocate()
        self.ranks = self._team.group(self.closure.modules, region, loss)
        derivatives = derive([param for param in region.probe_of if param.requires_grad])
        self._settings = self._settings._replace(
            share=1 if self.ranks is None else 1 / self.ranks.size(),
            noise=max(derivatives.noise, self._settings.noise),
            tiny=region.tiny,
        )
        region.share()
        probes = [region.probe_of[param] for param in derivatives.gradients]
        for probe in range(count := int(self._settings.probes)):
            self._settings = self._settings._replace(probe=probe, adds=self._sampled)
            self._send()
            region.run("adacubic_probe")
            self._point(PRODUCTS, derivatives.product(probes, last=probe == count - 1))
            self._send()
            region.run("adacubic_accumulate")
            self._sampled = True
        return derivatives

    def _relocate(self) -> Region:
        region = self._locate()
        if region is not self._region:
            if self._losses or self._sampled:
                raise RuntimeError("the parameters were changed in the middle of a step")
            self._region = region
        return region

    def _gather(self) -> None:
        """Leaves the loss and the gradient in the region's buffers."""
        region, gradients, loss = self._region, self._gradients, reduce(torch.add, self._losses)
        self.moved = [p for p in gradients if self.ranks is not None or gradients[p] is not None]
        if not self.moved:
            raise RuntimeError(f"the loss depends on none of AdaCubic's parameters. {USAGE}")
        self._point(GRADIENTS, gradients)
        for bucket in region.buckets:
            bucket.table.stage_weights()
        self._send()
        region.run("adacubic_gather")
        region.control.loss.copy_(loss)
        self.loss_dtype, self._gradients = loss.dtype, {}

    def _point(self, array: int, tensors: ByParameter) -> None:
        for bucket in self._region.buckets:
            bucket.table.point(array, [tensors.get(param) for param in bucket.table.params])

    def _send(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.send(self._settings, self._plan.groups)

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
