"""AdaCN in relative units as docs/algorithms.md writes it, in float64, with all five buffers."""

import torch


class RelativeAdaCN:
    def __init__(self, params, fresh_share=0.3, growth=2):
        self.fresh_share, self.growth = fresh_share, growth
        self.x = [p.detach().cpu().double().contiguous().clone() for p in params]
        self.s, self.G, self.B, self.m, self.V = (
            [torch.zeros_like(x) for x in self.x] for _ in range(5)
        )
        self.n, self.w = [torch.zeros(()).double()] * len(self.x), [0.02] * len(self.x)
        self.k = [0] * len(self.x)
        self.above_theta = self.shifted = 0

    def step(self, grads, groups, max_grad_norm=None):
        g = {i: grad.detach().cpu().double() for i, grad in enumerate(grads) if grad is not None}
        norm = sum(grad.square().sum() for grad in g.values()) ** 0.5
        clip = min(max_grad_norm / (norm + 1e-6), 1) if max_grad_norm else 1
        for i, grad in g.items():
            self._step(i, grad * clip * (-1 if groups[i]["maximize"] else 1), groups[i])

    def _step(self, i, g, group):
        x, s, B = self.x[i], self.s[i], self.B[i]
        k = self.k[i] = self.k[i] + 1
        (beta1, beta2), lr, rho = group["betas"], group["lr"], group["rho"]
        decoupled = group["weight_decay"] * group["decoupled_weight_decay"]
        g = g + (group["weight_decay"] - decoupled) * x

        def by_row(t):
            return t.sum(tuple(range(1, t.ndim)), keepdim=True) if t.ndim > 1 else t.sum()

        q = by_row(g * g) / by_row(torch.ones_like(g))
        n = self.n[i].minimum(4 * q) if k == 2 else self.n[i]
        average = n + 0.01 / (1 - 0.99**k) * (q - n)
        G = torch.where(average > 0, g / average.sqrt(), 0)
        self.n[i] = torch.where(n > 0, average.minimum(self.growth * n), average)

        reach = lr * x.numel() ** 0.5
        shift = rho / 2 * (reach if k == 1 else s.norm())
        theta = max(group["theta"], (rho / 2 * reach) ** 0.5 / 4)
        B = B + by_row(s * (G - self.G[i]) - s * B * s) / (by_row(s**4) + group["eps"]) * s**2
        self.m[i] = beta1 * self.m[i] + (1 - beta1) * G
        self.V[i] = beta2 * self.V[i] + (1 - beta2) * (B + shift).abs().clamp(min=theta) ** 2
        r = lr / (self.V[i] / (1 - beta2**k)).sqrt()
        s = -r * self.m[i] / (1 - beta1**k)
        move = (1 - self.fresh_share) * s - self.fresh_share * r * G
        self.x[i] = x + self.w[i] * move - 0.02 * decoupled * r * x
        self.s[i], self.G[i], self.B[i] = s, G, B
        if k == 1:
            rms = x.square().mean().sqrt().item()
            rms = rms if x.any() or x.ndim < 2 else x[0].numel() ** -0.5
            self.w[i] = max(rms if x.ndim > 1 else min(rms, 0.1), 0.02)
        self.above_theta += int((B.abs() > theta).sum())
        self.shifted += int(k > 1 and shift > theta)
