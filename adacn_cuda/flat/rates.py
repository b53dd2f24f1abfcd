"""Notices a learning rate that was meant for AdamW, or that Hugging Face's Trainer has dropped."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

from .options import Group

CREATOR = "transformers.trainer", "create_optimizer"
DROPPED = (
    "TrainingArguments has learning_rate={asked:g}, but Trainer does not pass that on to {name}, "
    "which runs with lr={used:g}. Remove learning_rate, and give any lr with the optimizer, as in "
    "optimizer_cls_and_kwargs=({name}, {{'lr': {used:g}}})"
)
SMALL = (
    "{name} barely moves at lr={lr:g}, which is on AdamW's scale; a library may have put in its "
    "own default. {advice}"
)


def chosen_rate(arguments: Any) -> float | None:
    """The `learning_rate` of these TrainingArguments, unless it was left at its default."""
    rate = arguments.learning_rate
    return None if rate == type(arguments).learning_rate else rate


def warn_if_dropped(arguments: Any, groups: Sequence[Group]) -> None:
    used = [float(group["initial_lr" if "initial_lr" in group else "lr"]) for group in groups]
    if (asked := chosen_rate(arguments)) is not None and asked not in used:
        message = DROPPED.format(asked=asked, used=used[0], name=groups[0]["optimizer"])
        warnings.warn(message, stacklevel=2)


def calling_trainer() -> Any:
    """The Trainer that is constructing an optimizer, if any. It tells the optimizer nothing."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != CREATOR:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def warn_if_small(groups: Sequence[Group], most: float, advice: str) -> None:
    """For a new optimizer, before any scheduler. A rate of 0 is a warm-up's, and a GPU's unread."""
    rates = [group["lr"] for group in groups]
    if all(getattr(rate, "is_cpu", True) for rate in rates) and 0 < (lr := max(rates)) <= most:
        message = SMALL.format(name=groups[0]["optimizer"], lr=float(lr), advice=advice)
        warnings.warn(message, stacklevel=4)
