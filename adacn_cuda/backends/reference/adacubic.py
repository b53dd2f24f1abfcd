"""AdaCubic. The dual solve is a plain float64 bisection on the host, run to full precision."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...records import (
    COLLAPSE,
    FADE,
    FLAT,
    GONE,
    GRADIENTS,
    PRODUCTS,
    SLACK,
    STEEP,
    WEIGHTS,
    AdaCubicArgs,
    AdaCubicGroup,
    AdaCubicSettings,
    Control,
)
from ..interface import Job
from .streams import bits_like, random_bits


def _settings(job: Job[AdaCubicArgs]) -> AdaCubicSettings:
    return AdaCubicSettings(*job.table.values()[: len(AdaCubicSettings._fields)].tolist())


class Parameter:
    def __init__(self, job: Job[AdaCubicArgs], i: int) -> None:
        self.job, self.i, self.entry = job, i, job.entries[i]
        start = len(AdaCubicSettings._fields) + self.entry.group * len(AdaCubicGroup._fields)
        self.lr, self.decay = job.table.values()[start : start + 2].tolist()
        args = job.args
        self.x = job.table.operands[WEIGHTS][i]
        self.hessian, self.gradient, self.sample = (
            job.view(flat, i) for flat in (args.hessian, args.gradient, args.sample)
        )

    def probe(self) -> Tensor:
        control = Control.of(self.job.args.control)
        key = random_bits(int(control.seed), int(control.step))
        key = random_bits(key, int(_settings(self.job).probe))
        return (bits_like(self.x, random_bits(key, self.entry.ordinal)) >> 31) * 2 - 1


def _all(job: Job[AdaCubicArgs]) -> Iterator[Parameter]:
    return (Parameter(job, i) for i in range(len(job.entries)))


def _active(job: Job[AdaCubicArgs]) -> Iterator[Parameter]:
    addresses = job.table.addresses(GRADIENTS).tolist()
    return (p for p in _all(job) if addresses[p.i])


def solve(g: Tensor, h: Tensor, radius: float) -> tuple[Tensor, float]:
    """The step and its shift `lam`."""
    least = h.min().item() if h.numel() else 0.0

    def step(mu: float) -> Tensor:  # mu = lam + least, so that nothing cancels
        return torch.where(g == 0, 0, -g / (h - least + mu))

    low, high = max(least, 0.0), g.norm().item() / radius
    s = step(low)
    if s.norm() <= radius:
        if least < 0:
            s[(h == least).nonzero()[0]] = (radius**2 - s.square().sum()).clamp(min=0).sqrt()
        return s, low - least
    low = max(low, high * 1e-300)
    for _ in range(64):
        middle = math.sqrt(low) * math.sqrt(high)
        low, high = (middle, high) if step(middle).norm() > radius else (low, middle)
    return step(high), high - least


class Solution:
    """What the jobs of one optimizer share."""

    def __init__(self, jobs: Sequence[Job[AdaCubicArgs]]) -> None:
        self.jobs = jobs
        self.steps: dict[Job[AdaCubicArgs], list[tuple[int, Tensor]]] = {}  # not yet taken
        # The predicted decrease, the change in decay, |s|^3, and the size of the curvature.
        self.model = 0.0, 0.0, 0.0, 0.0


class Passes:
    def __init__(self, job: Job[AdaCubicArgs], solution: Solution) -> None:
        self.job, self.solution = job, solution
        self.moved: list[int] = []

    def probe(self) -> None:
        for p in _all(self.job):
            p.gradient.copy_(p.probe())

    def accumulate(self) -> None:
        settings = _settings(self.job)
        for p, product in zip(_all(self.job), self.job.table.operands[PRODUCTS], strict=True):
            if not settings.adds:
                p.sample.zero_()
            if product is not None:
                p.sample += p.probe() * product * settings.share / settings.probes

    def gather(self) -> None:
        for p, g in zip(_all(self.job), self.job.table.operands[GRADIENTS], strict=True):
            decay = p.decay * p.x if p.decay else torch.zeros_like(p.x)
            p.gradient.copy_((decay if g is None else g + decay) * _settings(self.job).share)

    def average(self) -> None:
        for p in _all(self.job):
            if p.x.ndim > 2:
                p.sample.copy_(p.sample.mean(tuple(range(2, p.x.ndim)), keepdim=True))

    def survey(self) -> None:
        settings = _settings(self.job)
        beta = settings.hessian_beta
        for p in _active(self.job):
            if settings.probes:
                k = self.job.args.estimates[p.i].item()
                sample = p.sample.nan_to_num(0, 0, 0)
                biased = beta * (1 - beta**k) * p.hessian + (1 - beta) * sample
                p.sample.copy_(biased / (1 - beta ** (k + 1)))
            else:
                p.sample.copy_(p.hessian)
        self.moved = []

    def bracket(self) -> None:
        """Solves for all jobs at once."""
        control = Control.of(self.job.args.control)
        params = [p for job in self.solution.jobs for p in _active(job)]
        params.sort(key=lambda p: p.entry.ordinal)

        def joined(tensors: Iterator[Tensor]) -> Tensor:
            return torch.cat([t.flatten().cpu().double() for t in tensors])

        g, h = joined(p.gradient for p in params), joined(p.sample + p.decay for p in params)
        radius = control.xi.item() ** (1 / 3)
        usable = all(0 <= value <= 1e18 for p in params for value in (p.lr, p.decay))
        control.radius.fill_(radius)
        control.accepted.zero_()
        control.valid.fill_(
            bool(g.norm().isfinite() & h.isfinite().all() & control.loss.isfinite().cpu())
            and usable
        )
        self.solution.steps = {job: [] for job in self.solution.jobs}
        if not control.valid:
            return
        s, lam = solve(g, h, radius)
        control.nu.fill_(2 * lam / radius)
        decay = 0.0
        for p, part in zip(params, s.split([p.entry.width for p in params]), strict=True):
            x = p.x.cpu().double().flatten()
            decay += p.decay * (part @ (x + part / 2)).item() if p.decay else 0
            self.solution.steps[p.job].append(
                (p.i, part.view(p.x.shape).to(p.x.dtype).to(p.x.device))
            )
        cube = s.norm().item() ** 3
        predicted = -(g @ s + s @ (h * s) / 2 + control.nu.item() * cube / 6).item()
        along = ((s @ (h * s)).abs() / (s @ s)).item()
        curvature = max(abs(h.min().item()), along) if h.numel() else 0.0
        self.solution.model = predicted, decay, cube, curvature

    def measure(self) -> None:
        """`bracket` has solved it."""

    narrow = measure

    def trial(self) -> None:
        while self.solution.steps[self.job]:
            i, s = self.solution.steps[self.job].pop()
            p = Parameter(self.job, i)
            p.hessian.copy_(p.sample)
            self.job.args.estimates[i] += _settings(self.job).probes > 0 and p.entry.width > 0
            p.sample.copy_(p.x)
            p.gradient.copy_(s)
            self.moved.append(i)
            p.x += s

    def verdict(self) -> None:
        control, settings = Control.of(self.job.args.control), _settings(self.job)
        control.step.add_(1)
        if not control.valid:
            control.skipped.add_(1)
            control.ratio.fill_(math.nan)
            control.nu.fill_(math.nan)
            return
        predicted, decay, cube, curvature = self.solution.model
        size = control.loss.abs()
        delta = (settings.noise + control.slack) * size
        above, below = control.loss - control.trial_loss - decay + delta, predicted + delta
        ratio = 1.0 if above == 0 and below == 0 else (above / below).item()
        accepted = math.isfinite(ratio) and ratio >= settings.eta1
        xi = control.xi.item()
        if accepted and ratio >= settings.eta2:
            xi = max(settings.alpha1 * cube, xi)
        elif not accepted and cube > 0:
            xi = max(settings.alpha2 * cube, settings.xi_min)
        control.peak.copy_(control.peak.maximum(size))
        control.slack.mul_(FADE)
        collapsed = control.xi <= COLLAPSE * min(settings.xi0, 0.1)
        steep = control.nu * control.radius / 2 > STEEP * curvature
        if (
            not accepted
            and collapsed
            and steep
            and below > FLAT * size
            and size > GONE * control.peak
        ):
            control.stalls.add_(1)
            control.slack.mul_(2).clamp_(SLACK, 1)
            xi = settings.xi0
        control.ratio.fill_(ratio)
        control.accepted.fill_(accepted)
        control.xi.fill_(min(xi, settings.xi_max))

    def settle(self) -> None:
        accepted = bool(Control.of(self.job.args.control).accepted)
        for i in self.moved:
            p = Parameter(self.job, i)
            p.x.copy_(p.sample + p.lr * p.gradient if accepted and p.lr else p.sample)
