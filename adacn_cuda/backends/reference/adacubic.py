"""AdaCubic. The dual solve is a plain float64 bisection on the host, run to full precision."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...records import AdaCubicGroup, AdaCubicSettings, Control
from .streams import bits_like, random_bits


def _settings(bucket: Any) -> AdaCubicSettings:
    return AdaCubicSettings(*bucket.table.values()[: len(AdaCubicSettings._fields)].tolist())


class Parameter:
    def __init__(self, bucket: Any, i: int) -> None:
        self.bucket, self.i, self.slot = bucket, i, bucket.slots[i]
        start = len(AdaCubicSettings._fields) + self.slot.group * len(AdaCubicGroup._fields)
        self.lr, self.decay = bucket.table.values()[start : start + 2].tolist()
        args = bucket.args
        self.x = bucket.table.operands[0][i]
        self.hessian, self.gradient, self.sample = (
            bucket.view(flat, i) for flat in (args.hessian, args.gradient, args.sample)
        )

    def probe(self) -> Tensor:
        control = Control.of(self.bucket.args.control)
        key = random_bits(int(control.seed), int(control.step))
        key = random_bits(key, int(_settings(self.bucket).probe))
        return (bits_like(self.x, random_bits(key, self.slot.ordinal)) >> 31) * 2 - 1


def _all(bucket: Any) -> Iterator[Parameter]:
    return (Parameter(bucket, i) for i in range(len(bucket.slots)))


def _active(bucket: Any) -> Iterator[Parameter]:
    addresses = bucket.table.addresses(1).tolist()
    return (p for p in _all(bucket) if addresses[p.i])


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


def _probe(bucket: Any) -> None:
    for p in _all(bucket):
        p.gradient.copy_(p.probe())


def _accumulate(bucket: Any) -> None:
    settings = _settings(bucket)
    for p, product in zip(_all(bucket), bucket.table.operands[2], strict=True):
        if not settings.adds:
            p.sample.zero_()
        if product is not None:
            p.sample += p.probe() * product * settings.share / settings.probes


def _gather(bucket: Any) -> None:
    for p, g in zip(_all(bucket), bucket.table.operands[1], strict=True):
        decay = p.decay * p.x if p.decay else torch.zeros_like(p.x)
        p.gradient.copy_((decay if g is None else g + decay) * _settings(bucket).share)


def _average(bucket: Any) -> None:
    for p in _all(bucket):
        if p.x.ndim > 2:
            p.sample.copy_(p.sample.mean(tuple(range(2, p.x.ndim)), keepdim=True))


def _survey(bucket: Any) -> None:
    settings = _settings(bucket)
    beta = settings.hessian_beta
    for p in _active(bucket):
        if settings.probes:
            k = bucket.args.estimates[p.i].item()
            biased = beta * (1 - beta**k) * p.hessian + (1 - beta) * p.sample
            p.sample.copy_(biased / (1 - beta ** (k + 1)))
        else:
            p.sample.copy_(p.hessian)
    bucket.reference_moved = []


def _bracket(lead: Any) -> None:
    """Solves for all buckets at once, and leaves each parameter's step with its bucket."""
    control = Control.of(lead.args.control)
    params = [p for bucket in lead.peers for p in _active(bucket)]
    params.sort(key=lambda p: p.slot.ordinal)

    def joined(tensors: Iterator[Tensor]) -> Tensor:
        return torch.cat([t.flatten().cpu().double() for t in tensors])

    g, h = joined(p.gradient for p in params), joined(p.sample + p.decay for p in params)
    radius = control.xi.item() ** (1 / 3)
    control.radius.fill_(radius)
    control.accepted.zero_()
    control.valid.fill_(bool(g.norm().isfinite() & h.isfinite().all()) and control.loss.isfinite())
    for bucket in lead.peers:
        bucket.reference_steps = []
    if not control.valid:
        return
    s, lam = solve(g, h, radius)
    control.nu.fill_(2 * lam / radius)
    decay = 0.0
    for p, part in zip(params, s.split([p.slot.numel for p in params]), strict=True):
        x = p.x.cpu().double().flatten()
        decay += p.decay * (part @ (x + part / 2)).item() if p.decay else 0
        p.bucket.reference_steps.append((p.i, part.view(p.x.shape).to(p.x.dtype).to(p.x.device)))
    cube = s.norm().item() ** 3
    predicted = -(g @ s + s @ (h * s) / 2 + control.nu.item() * cube / 6).item()
    lead.reference_model = predicted, decay, cube


def _trial(bucket: Any) -> None:
    while bucket.reference_steps:
        i, s = bucket.reference_steps.pop()
        p = Parameter(bucket, i)
        p.hessian.copy_(p.sample)
        bucket.args.estimates[i] += _settings(bucket).probes > 0 and p.slot.numel > 0
        p.sample.copy_(p.x)
        p.gradient.copy_(s)
        bucket.reference_moved.append(i)
        p.x += s


def _verdict(lead: Any) -> None:
    control, settings = Control.of(lead.args.control), _settings(lead)
    control.step.add_(1)
    if not control.valid:
        control.skipped.add_(1)
        control.ratio.fill_(math.nan)
        control.nu.fill_(math.nan)
        return
    predicted, decay, cube = lead.reference_model
    delta = settings.noise * control.loss.abs()
    above, below = control.loss - control.trial_loss - decay + delta, predicted + delta
    ratio = 1.0 if above == 0 and below == 0 else (above / below).item()
    accepted = math.isfinite(ratio) and ratio >= settings.eta1
    xi = control.xi.item()
    if accepted and ratio >= settings.eta2:
        xi = max(settings.alpha1 * cube, xi)
    elif not accepted and cube > 0:
        xi = max(settings.alpha2 * cube, settings.xi_min)
    control.ratio.fill_(ratio)
    control.accepted.fill_(accepted)
    control.xi.fill_(min(xi, settings.xi_max))


def _settle(bucket: Any) -> None:
    accepted = bool(Control.of(bucket.args.control).accepted)
    for i in bucket.reference_moved:
        p = Parameter(bucket, i)
        p.x.copy_(p.sample + p.lr * p.gradient if accepted and p.lr else p.sample)


PASSES = {
    "adacubic_probe": _probe,
    "adacubic_accumulate": _accumulate,
    "adacubic_gather": _gather,
    "adacubic_average": _average,
    "adacubic_survey": _survey,
    "adacubic_bracket": _bracket,
    "adacubic_measure": lambda bucket: None,  # _bracket has solved it
    "adacubic_narrow": lambda bucket: None,
    "adacubic_trial": _trial,
    "adacubic_verdict": _verdict,
    "adacubic_settle": _settle,
}
