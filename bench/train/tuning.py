"""The search for a learning rate. Every optimizer gets the same one, on the validation split."""

import math
from dataclasses import dataclass
from statistics import fmean

from . import optimizers
from .loop import Run
from .store import Store
from .tasks import Task

TOLERANCE = 1.0  # a point of accuracy or of perplexity
MAX_TRIALS = 8


@dataclass(frozen=True)
class Search:
    task: Task
    scores: dict[float, float | None]  # means over seeds, by learning rate, on a grid of doublings

    @property
    def merits(self) -> dict[float, float]:
        return {lr: self.task.merit(score) for lr, score in sorted(self.scores.items())}

    @property
    def best_lr(self) -> float:
        return max(self.merits, key=self.merits.__getitem__)

    def reach(self, factor: float) -> tuple[float, bool]:
        """How many steps of `factor` from the best lr stay within TOLERANCE, interpolated.

        Also returns whether a trial beyond them fell short; if not, the count is a lower bound.
        """
        merits, lr, steps = self.merits, self.best_lr, 0
        floor = merits[lr] - TOLERANCE
        while lr * factor in merits:
            here, there = merits[lr], merits[lr * factor]
            if there < floor:
                return steps + (here - floor) / (here - there), True
            lr, steps = lr * factor, steps + 1
        return steps, False

    def width(self) -> str:
        """The ratio of the largest to the smallest lr within TOLERANCE of the best."""
        (down, closed_below), (up, closed_above) = self.reach(0.5), self.reach(2.0)
        return f"{'' if closed_below and closed_above else '≥ '}{2 ** (down + up):.1f}x"


def search(store: Store, task: Task, recipe: str, seeds: int) -> Search:
    """Double and halve lr until both ends are more than TOLERANCE behind the best."""
    found = Search(task, {})
    lr = optimizers.first_lr(recipe, task)
    for _ in range(MAX_TRIALS):
        finals = [result.final for result in store.results(Run(task, recipe, lr), seeds)]
        scores = [final.validation for final in finals if final.validation is not None]
        found.scores[lr] = fmean(scores) if len(scores) == seeds else None
        merits = found.merits
        best = max(merits.values())
        ends = [(min(merits), 0.5), (max(merits), 2.0)]
        if best == -math.inf:
            ends.pop()
        open_ends = [end for end in ends if merits[end[0]] >= best - TOLERANCE]
        if not open_ends:
            break
        end, factor = max(open_ends, key=lambda end: merits[end[0]])
        lr = end * factor
    return found
