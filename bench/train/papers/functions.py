"""The 2-D experiment: a convex function and Rosenbrock's."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .. import optimizers, report

Function = Callable[[Tensor, Tensor], Tensor]

STEPS = 2500
# The paper gives the functions, steps, learning rates and betas, but no starting points.
FUNCTIONS: dict[str, tuple[Function, tuple[float, float]]] = {
    "convex": (lambda x, y: (x + y) ** 2 + (x - y) ** 2 / 10, (-2.0, 1.0)),
    "Rosenbrock": (lambda x, y: (x - 1) ** 2 + 100 * (y - x**2) ** 2, (-1.5, 2.0)),
}
# A label, a recipe, its learning rate, and the options that a recipe cannot spell.
CONTESTANTS: list[tuple[str, str, float | None, dict[str, tuple[float, float]]]] = [
    ("SGD", "sgd", 5e-4, {}),
    ("Adam", "adamw:weight_decay=0", 3e-2, {"betas": (0.9, 0.9)}),
    ("Apollo", "apollo", 2e-3, {}),
    ("AdaCN, paper", "adacn-paper", 2e-3, {"betas": (0.9, 0.9)}),
    ("AdaCN, defaults", "adacn", None, {}),
    ("AdaCubic, paper", "adacubic-paper:seed=0", None, {}),
]


def trajectory(function: Function, point: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    def closure(backward: bool = True) -> Tensor:
        loss = function(*point)
        if backward:
            optimizer.zero_grad()
            loss.backward()
        return loss

    path = [point.detach().clone()]
    for _ in range(STEPS):
        optimizer.step(closure)  # type: ignore[arg-type]
        path.append(point.detach().clone())
    return torch.stack(path)


def run(folder: Path) -> None:
    """Trajectories on two functions of two variables, as in Figure 1 of AdaCN's paper."""
    figure, axes = report.panels(len(FUNCTIONS))
    rows = [[label, "default" if lr is None else f"{lr:g}"] for label, _, lr, _ in CONTESTANTS]
    for ax, (name, (function, start)) in zip(axes, FUNCTIONS.items(), strict=True):
        x, y = torch.meshgrid(*[torch.linspace(-2.5, 2.5, 200)] * 2, indexing="xy")
        ax.contour(x, y, function(x, y).log1p(), 10, colors="0.85", linewidths=0.7)
        ax.set(title=name, xlim=(-2.5, 2.5), ylim=(-2.5, 2.5))
        for row, (label, recipe, lr, options) in zip(rows, CONTESTANTS, strict=True):
            point = torch.tensor(start, dtype=torch.float64, requires_grad=True)
            optimizer = optimizers.build(recipe, [point], lr)
            optimizer.param_groups[0].update(options)
            path = trajectory(function, point, optimizer)
            ax.plot(*path.T, label=label, linewidth=1, marker="o", markevery=[-1])
            row.append(f"{function(*path[-1]):.1e}")
    report.print_table(f"Value after {STEPS} steps", ["optimizer", "lr", *FUNCTIONS], rows)
    report.save(figure, folder / "functions.png")
