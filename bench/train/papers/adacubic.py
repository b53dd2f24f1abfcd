"""AdaCubic's experiment: beside its authors' code, and under bfloat16 autocast."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from matplotlib.axes import Axes

from .. import report
from ..optimizers import AUTHORS
from ..store import Store
from . import loop
from .loop import Point, Result, Run
from .tasks import Task

RECOMMENDED = (
    "adacubic-paper:hessian_every=10,hessian_beta=0.9,average_conv_kernel=True,lr=1.2,eta2=0.95"
)
CONTESTANTS = ("adacubic-paper", RECOMMENDED)
# Evaluations averaged. With BatchNorm and steps that never decay, neighbours lie points apart.
SMOOTHING = 3
SHARES = 1 / 4, 1 / 2, 1  # of the authors' time


def compare(store: Store, tasks: Sequence[Task], recipes: Sequence[str] = CONTESTANTS) -> None:
    """AdaCubic beside the authors' code: at equal epochs, and in shares of their time."""
    figure, axes = report.panels(len(tasks))
    for task, ax in zip(tasks, axes, strict=True):
        groups = {name: loop.results(store, Run(task, name)) for name in AUTHORS}
        budget = round(fmean(result.final.seconds for result in groups["authors"]), 1)
        groups["adacubic"] = loop.results(
            store, Run(task, "adacubic", min_seconds=round(budget / 4, 1))
        )
        for recipe in recipes:
            groups[recipe] = loop.results(store, Run(task, recipe, min_seconds=budget))
        faster = Run(replace(task, channels_last=True), recipes[-1], min_seconds=budget)
        groups[f"{recipes[-1]}, channels_last"] = loop.results(store, faster)
        autocast = Run(task, recipes[0], autocast=True)
        groups[f"{recipes[0]}, autocast"] = loop.results(store, autocast)

        rows = []
        for label, results in groups.items():
            limits = [("epoch", task.epochs), *(("seconds", budget * share) for share in SHARES)]
            scores = [_score_at(results, axis, limit) for axis, limit in limits]
            if label in AUTHORS:  # they run for the epochs, whose mean time is the budget
                scores[-1] = scores[0]
            pace = fmean(result.final.seconds / result.final.epoch for result in results)
            rejected = report.percent([result.rejected for result in results])
            rows.append([label, *scores, f"{pace:.1f}", rejected, _passes(results)])
            _draw(ax, task, results, budget, label)
        times = [f"{task.epochs} epochs", *(f"{budget * share:.0f} s" for share in SHARES)]
        header = ["optimizer", *times, "s per epoch", "rejected", "solves, by passes"]
        report.print_table(f"{task.name}: test {task.metric} after", header, rows)
    report.save(figure, store.folder / "adacubic.png")


def _score_at(results: Sequence[Result], axis: str, limit: float) -> str:
    """Test scores on reaching `limit`; blank if a run has none, or finished short of it."""
    scores = []
    for result in results:
        points = [point for point in result.curve if getattr(point, axis) <= limit]
        if not points or (result.final.test is not None and getattr(result.final, axis) < limit):
            return ""
        recent = [point.test for point in points[-SMOOTHING:]]
        scores.append(None if None in recent else fmean(s for s in recent if s is not None))
    return report.spread(scores)


def _passes(results: Sequence[Result]) -> str:
    totals: Counter[int] = Counter()
    for result in results:
        totals.update(dict(enumerate(result.passes or [])))
    return ", ".join(f"{passes}: {count}" for passes, count in sorted(totals.items()) if count)


def _draw(ax: Axes, task: Task, results: Sequence[Result], limit: float, label: str) -> None:
    """The mean over seeds, up to the first divergence."""
    stages: list[tuple[Point, ...]] = list(zip(*(r.curve for r in results), strict=False))
    x, y = [], []
    for points in stages:
        scores = [point.test for point in points if point.test is not None]
        position = fmean(point.seconds for point in points)
        if len(scores) < len(points) or position > 1.01 * limit:
            break
        x.append(position)
        y.append(fmean(scores))
    ax.plot(x, y, label=label)
    ax.set(title=task.name, xlabel="seconds", ylabel=f"test {task.metric}")
