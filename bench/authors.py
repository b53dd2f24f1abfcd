"""The AdaCubic authors' optimizer, as a peer to measure against.

Their code is not distributed here. Get `AdaCubic.py` from github.com/iTsingalis/AdaCubic.
"""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

# Their constructor has no defaults for these; the values are the defaults of ours.
SETTINGS = {"eta1": 0.05, "eta2": 0.75, "alpha1": 2.5, "alpha2": 0.25}


def load_class(path: str | Path) -> type[Optimizer]:
    """Run the Python file at `path` and return the `AdaCubic` class it defines."""
    spec = importlib.util.spec_from_file_location("authors_adacubic", path)
    if spec is None or spec.loader is None or not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a Python file; expected the authors' AdaCubic.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "AdaCubic"):
        raise ImportError(f"{path} defines no AdaCubic class")
    return module.AdaCubic


def build(path: str | Path, params: Iterable[Tensor], **options: Any) -> Optimizer:
    """Their optimizer over `params`, which must be contiguous (not channels_last)."""
    return load_class(path)(params, **(SETTINGS | options))  # type: ignore[arg-type]


def closure(optimizer: Optimizer, loss_fn: Callable[[], Tensor]) -> Callable[..., Tensor]:
    """Turn a function that returns the loss into the closure their `step` expects."""

    def evaluate(backward: bool = True) -> Tensor:
        loss = loss_fn()
        if backward:
            optimizer.zero_grad()
            loss.backward(create_graph=True)
        return loss

    return evaluate


def step_downhill(optimizer: Optimizer, loss_fn: Callable[[], Tensor]) -> Tensor:
    """Their step, undone if it raised the loss, as the paper's rule has it."""
    weights = [p.detach() for group in optimizer.param_groups for p in group["params"]]
    before, losses = [x.clone() for x in weights], []

    def recorded() -> Tensor:
        losses.append(loss_fn())
        return losses[-1]

    optimizer.step(closure(optimizer, recorded))  # type: ignore[arg-type]
    if not losses[-1] <= losses[0]:
        torch._foreach_copy_(weights, before)
    return losses[0]
