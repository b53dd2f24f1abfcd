"""The search for a learning rate. Every optimizer that is tuned gets the same one."""

import math
from collections.abc import Callable

MAX_TRIALS = 14


def search(
    loss_at: Callable[[float], float], start: float, margin: float = 0.0
) -> dict[float, float]:
    """Losses by lr, halving and doubling `start` until both ends trail the best by `margin`."""
    found = {start: loss_at(start)}
    while len(found) < MAX_TRIALS:
        limit = min(found.values()) * (1 + margin)
        if found[min(found)] <= limit:
            lr = min(found) / 2
        elif found[max(found)] <= limit:
            lr = max(found) * 2
        else:
            break
        found[lr] = loss_at(lr)
    return dict(sorted(found.items()))


def best(found: dict[float, float]) -> float:
    return min(found, key=found.__getitem__)


def width(found: dict[float, float], margin: float) -> str:
    """The ratio of the largest to the smallest lr within `margin` of the best loss, interpolated.

    It is a lower bound if the trials ran out before one fell short on each side.
    """
    limit = min(found.values()) * (1 + margin)
    good = [lr for lr, loss in found.items() if loss <= limit]
    ratio, bound = max(good) / min(good), ""
    for edge, beyond in ((min(good), min(good) / 2), (max(good), max(good) * 2)):
        if beyond in found:
            ratio *= 2 ** (math.log(limit / found[edge]) / math.log(found[beyond] / found[edge]))
        else:
            bound = "≥ "
    return f"{bound}{float(f'{ratio:.2g}'):g}x"
