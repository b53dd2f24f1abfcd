"""AdaCubic in relative units. Its decisions are taken on the host, for all jobs at once."""

import math

import torch
from torch import Tensor

from ...records import GONE, TILE, AdaCubicSettings, Control
from . import adacubic
from .adacubic import Parameter, averaged, joined, settings_of, solve


def _root(p: Parameter) -> Tensor:
    """sqrt(v), kept above 0."""
    return p.part("exp_avg_sq").clamp(min=torch.finfo(p.x.dtype).tiny).sqrt().double()


def _scale(p: Parameter) -> float:
    return p.job.args.scale[p.i].item()


def _hessian(p: Parameter, settings: AdaCubicSettings) -> Tensor:
    return p.part("hessian").clamp(min=0) if settings.curved else torch.zeros_like(p.x)


def _follow(usual: Tensor, value: float, count: float, settings: AdaCubicSettings) -> float:
    """Adds what is kept of a value to its average, and returns that."""
    if usual > 0:
        value = min(value, settings.spike * usual.item())
    if value > 0:
        usual.fill_(averaged(usual.item(), count, value, settings.beta2) if usual > 0 else value)
    return value


class Passes(adacubic.Passes):
    def screen(self) -> None:
        """`admit` and `bound` do it all."""

    absorb = gauge = screen

    def admit(self) -> None:
        c, settings = Control.of(self.job.args.control), settings_of(self.job)
        params = self.solution.parameters()
        # The kernels keep it in this unit, in which no tile's sum can overflow.
        size = (joined(p.gradient() for p in params).abs() / (2 * TILE)).sum().item()
        usable = all(0 <= value <= 1e18 for p in params for value in (p.lr, p.decay))
        c.valid.fill_(usable and math.isfinite(size) and math.isfinite(c.loss))
        c.accepted.zero_()
        if c.valid:
            count = (c.step - c.skipped).item()
            c.clip.fill_(_follow(c.usual_gradient, size, count, settings) / size if size else 1)
            _follow(c.usual_loss, abs(c.loss.item()), count, settings)

    def bound(self) -> None:
        c, settings = Control.of(self.job.args.control), settings_of(self.job)
        if not c.valid:
            return
        params = self.solution.parameters()
        found = promised = weights = paced = 0.0
        for p in params:
            m, v, largest = (
                p.part("exp_avg"),
                p.part("exp_avg_sq"),
                1e18 if p.x.itemsize == 4 else 1e150,
            )
            g = (p.gradient() * c.clip.item()).clamp(-largest, largest)
            last = p.lr * _scale(p) * m / _root(p)
            found, promised = found + (g * last).sum().item(), promised + (m * last).sum().item()
            count = p.job.args.updates[p.i].item()
            m.copy_(averaged(m, count, g, settings.beta1))
            v.copy_(averaged(v, count, g * g, settings.beta2))
            if settings.probes:
                p.part("hessian").copy_(p.estimate())
            part = _scale(p) * (v / _root(p)).sum().item()
            weights, paced = weights + part, paced + p.lr * part

        level = max(c.usual_loss.item(), settings.min_radius * weights / settings.budget)
        c.top_loss.clamp_(min=level)
        c.harm.sub_((c.rate * found / c.top_loss).nan_to_num(0, 0, 0)).clamp_(min=0)
        confirmed = c.rate > 0 and found > settings.confirmation * promised
        c.streak.add_(int(paced >= weights / 2) if confirmed else -settings.setback)
        c.streak.clamp_(0, settings.max_streak)
        boost = 2 ** (max(c.streak.item() - settings.patience, 0) / settings.doubling)
        radius = min(
            settings.max_radius, settings.budget * level / weights if weights else math.inf
        )
        radius *= boost * min(((c.step - c.skipped).item() + 1) / settings.warm_up, 1)
        radius *= (c.trust / (1 + settings.caution * c.harm) ** 0.25).item()

        lam = 1 / radius
        if weights:
            g = joined(p.part("exp_avg") * (_scale(p) / _root(p)).sqrt() for p in params)
            h = joined(_hessian(p, settings) * (_scale(p) / _root(p)) for p in params)
            lam += solve(g, h + lam, settings.coherence * radius * math.sqrt(weights))[1]
        c.radius.fill_(radius)
        c.nu.fill_(lam)
        self.solution.forecast = torch.zeros(3, dtype=torch.float64, device="cpu")

    def move(self) -> None:
        c, settings, args = Control.of(self.job.args.control), settings_of(self.job), self.job.args
        for p in adacubic.active(self.job) if c.valid else ():
            m, h, lam = p.part("exp_avg"), _hessian(p, settings), c.nu.item()
            s = -p.lr * m / (h + lam * _root(p) / _scale(p))
            change = s - min(p.lr * _scale(p) / lam * p.decay, 1) * p.x
            if settings.judged:
                terms = p.gradient() * change, m * s, h * s * s
                self.solution.forecast += torch.stack([term.sum() for term in terms]).cpu()
                p.part("scratch").copy_(p.x)
                self.moved.append(p.i)
            p.x += change.to(p.x.dtype)
            if p.entry.width:
                args.updates[p.i] += 1
                if settings.probes:
                    args.estimates[p.i] += 1

    def review(self) -> None:
        c, settings = Control.of(self.job.args.control), settings_of(self.job)
        c.step.add_(1)
        c.ratio.fill_(math.nan)
        c.accepted.copy_(c.valid)
        if not c.valid:
            c.skipped.add_(1)
            c.nu.fill_(math.nan)
            return
        if settings.judged:
            batch_slope, slope, bend = self.solution.forecast.tolist()
            rise, delta = c.trial_loss - c.loss, settings.noise * c.loss.abs()
            above, below = delta - (rise - batch_slope + slope), delta - (slope + bend / 2)
            c.ratio.fill_(1 if above == 0 and below == 0 else (above / below).item())
            c.accepted.fill_(bool(rise.isfinite() and rise <= c.top_loss))
            c.trials.add_(1)
            c.acceptances.add_(c.accepted)
            spent, explained = c.trust <= settings.least_trust, c.ratio >= settings.stall_ratio
            if spent and not explained and c.loss.abs() > GONE * c.top_loss:
                c.stalls.add_(1)
                c.trust.fill_(1)
            elif not c.accepted:
                c.trust.mul_(settings.retreat)
            else:
                c.trust.mul_(settings.growth ** (-1 if c.ratio < settings.least_ratio else 1))
            c.trust.clamp_(settings.least_trust, 1)
        c.rate.copy_(c.accepted / c.nu)
