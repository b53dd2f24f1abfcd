"""AdaCN. Equation numbers are those of Liu et al. 2021."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...records import AdaCNGroup, AdaCNSettings
from .streams import MASK, bits_like, random_bits, round_to

LIMIT = 1e18


def _saturate(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)


def _displacement(scale: Tensor | float, m: Tensor, v: Tensor) -> Tensor:
    return torch.where(v > 0, _saturate(-scale * (m / v.sqrt()), m.dtype), 0)


class Parameter:
    """One parameter that has a gradient, with each segment as a row of a matrix."""

    def __init__(self, bucket: Any, i: int, values: list[float]) -> None:
        self.bucket, self.i, self.rows = bucket, i, bucket.rows[i]
        self.settings = AdaCNSettings(*values[: len(AdaCNSettings._fields)])
        start = len(self.settings) + bucket.slots[i].group * len(AdaCNGroup._fields)
        self.group: Any = AdaCNGroup(*values[start : start + len(AdaCNGroup._fields)])
        args = bucket.args
        self.wide = args.last_scale.dtype
        self.weights, self.raw = (operands[i] for operands in bucket.table.operands)
        self.buffers = [bucket.view(t, i) for t in (args.exp_avg, args.exp_avg_sq, args.curvature)]
        self.last_scale = bucket.segment_view(args.last_scale, i)[:, None]
        self.last_slope = bucket.segment_view(args.last_slope, i)[:, None]
        self.scalars, self.sums = args.scalars[i], args.sums[i]
        self.shared = self.rows.split and self.rows.whole  # its sums may involve other tensors

    def matrix(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.rows.count, self.rows.width).to(self.wide)

    def gradient(self) -> Tensor:
        g = self.matrix(self.raw) * self.bucket.reference_clip / self.settings.grad_scale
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
        k = self.scalars[0].item() + 1
        group = self.group
        return group.lr / (1 - group.beta1**k) * math.sqrt(1 - group.beta2**k)  # eq. 15

    def update(self) -> None:
        group, entry = self.group, self.bucket.tiling.entries[self.i]
        last_norm_sq, slope = self.scalars[1].item(), self.last_slope
        if self.bucket.args.global_scope:
            dot, fourth, slope, last_norm_sq = self.bucket.args.totals.tolist()
        else:
            dot, fourth = self.sums[:2].tolist() if self.shared else self.secant_sums()
        fourth = torch.as_tensor(fourth, dtype=self.wide, device=self.raw.device).reshape(-1, 1)
        skipped = fourth.isnan()
        coefficient = ((dot - slope) / (fourth + group.eps)).nan_to_num(0, 0, 0)

        key = random_bits(random_bits(0, entry.ordinal), int(self.scalars[0]))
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
        if self.rows.width and not self.shared:
            self.remember(skipped, slope)

    def remember(self, skipped: Tensor, slope: Tensor) -> None:
        self.last_scale.fill_(self.scale()).masked_fill_(skipped.to(self.raw.device), 0)
        self.last_slope.copy_(slope.to(self.wide).nan_to_num(0, 0, 0))

    def commit(self) -> None:
        slope, norm_sq, skipped = self.sums[:3]
        if self.shared:
            skipped = skipped > 0
            self.remember(skipped, slope)
        self.scalars[0] += 1
        self.scalars[1] = norm_sq.clamp(max=LIMIT**2)
        self.scalars[2] += skipped


def _active(bucket: Any) -> Iterator[Parameter]:
    values = bucket.table.values().tolist()
    if not AdaCNSettings(*values[: len(AdaCNSettings._fields)]).found_inf:
        for i, gradient in enumerate(bucket.table.operands[1]):
            if gradient is not None:
                yield Parameter(bucket, i, values)


def _norm(bucket: Any) -> None:
    bucket.args.sums.zero_()
    for p in _active(bucket):
        p.sums[0] = p.raw.to(bucket.home).double().nan_to_num(0, 0, 0).square().sum()


def _prepare(bucket: Any) -> None:
    bucket.args.sums.zero_()
    grad_scale, _, max_grad_norm = bucket.table.values()[:3].tolist()
    bucket.reference_clip = 1.0
    if math.isfinite(max_grad_norm):
        norm = math.sqrt(bucket.args.totals[0]) / grad_scale
        bucket.reference_clip = min(max_grad_norm / (norm + 1e-6), 1.0)


def _dot(bucket: Any) -> None:
    for p in _active(bucket):
        if p.shared:
            p.sums[0], p.sums[1] = (value.item() for value in p.secant_sums())


def _total(bucket: Any) -> None:
    totals = bucket.args.totals.zero_()
    for p in _active(bucket):
        totals[:2] += p.sums[:2]
        totals[2] += p.last_slope.sum().item()
        totals[3] += p.scalars[1]
    totals[3].clamp_(max=LIMIT**2)


def _update(bucket: Any) -> None:
    for p in _active(bucket):
        p.update()


def _commit(bucket: Any) -> None:
    for p in _active(bucket):
        p.commit()


PASSES = {
    "adacn_norm": _norm,
    "adacn_prepare": _prepare,
    "adacn_dot": _dot,
    "adacn_reduce": lambda bucket: None,  # the passes above write whole sums
    "adacn_total": _total,
    "adacn_update": _update,
    "adacn_commit": _commit,
}
