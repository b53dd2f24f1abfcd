"""python examples/pinn.py

Solves u'' = -pi^2 sin(pi x) with u(-1) = u(1) = 0. The closure is the one that L-BFGS takes.
"""

import torch
from torch import Tensor, nn

from adacn_cuda import AdaCN, AdaCubic

STEPS = 400
x = torch.linspace(-1, 1, 32)[:, None].requires_grad_()
exact = torch.sin(torch.pi * x.detach())

for kind in (AdaCN, AdaCubic):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
    )
    optimizer = kind(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def closure() -> Tensor:
        optimizer.zero_grad()
        u = model(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = (bend + torch.pi**2 * exact).square().mean() + u[[0, -1]].square().mean()
        loss.backward()
        return loss

    for _ in range(STEPS):
        loss = optimizer.step(closure)
        scheduler.step()

    error = (model(x) - exact).abs().max()
    print(f"{kind.__name__}: final loss {loss.item():.5f}, largest error {error.item():.5f}")
