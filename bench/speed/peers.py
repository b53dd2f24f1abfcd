"""Other ways to take the step: AdaCN's math under torch.compile, and other optimizers."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

APOLLO = "Apollo"
PACKAGED = {  # by name: the module and the class
    "torchao AdamW8bit": ("torchao.optim", "AdamW8bit"),
    "bitsandbytes AdamW8bit": ("bitsandbytes.optim", "AdamW8bit"),
    APOLLO: ("pytorch_optimizer", "ApolloDQN"),
}


def installed() -> dict[str, Callable[[list[Tensor]], Any]]:
    """An offline machine may lack them."""
    return {
        name: getattr(import_module(module), cls)
        for name, (module, cls) in PACKAGED.items()
        if find_spec(module.partition(".")[0])
    }


def _step(x: Tensor, g: Tensor, state: list[Tensor], k: Tensor, most_unit: Tensor) -> None:
    """AdaCN's default step on a matrix. Like the kernels, it keeps three buffers."""
    m, v, b, n, slope, last_scale, norm, unit, full_shift = state
    q = (g * g).mean(1, keepdim=True)
    old = torch.where(k == 2, n.minimum(4 * q), n)
    average = old + 0.01 / (1 - 0.99**k) * (q - old)
    n.copy_(torch.where(old > 0, average.minimum(2 * old), average))
    factor, last = average.clamp(min=1e-38).rsqrt(), -last_scale * m * v.clamp(min=1e-38).rsqrt()
    gap = (last * g).sum(1, keepdim=True) * factor - slope
    b += gap / ((last**4).sum(1, keepdim=True) + 0.1) * last * last
    shift = torch.where(k == 1, full_shift, 2.5 * norm)
    d = (b + shift).abs().maximum((full_shift.sqrt() / 4).clamp(min=1))
    m.lerp_(g * factor, 0.1)
    v.lerp_(d * d, 0.01)
    last_scale.copy_((1 - 0.99**k).sqrt() / (1 - 0.9**k))
    rate = -last_scale * v.rsqrt()
    s, rms = rate * m, x.square().mean().sqrt()
    slope.copy_((s * (g * factor + b * s)).sum(1, keepdim=True))
    norm.copy_(s.square().sum().sqrt())
    x += unit * (0.7 * s + 0.3 * (1 - 0.9**k) * rate * g * factor)
    unit.copy_(torch.where(k == 1, rms.minimum(most_unit).clamp(min=0.02), unit))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().view(len(tensor) if tensor.ndim > 1 else 1, -1)


class CompiledAdaCN:
    """One compiled function, called for each tensor. A graph of all takes minutes to compile."""

    FOOTPRINT = 20  # bytes per parameter

    def __init__(self, params: list[Tensor]) -> None:
        self.params, self.k = params, params[0].new_zeros(())
        self.limits = self.k + 0.1, self.k + torch.inf
        self.state = [
            [
                *(torch.zeros_like(x) for _ in range(3)),
                *(x.new_zeros(len(x), 1) for _ in range(2)),
                *(x.new_tensor(value) for value in (0.0, 0.0, 0.02, 2.5 * x.numel() ** 0.5)),
            ]
            for x in map(_rows, params)
        ]
        torch.compiler.reset()  # or it would give up after a few models
        self.compiled = torch.compile(_step, fullgraph=True, dynamic=True)

    @torch.no_grad()
    def step(self) -> None:
        self.k += 1
        for p, state in zip(self.params, self.state, strict=True):
            assert p.grad is not None
            x, g = _rows(p).detach(), _rows(p.grad).detach()
            self.compiled(x, g, state, self.k, self.limits[p.ndim > 1])
