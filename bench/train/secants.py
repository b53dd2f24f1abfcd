"""Secant equations with less mini-batch noise than AdaCN's, to measure against it.

Eq. 11 adds `gap / (sum(s^4) + eps) * s^2` to `B`. With `u` the step before `s`:

    AdaCN's own  gap = s.(g - g_prev - B s)         s holds g_prev's noise, which inflates the gap
    lagged       gap = u.(g - g_prev - B s)         u holds none of it
    momentum     gap = s.(m - m_prev - B s)         the noise is averaged down
    same-batch   gap = s.(g - g(x - s) - B s)       no noise, for a second backward pass

The kernels take the gap to be `s.g - last_slope`, so each runs on them by setting `last_slope`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

KINDS = ("lagged", "momentum", "same-batch")


class Secant:
    def __init__(self, adacn: Optimizer, kind: str) -> None:
        self.adacn, self.kind = adacn, kind
        (self.group,) = adacn.param_groups
        self.params: list[Tensor] = self.group["params"]
        self.earlier = [(torch.zeros_like(p),) * 2 for p in self.params]  # g_prev and u

    def step(self, backward: Callable[[], Tensor]) -> Tensor:
        """`backward` sets the gradients of one batch, and returns its loss."""
        steps = list(map(self._last_step, self.params))
        if self.kind == "same-batch":
            self.earlier = list(zip(self._gradients_before(steps, backward), steps, strict=True))
        loss = backward()
        for i, (param, s) in enumerate(zip(self.params, steps, strict=True)):
            state, g = self.adacn.state[param], self._gradient(param)
            g_prev, along = self.earlier[i]
            change = g - g_prev
            if self.kind == "momentum":
                change, along = (1 - self.group["betas"][0]) * (g - state["exp_avg"]), s
            slope = s * g - along * (change - state["curvature"] * s)
            state["last_slope"].copy_(slope.reshape(*state["last_slope"].shape, -1).sum(-1))
            self.earlier[i] = g, s
        self.adacn.step()
        return loss

    def _last_step(self, param: Tensor) -> Tensor:
        state = self.adacn.state[param]
        scale, v = state["last_scale"], state["exp_avg_sq"]
        scale = scale.view(*scale.shape, *[1] * (param.ndim - scale.ndim))
        return torch.where(v > 0, -scale * state["exp_avg"] / v.sqrt(), 0)

    def _gradient(self, param: Tensor) -> Tensor:
        assert param.grad is not None
        return param.grad.add(param.detach(), alpha=self.group["weight_decay"])

    def _gradients_before(
        self, steps: list[Tensor], backward: Callable[[], Tensor]
    ) -> list[Tensor]:
        """This batch's gradients at the weights before `steps`, with the same dropout."""
        weights = [param.detach() for param in self.params]
        now = [x.clone() for x in weights]
        torch._foreach_sub_(weights, steps)
        with torch.random.fork_rng({x.device for x in weights if x.is_cuda}):
            backward()
        gradients = list(map(self._gradient, self.params))
        torch._foreach_copy_(weights, now)
        return gradients

    def state_dict(self) -> dict[str, Any]:
        return {"earlier": self.earlier}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.earlier = state["earlier"]
