"""The AdaCN paper's Algorithm 1 as written, in float64, with all five of its buffers."""

import torch


class Algorithm1:
    def __init__(self, params, scope):
        self.scope = scope
        self.x = [p.detach().cpu().double().contiguous().clone() for p in params]
        self.s, self.g, self.B, self.m, self.V = (
            [torch.zeros_like(x) for x in self.x] for _ in range(5)
        )
        self.k = [0] * len(self.x)
        self.above_theta = self.shifted = 0  # how often D, and the shift alone, passed theta

    def _sum(self, values):
        """For each tensor, the sum over each element's segment."""
        if self.scope == "global":
            return dict.fromkeys(values, sum(value.sum() for value in values.values()))
        return {
            i: v.sum(tuple(range(1, v.ndim)), keepdim=True)
            if self.scope == "row" and v.ndim > 1
            else v.sum()
            for i, v in values.items()
        }

    def step(self, grads, groups, max_grad_norm=None):
        """`groups` has the options of each tensor."""
        g = {i: grad.detach().cpu().double() for i, grad in enumerate(grads) if grad is not None}
        if max_grad_norm:
            norm = sum(grad.square().sum() for grad in g.values()) ** 0.5
            g = {i: grad * min(max_grad_norm / (norm + 1e-6), 1) for i, grad in g.items()}
        for i in g:
            group = groups[i]
            g[i] = -g[i] if group["maximize"] else g[i]
            if group["decoupled_weight_decay"]:
                self.x[i] = self.x[i] * (1 - group["lr"] * group["weight_decay"])
            else:
                g[i] = g[i] + group["weight_decay"] * self.x[i]

        s, B = self.s, self.B
        gap = self._sum({i: s[i] * (g[i] - self.g[i]) - s[i] * B[i] * s[i] for i in g})
        fourth = self._sum({i: s[i] ** 4 for i in g})
        squares = {i: s[i].square().sum() for i in g}
        if self.scope == "global":
            squares = self._sum(squares)
        for i in g:
            group = groups[i]
            beta1, beta2 = group["betas"]
            self.k[i] += 1
            B[i] = B[i] + gap[i] / (fourth[i] + group["eps"]) * s[i] ** 2
            shift = group["rho"] / 2 * squares[i].sqrt()
            D = (B[i] + shift).abs().clamp(min=group["theta"])
            self.m[i] = beta1 * self.m[i] + (1 - beta1) * g[i]
            self.V[i] = beta2 * self.V[i] + (1 - beta2) * D**2
            m_hat = self.m[i] / (1 - beta1 ** self.k[i])
            V_hat = self.V[i] / (1 - beta2 ** self.k[i])
            s[i] = -group["lr"] * m_hat / V_hat.sqrt()
            self.x[i] = self.x[i] + s[i]
            self.g[i] = g[i]
            self.above_theta += int((B[i].abs() > group["theta"]).sum())
            self.shifted += int(shift > group["theta"])
