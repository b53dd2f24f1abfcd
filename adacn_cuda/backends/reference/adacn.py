"""AdaCN. Equation numbers are those of Liu et al. 2021."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...records import GRADIENTS, AdaCNArgs, AdaCNGroup, AdaCNSettings
from ..interface import Job
from .streams import MASK, bits_like, random_bits, round_to

LIMIT = 1e18


def _saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def _displacement(scale: Tensor | float, m: Tensor, v: Tensor) -> Tensor:
    return torch.where(v > 0, _saturate(-scale * (m / v.sqrt()), m.dtype), 0)


def _usable(settings: Any, group: Any) -> bool:
    """The host refuses other values, unless they are tensors on the device."""
    in_range = all(0 <= value <= LIMIT for value in group) and max(group.beta1, group.beta2) < 1
    return in_range and group.theta > 0 and settings.max_grad_norm > 0


class Parameter:
    """One parameter that has a gradient, with each segment as a row of a matrix."""

    def __init__(self, job: Job[AdaCNArgs], i: int, values: list[float], clip: float) -> None:
        args, self.entry = job.args, job.entries[i]
        self.args, self.settings = args, AdaCNSettings(*values[: len(AdaCNSettings._fields)])
        start = len(self.settings) + self.entry.group * len(AdaCNGroup._fields)
        self.group: Any = AdaCNGroup(*values[start : start + len(AdaCNGroup._fields)])
        self.clip = clip if _usable(self.settings, self.group) else math.nan
        self.wide = args.last_scale.dtype
        self.weights, self.raw = (operands[i] for operands in job.table.operands)
        self.buffers = [job.view(t, i) for t in (args.exp_avg, args.exp_avg_sq, args.curvature)]
        self.last_scale = job.segments(args.last_scale, i)[:, None]
        self.last_slope = job.segments(args.last_slope, i)[:, None]
        self.step, self.last_norm_sq, self.skipped = (
            args.step[i],
            args.last_norm_sq[i],
            args.skipped[i],
        )
        self.sums = args.sums[i]
        # One segment that spans tiles, whose sums may involve other tensors and ranks.
        self.shared = self.entry.chunks > 0 and self.entry.first_range == i

    def matrix(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.entry.rows, self.entry.width).to(self.wide)

    def gradient(self) -> Tensor:
        g = self.matrix(self.raw) * self.clip / self.settings.grad_scale
        g = -g if self.group.maximize else g
        if self.group.weight_decay and not self.group.decoupled:
            g = g + self.group.weight_decay * self.matrix(self.weights)
        return g

    def last_step(self) -> Tensor:
        return _displacement(self.last_scale, *map(self.matrix, self.buffers[:2]))

    def secant_sums(self) -> tuple[Tensor, Tensor]:
        """s.g and sum(s^4) per segment; the second is NaN where the gradient is not finite."""
        s, g = self.last_step(), self.gradient()
        finite = g.isfinite().all(1, keepdim=True)
        fourth = torch.where(finite, (s**4).sum(1, keepdim=True), math.nan)
        return (s * g).sum(1, keepdim=True), fourth

    def scale(self) -> float:
        if math.isnan(self.clip):  # all is skipped
            return 0.0
        k = self.step.item() + 1
        group = self.group
        return group.lr / (1 - group.beta1**k) * math.sqrt(1 - group.beta2**k)  # eq. 15

    def update(self) -> None:
        group, entry = self.group, self.entry
        last_norm_sq, slope = self.last_norm_sq.item(), self.last_slope
        if self.args.global_scope:
            dot, fourth, slope, last_norm_sq = self.args.totals.tolist()
        else:
            dot, fourth = self.sums[:2].tolist() if self.shared else self.secant_sums()
        fourth = torch.as_tensor(fourth, dtype=self.wide, device=self.raw.device).reshape(-1, 1)
        skipped = fourth.isnan()
        coefficient = ((dot - slope) / (fourth + group.eps)).nan_to_num(0, 0, 0)

        key = random_bits(random_bits(0, entry.ordinal), int(self.step))
        x, g, s = self.matrix(self.weights), self.gradient(), self.last_step()
        m, v, b = map(self.matrix, self.buffers)
        weights, state = self.weights.dtype, self.buffers[0].dtype
        exact = min(weights.itemsize, state.itemsize) > 2
        noise = bits_like(x[:0] if exact else x, key, entry.first_index)
        more = noise * 0x2C1B3C6D & MASK

        b = round_to((b + coefficient * s * s).clamp(-LIMIT, LIMIT), state, more >> 16)  # eq. 11
        d = (b + group.rho / 2 * math.sqrt(last_norm_sq)).abs().clamp(group.theta, LIMIT)  # eq. 13
        m = _saturate(group.beta1 * m + (1 - group.beta1) * g, state)  # eq. 14
        m = round_to(m, state, noise & 0xFFFF)
        v = round_to(group.beta2 * v + (1 - group.beta2) * d**2, state, more & 0xFFFF)
        s = torch.where(skipped, 0, _displacement(self.scale(), m, v))
        if group.decoupled:
            x = x * (1 - group.lr * group.weight_decay)
        x = round_to(_saturate(x + s, weights), weights, noise >> 16)

        for old, new in zip([self.weights, *self.buffers], (x, m, v, b), strict=True):
            old.copy_(torch.where(skipped, self.matrix(old), new).view(old.shape))
        slope = torch.where(skipped, 0, s * (g + b * s)).sum(1, keepdim=True)
        for k, value in enumerate((slope, s**2, skipped & (s.numel() > 0))):
            self.sums[k] = value.sum().item()
        if self.entry.width and not self.shared:
            self.remember(skipped, slope)

    def remember(self, skipped: Tensor, slope: Tensor) -> None:
        self.last_scale.fill_(self.scale()).masked_fill_(skipped.to(self.raw.device), 0)
        self.last_slope.copy_(slope.to(self.wide).nan_to_num(0, 0, 0))

    def commit(self) -> None:
        slope, norm_sq, skipped = self.sums[:3]
        if self.shared:
            skipped = skipped > 0
            self.remember(skipped, slope)
        self.step += 1
        self.last_norm_sq.copy_(norm_sq.clamp(max=LIMIT**2))
        self.skipped += skipped


class Passes:
    def __init__(self, job: Job[AdaCNArgs]) -> None:
        self.job, self.args, self.clip = job, job.args, 1.0

    def active(self) -> Iterator[Parameter]:
        values = self.job.table.values().tolist()
        if not AdaCNSettings(*values[: len(AdaCNSettings._fields)]).found_inf:
            for i, gradient in enumerate(self.job.table.operands[GRADIENTS]):
                if gradient is not None:
                    yield Parameter(self.job, i, values, self.clip)

    def norm(self) -> None:
        self.args.sums.zero_()
        for p in self.active():
            p.sums[0] = p.raw.to(p.sums.device).double().nan_to_num(0, 0, 0).square().sum()

    def prepare(self) -> None:
        self.args.sums.zero_()
        grad_scale, _, max_grad_norm = self.job.table.values()[:3].tolist()
        self.clip = 1.0
        if math.isfinite(max_grad_norm):
            norm = math.sqrt(self.args.totals[0]) / grad_scale
            self.clip = min(max_grad_norm / (norm + 1e-6), 1.0)

    def dot(self) -> None:
        for p in self.active():
            if p.shared:
                p.sums[0], p.sums[1] = (value.item() for value in p.secant_sums())

    def reduce(self) -> None:
        """The other passes write whole sums."""

    def total(self) -> None:
        totals = self.args.totals.zero_()
        for p in self.active():
            totals[:2] += p.sums[:2]
            totals[2] += p.last_slope.sum().item()
            totals[3] += p.last_norm_sq
        totals[3].clamp_(max=LIMIT**2)

    def update(self) -> None:
        for p in self.active():
            p.update()

    def commit(self) -> None:
        for p in self.active():
            p.commit()
