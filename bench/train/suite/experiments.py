"""The suite's tables. A loss is given as its excess over a reference run's, in percent."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean, geometric_mean, stdev

from .. import optimizers, report
from ..store import Store
from . import tuning
from .loop import Run, losses, mean_loss
from .tasks import Task

CONTESTANTS = ("adacn", "adamw", "prodigy", "schedule-free")
FINE_TUNING_LR = 0.02  # AdaCN's, as documented
GOOD = 0.03  # an lr is good if its loss is within this share of the best
LONGER = 4
NO_SHIFT, NO_SECANT, ABSOLUTE = "adacn:rho=0", "adacn:eps=1e12", "adacn:units=absolute"
NARROW = ("adacn:state_dtype=bfloat16", "adacn:state_dtype=float8_e4m3fn")


def compare(store: Store, tasks: Sequence[Task], recipes: Sequence[str] = CONTESTANTS) -> None:
    """Untuned optimizers against tuned AdamW, with a warm-up and a cosine."""
    runs = {_tuned(store, task): [_untuned(task, recipe) for recipe in recipes] for task in tasks}
    _table(store, "Against tuned AdamW", recipes, runs)
    figure, (ax,) = report.panels(1, width=8)
    for column, (recipe, marker) in enumerate(zip(recipes, cycle("osD^v"))):
        ratios = [
            mean_loss(store, row[column]) / mean_loss(store, tuned) for tuned, row in runs.items()
        ]
        excess = [min(100 * (ratio - 1), 1000) for ratio in ratios]
        ax.plot(
            excess,
            [task.name for task in tasks],
            marker,
            label=recipe,
            zorder=-column,
            clip_on=False,
        )
    ax.axvline(0, color="0.3", label="tuned adamw", zorder=-10)
    ax.set_xscale("symlog", linthresh=10)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("held-out loss over tuned AdamW's, % (cut off at 1,000)")
    ax.invert_yaxis()
    ax.grid(color="0.9")
    report.save(figure, store.folder / "compare.png")


def constant(store: Store, tasks: Sequence[Task], recipes: Sequence[str] = ("adacn",)) -> None:
    """Untuned optimizers against AdamW's default, with no warm-up and no decay."""
    runs = {
        replace(_untuned(task, "adamw"), scheduled=False): [
            replace(_untuned(task, recipe), scheduled=False) for recipe in recipes
        ]
        for task in tasks
    }
    _table(store, "No schedule, against AdamW's default", recipes, runs)


def longer(store: Store, tasks: Sequence[Task], recipes: Sequence[str] = ("adacn",)) -> None:
    """Untuned optimizers at four times the steps, against AdamW tuned again."""
    runs = {}
    for task in tasks:
        tuned = replace(_tuned(store, task), length=LONGER)
        assert tuned.lr is not None
        reference = min(
            tuned, replace(tuned, lr=tuned.lr / 2), key=lambda run: mean_loss(store, run)
        )
        runs[reference] = [replace(_untuned(task, recipe), length=LONGER) for recipe in recipes]
    _table(
        store,
        "Four times the steps, against the better of AdamW's best lr and half of it",
        recipes,
        runs,
    )


def ranges(
    store: Store, tasks: Sequence[Task], recipes: Sequence[str] = ("adacn", "adamw")
) -> None:
    """Each optimizer's best lr, and the range of lr around it that is nearly as good."""
    rows = []
    for task in tasks:
        rows.append([task.name])
        for recipe in recipes:
            found = _search(store, task, recipe, GOOD)
            rows[-1] += [f"{tuning.best(found):g}", tuning.width(found, GOOD)]
    header = [f"{recipe}: {column}" for recipe in recipes for column in ("best lr", "range")]
    report.print_table(
        f"Learning rates within {GOOD:.0%} of the best loss", ["task", *header], rows
    )


def ablation(store: Store, tasks: Sequence[Task]) -> None:
    """AdaCN without its units, its cubic shift or its secant."""
    runs = {}
    for task in tasks:
        default = _untuned(task, "adacn")
        runs[default] = [
            _untuned(task, ABSOLUTE),
            _tuned(store, task, ABSOLUTE),
            replace(default, recipe=NO_SHIFT),
            replace(default, recipe=NO_SECANT),
        ]
    _table(
        store, "Against AdaCN", ["absolute units", "the same, tuned", "no shift", "no secant"], runs
    )
    flat = [replace(run, scheduled=False) for run in runs]
    runs = {run: [replace(run, recipe=NO_SECANT)] for run in flat}
    _table(store, "No schedule, against AdaCN", ["no secant"], runs)


def scale(store: Store, tasks: Sequence[Task]) -> None:
    """AdaCN with its loss multiplied by 1e-6 and by 1e6."""
    defaults = [_untuned(task, "adacn") for task in tasks]
    runs = {run: [replace(run, loss_scale=factor) for factor in (1e-6, 1e6)] for run in defaults}
    _table(store, "Against AdaCN", ["loss x 1e-6", "loss x 1e6"], runs)


def precision(store: Store, tasks: Sequence[Task], recipes: Sequence[str] = NARROW) -> None:
    """AdaCN with 16-bit and 8-bit state."""
    defaults = [_untuned(task, "adacn") for task in tasks]
    runs = {run: [replace(run, recipe=recipe) for recipe in recipes] for run in defaults}
    _table(store, "Against AdaCN", recipes, runs)


def _untuned(task: Task, recipe: str) -> Run:
    if recipe == "adacn" and task.pretrained:
        return Run(task, recipe, FINE_TUNING_LR)
    return Run(task, recipe, optimizers.default_lr(recipe))


def _search(store: Store, task: Task, recipe: str, margin: float = 0.0) -> dict[float, float]:
    start = _untuned(task, recipe).lr
    assert start is not None
    return tuning.search(lambda lr: mean_loss(store, Run(task, recipe, lr)), start, margin)


def _tuned(store: Store, task: Task, recipe: str = "adamw") -> Run:
    return Run(task, recipe, tuning.best(_search(store, task, recipe)))


def _table(store: Store, title: str, columns: Sequence[str], runs: dict[Run, list[Run]]) -> None:
    """One row for each reference run, with the runs that it maps to."""
    rows = []
    for reference, others in runs.items():
        base = losses(store, reference)
        cells = [excess(losses(store, run), base) for run in others]
        rows.append(
            [reference.task.name, f"{reference.lr:g}", f"{geometric_mean(base):.3g}", *cells]
        )
    report.print_table(title, ["task", "lr", "loss", *columns], rows)


def excess(found: Sequence[float], base: Sequence[float]) -> str:
    """The geometric mean of the seeds' ratios, with its standard error. Beyond 2, as a factor."""
    if math.inf in (*found, *base):
        return "diverges" if math.inf in found else ""
    logs = [math.log(a / b) for a, b in zip(found, base, strict=True)]
    ratio = math.exp(fmean(logs))
    if ratio > 2:
        return f"{float(f'{ratio:.2g}'):,g}x"
    error = 100 * ratio * stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0.0
    digits = int(error < 2)
    return f"{round(100 * (ratio - 1), digits) + 0.0:+.{digits}f} ± {error:.{digits}f}"
