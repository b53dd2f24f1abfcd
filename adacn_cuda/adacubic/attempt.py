"""One AdaCubic step, in up to three phases that can each be captured in a CUDA graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..devices import capturing
from ..interrupts import uninterrupted
from ..records import GRADIENTS, PRODUCTS, AdaCubicGroup, AdaCubicSettings
from .averaging import Average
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
    judge: Callable[[], None] | None = None  # evaluates the loss there
    settle: Callable[[], None] | None = None  # keeps or undoes the move; safe after any of that

    def run(self, draws: Draws | None = None) -> None:
        """Phases that are replays run no closure, so they need `draws` to rewind for them."""
        undoing(partial(self._run, draws))

    def _run(self, draws: Draws | None, undo: Undo) -> None:
        if not (self.judge and self.settle):
            return self.propose()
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
        self.closure = Closure(habits, devices, self._second_order, bool(plan.settings.judged))
        self._settings = self._plan.settings
        self._losses: list[Tensor] = []
        self._gradients: ByParameter = {}
        self._products: ByParameter = {}
        self._sampled = self._proposed = self._decided = False
        self._average: Average | None = None
        self.ranks: Any = None  # the process group to average over

    def add(self, function: Callable[..., Any], last: bool = False) -> Tensor:
        """Differentiates one part of the loss, and returns it."""
        consume = partial(self._consume, last)
        self.closure.seeks_ddp = self._team.seeks_ddp(self.closure.modules, self._region)
        try:
            loss, gradients = self.closure.first(function, self._region.probe_of, consume)
        finally:
            self._release()
        add_into(self._gradients, gradients)
        self._losses.append(loss)
        return loss

    def follow(self, plan: Plan) -> None:
        """Takes up the groups' values, which may have changed since the first part was added."""
        self._plan = self._plan._replace(groups=plan.groups)

    def phases(self, functions: Sequence[Callable[..., Any]]) -> Phases:
        propose = partial(self._propose, functions)
        return (
            Phases(propose, self._judge, self._settle) if self._settings.judged else Phases(propose)
        )

    def _propose(self, functions: Sequence[Callable[..., Any]]) -> None:
        for i, function in enumerate(functions):
            self.add(function, last=i == len(functions) - 1)
        if not functions:
            self._relocate()
        try:
            self._gather()
            uninterrupted(self._move)
        finally:
            self._release()

    def _move(self) -> None:
        if self._second_order and self._plan.average_conv_kernel:
            self._region.run("average")
        self._proposed = True
        self._region.propose(self._settings)
        self._publish()

    def _judge(self) -> None:
        trial_loss = self._region.control.trial_loss
        trial_loss.copy_(self.closure.again())
        if self.ranks is not None:
            dist.all_reduce(trial_loss.div_(self.ranks.size()), group=self.ranks)
        uninterrupted(self._decide)

    def _decide(self) -> None:
        self._decided = True
        self._region.run("review" if self._settings.relative else "verdict")

    def _settle(self) -> None:
        def settle() -> None:
            if self._settings.relative and not self._decided:  # the averages cannot be taken back
                self._region.control.trial_loss.fill_(math.nan)
                self._decide()
            for bucket in self._region.buckets:
                if not bucket.table.in_place():
                    bucket.table.follow_weights()
            self._region.run("settle")
            self._publish()

        if self._proposed:
            uninterrupted(settle)

    def _publish(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.write_back()
        torch.autograd.graph.increment_version(self.moved)
        torch.clear_autocast_cache()

    def _release(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.release()

    def _consume(
        self,
        last: bool,
        loss: Tensor,
        derive: Callable[[Sequence[Tensor]], Derivatives],
        final: bool,
    ) -> Derivatives:
        """Differentiates a loss, and adds its Hessian products to the step's."""
        region = self._relocate()
        self.ranks = self._team.group(self.closure.modules, region, loss)

        def differentiate(undo: Undo) -> Derivatives:
            # A probe needs the buffer that gradients are averaged in.
            if self.ranks is not None and last and final and not self._second_order:
                self._average = Average(region, self.ranks)
                self._average.follow_backward(self._gradients, undo)
            return derive([param for param in region.probe_of if param.requires_grad])

        derivatives = undoing(differentiate)
        noise = max(derivatives.noise, self._settings.noise)
        self._settings = self._settings._replace(noise=noise, tiny=region.tiny)
        region.share()
        for probe in range(count := int(self._settings.probes)):
            self._settings = self._settings._replace(probe=probe, adds=self._sampled)
            self._send()
            region.run("probe")
            probes = [region.probe_of[param] for param in derivatives.gradients]
            products = derivatives.product(probes, last=probe == count - 1)
            if self._settings.summed:
                self._point(PRODUCTS, products)
                self._send()
                region.run("accumulate")
            else:  # every part of the loss meets the same probe
                add_into(self._products, products)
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
        """Gives the region the loss, and its tables the derivatives."""
        region, gradients, loss = self._region, self._gradients, reduce(torch.add, self._losses)
        self.moved = [p for p in gradients if self.ranks is not None or gradients[p] is not None]
        if not self.moved:
            raise RuntimeError(f"the loss depends on none of AdaCubic's parameters. {USAGE}")
        self._point(GRADIENTS, gradients)
        if self._second_order:
            self._point(PRODUCTS, self._products)
        self.loss_dtype, self._gradients, self._products = loss.dtype, {}, {}
        region.control.loss.copy_(loss)
        average, self._average = self._average, None
        if self.ranks is not None:
            average = average or Average(region, self.ranks)
            if self._second_order:
                average.products(bool(self._settings.summed))
            average.gradients()
        for bucket in region.buckets:
            bucket.table.stage_weights()
        self._send()
        if average:
            average.loss_and_users()

    def _point(self, array: int, tensors: ByParameter) -> None:
        for bucket in self._region.buckets:
            bucket.table.point(array, [tensors.get(param) for param in bucket.table.params])

    def _send(self) -> None:
        for bucket in self._region.buckets:
            bucket.table.send(self._settings, self._plan.groups)
