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

    def width(self) -> str:
        """The ratio of the largest to the smallest lr within TOLERANCE of the best, interpolated.

        It is a lower bound if the trials ran out before one fell short on each side.
        """
        merits = self.merits
        floor = merits[self.best_lr] - TOLERANCE
        good = [lr for lr, merit in merits.items() if merit >= floor]
        ratio, bound = max(good) / min(good), ""
        for edge, beyond in ((min(good), min(good) / 2), (max(good), max(good) * 2)):
            if beyond in merits:
                ratio *= 2 ** ((merits[edge] - floor) / (merits[edge] - merits[beyond]))
            else:
                bound = "≥ "
        return f"{bound}{ratio:.1f}x"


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
