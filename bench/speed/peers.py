"""The AdaCN paper's Algorithm 1 under torch.compile, at its best."""

from typing import Any

import torch
from torch import Tensor

LR, BETAS, EPS, RHO, THETA = 0.2, (0.9, 0.999), 1e-6, 5.0, 1.0
# The options with which AdaCN computes the same, whatever its defaults are.
ALGORITHM1: dict[str, Any] = {
    "scope": "global",
    "lr": LR,
    "betas": BETAS,
    "eps": EPS,
    "rho": RHO,
    "theta": THETA,
}


def _algorithm1(x: Tensor, g: Tensor, state: list[Tensor], k: Tensor) -> None:
    lr, (beta1, beta2), eps, rho, theta = LR, BETAS, EPS, RHO, THETA
    s, previous, b, m, v = state
    k += 1
    gap = (s * (g - previous) - s * b * s).sum()
    b += gap / ((s**4).sum() + eps) * s * s
    d = (b + rho / 2 * (s * s).sum().sqrt()).abs().clamp(min=theta)
    m.copy_(beta1 * m + (1 - beta1) * g)
    v.copy_(beta2 * v + (1 - beta2) * d * d)
    s.copy_(-lr * (1 - beta2**k).sqrt() / (1 - beta1**k) * m * v.rsqrt())
    previous.copy_(g)
    x += s


class CompiledAlgorithm1:
    """It gets all weights and gradients as one flat tensor, at no charge for making it so."""

    FOOTPRINT = 28  # bytes per parameter

    def __init__(self, params: list[Tensor]) -> None:
        (self.x,) = params
        self.state = [torch.zeros_like(self.x) for _ in range(5)]
        self.k = self.x.new_zeros(())
        torch.compiler.reset()  # or it would give up after a few sizes
        self.compiled = torch.compile(_algorithm1, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def step(self) -> None:
        self.compiled(self.x, self.x.grad, self.state, self.k)  # type: ignore[arg-type]
