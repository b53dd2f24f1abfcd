"""Optimizers by recipe: a name and its options, such as `adacn:scope=tensor,eps=1e-8`."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import authors
from . import secants
from .tasks import Task

# The paper's settings, without its ramp of rho, which the training loop adds.
PAPER = {"scope": "global", "eps": 1e-8}
AUTHORS = ("authors", "authors-downhill")  # the gap between them is what rejecting costs
# These take a closure, and have no learning rate to tune or schedule.
CUBIC = ("adacubic", *AUTHORS)
NAMES = ("sgd", "adamw", "adabound", "apollo", "adacn", "adacn-paper", *CUBIC)
# Decoupled decay is scaled by AdamW's far smaller lr, so it needs a larger coefficient.
ADAMW_DECAY_FACTOR = 100


def parse(recipe: str) -> tuple[str, dict[str, Any]]:
    name, _, rest = recipe.partition(":")
    if name not in NAMES:
        raise ValueError(f"unknown optimizer {name!r}; choose from {', '.join(NAMES)}")
    options = {}
    for option in filter(None, rest.split(",")):
        key, _, text = option.partition("=")
        try:
            options[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            options[key] = getattr(torch, text) if key.endswith("dtype") else text
    if options.get("secant", secants.KINDS[0]) not in secants.KINDS:
        raise ValueError(f"secant must be one of {', '.join(secants.KINDS)}")
    return name, options


def first_lr(recipe: str, task: Task) -> float:
    """Where the search for a learning rate starts."""
    name, _ = parse(recipe)
    # torch's SGD sums gradients where AdaCN averages them, so its steps are ten times as long.
    starts = {"sgd": task.lr / 10, "apollo": task.lr / 10, "adabound": task.lr / 100, "adamw": 4e-3}
    return starts.get(name, task.lr)


def build(
    recipe: str,
    params: Iterable[Tensor],
    lr: float | None,
    weight_decay: float = 0.0,
    authors_file: Path | None = None,
) -> Optimizer:
    name, options = parse(recipe)
    if name in AUTHORS:
        if authors_file is None:
            raise ValueError("the authors' optimizer needs --authors, the path of AdaCubic.py")
        return authors.build(authors_file, params, **options)

    decay = weight_decay * (ADAMW_DECAY_FACTOR if name == "adamw" else 1)
    options = {"weight_decay": decay} | ({} if lr is None else {"lr": lr}) | options
    if name == "sgd":
        return torch.optim.SGD(params, momentum=0.9, fused=True, **options)
    if name == "adamw":
        return torch.optim.AdamW(params, fused=True, **options)
    if name in ("adabound", "apollo"):
        from pytorch_optimizer import AdaBound, ApolloDQN

        if name == "adabound":
            # Its bounds close in on final_lr, so that is tuned with lr, at their default ratio.
            options.setdefault("final_lr", 100 * options["lr"])
            return AdaBound(params, weight_decouple=False, **options)
        return ApolloDQN(params, warmup_steps=0, **options)  # the loop warms every optimizer up

    from adacn_cuda import AdaCN, AdaCubic

    if name == "adacubic":
        return AdaCubic.paper(params, **options)
    options.pop("secant", None)  # the training loop applies it
    return AdaCN(params, **(PAPER | options if name == "adacn-paper" else options))


def share_above_theta(adacn: Optimizer) -> float:
    """The share of weights whose D exceeds theta. The others take momentum SGD's step."""
    above = total = 0
    for group in adacn.param_groups:
        for param in group["params"]:
            state = adacn.state[param]
            shift = group["rho"] / 2 * state["last_norm_sq"].sqrt()
            above += int(((state["curvature"].float() + shift).abs() > group["theta"]).sum())
            total += param.numel()
    return above / total
