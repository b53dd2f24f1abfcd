"""A whole AdaCubic step as docs/algorithms.md states it, in float64, from the dense Hessian."""

import math

import numpy as np
import torch
from scipy.optimize import brentq


def exact_mu(g, d, least, radius):
    """lam + min H, by Brent's method. `d` is H - min H."""
    g, d = g[g != 0], d[g != 0]

    def excess(mu):
        with np.errstate(divide="ignore", over="ignore"):
            return np.linalg.norm(g / (d + mu)) / radius - 1

    if excess(max(least, 0.0)) <= 0:
        return max(least, 0.0)
    high = math.log(2 * np.linalg.norm(g) / radius)
    return math.exp(brentq(lambda t: min(excess(math.exp(t)), 1e9), high - 200, high, xtol=1e-13))


class AdaCubicOracle:
    """All weights are one vector `x`. `lr` and `weight_decay` have a value for each weight."""

    def __init__(
        self, x, lr, weight_decay, eps, eta1=0.05, eta2=0.75, alpha1=2.5, alpha2=0.25, xi0=0.05,
        xi_min=1e-16, xi_max=1e3, hutchinson_iters=1, hessian_every=1, hessian_beta=0.0,
    ):  # fmt: skip
        self.x, self.lr, self.weight_decay, self.eps = x, lr, weight_decay, eps
        self.eta1, self.eta2, self.alpha1, self.alpha2 = eta1, eta2, alpha1, alpha2
        self.xi, self.xi_min, self.xi_max = xi0, xi_min, xi_max
        self.iters, self.every, self.beta = hutchinson_iters, hessian_every, hessian_beta
        self.k, self.estimates = 0, []
        self.events = set()  # the branches that it has taken

    def step(self, loss, probes):
        """`probes` are this step's random draws. All else is computed here."""

        def F(x):
            return loss(x) + (self.weight_decay * x**2).sum() / 2

        x = self.x
        g = torch.autograd.functional.jacobian(F, x)
        assert len(probes) == (0 if self.k % self.every else self.iters)
        if probes:
            assert all(z.abs().eq(1).all() for z in probes)
            hessian = torch.autograd.functional.hessian(F, x, vectorize=True)
            self.estimates.append(sum(z * (hessian @ z) for z in probes) / len(probes))
        weights = [self.beta**age for age in range(len(self.estimates))]
        H = sum(w * h for w, h in zip(weights, self.estimates[::-1], strict=True)) / sum(weights)

        self.radius = self.xi ** (1 / 3)
        s, lam = self._solve(g, H, self.radius)
        self.nu, cube = 2 * lam / self.radius, s.norm().item() ** 3
        self.loss = loss(x).item()
        delta = 2 * self.eps * abs(self.loss)
        model = g @ s + s @ (H * s) / 2 + self.nu * cube / 6
        self.ratio = ((F(x) - F(x + s) + delta) / (delta - model)).item()

        self.accepted = self.ratio >= self.eta1
        if self.ratio >= self.eta2:
            verdict, xi = "grown", max(self.alpha1 * cube, self.xi)
        elif self.accepted:
            verdict, xi = "kept", self.xi
        else:
            verdict, xi = "rejected", max(self.alpha2 * cube, self.xi_min)
        self.events.add(verdict)
        if xi == self.xi_min:
            self.events.add("floor")
        if xi > self.xi_max:
            self.events.add("cap")
        self.x = x + self.lr * s if self.accepted else x
        self.xi, self.H, self.k = min(xi, self.xi_max), H, self.k + 1

    def _solve(self, g, H, radius):
        least = H.min().item()
        mu = exact_mu(g.numpy(), (H - least).numpy(), least, radius)
        s = torch.where(g == 0, 0, -g / (H - least + mu))
        if mu == 0 and least < 0:
            s[H.argmin()] = (radius**2 - s @ s).sqrt()
            self.events.add("hard")
        else:
            self.events.add("interior" if mu == least else "boundary")
        return s, mu - least
