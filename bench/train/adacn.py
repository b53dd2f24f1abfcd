"""AdaCN's experiments: against its paper, against other optimizers, and over its own options."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean, median

from . import report, secants
from .loop import Result, Run
from .store import Store
from .tasks import Task
from .tuning import search

# Tables 2 to 5 of the paper.
PUBLISHED = {
    "lenet": 98.9,
    "vgg11-cifar10": 91.34,
    "resnet34-cifar10": 95.15,
    "densenet121-cifar10": 95.52,
    "vgg11-cifar100": 65.51,
    "resnet34-cifar100": 77.11,
    "densenet121-cifar100": 79.50,
    "lstm1": 83.40,
    "lstm2": 68.17,
    "lstm3": 63.26,
}
CONTESTANTS = ("sgd", "adamw", "adabound", "apollo", "adacn-paper", "adacn")
SCOPES = ("global", "tensor", "row")
EPSILONS = ("1e-10", "1e-8", "1e-6", "1e-4")


def paper(store: Store, tasks: Sequence[Task], seeds: int) -> None:
    """AdaCN with the paper's settings and with the defaults, both at the paper's lr."""
    rows = []
    for task in tasks:
        ours = [
            _test_scores(store.results(Run(task, recipe, task.lr), seeds))
            for recipe in ("adacn-paper", "adacn")
        ]
        published = str(PUBLISHED.get(task.name, ""))
        rows.append([task.name, task.metric, f"{task.lr:g}", str(task.epochs), published, *ours])
    header = ["task", "metric", "lr", "epochs", "published", "paper's settings", "defaults"]
    report.print_table("Test scores at the paper's lr", header, rows)


def compare(
    store: Store,
    tasks: Sequence[Task],
    seeds: int,
    recipes: Sequence[str] = CONTESTANTS,
    plot: str = "compare.png",
) -> None:
    """Each optimizer at its own best lr, and the range of lr that it tolerates."""
    figure, axes = report.panels(len(tasks))
    for task, ax in zip(tasks, axes, strict=True):
        rows, drawn = [], []
        for recipe in recipes:
            found = search(store, task, recipe, seeds)
            # More seeds, since those of the search flatter the lr that they chose.
            results = store.results(Run(task, recipe, found.best_lr), 2 * seeds)
            above = report.percent([result.above_theta for result in results])
            rows.append([recipe, f"{found.best_lr:g}", _test_scores(results), found.width(), above])
            scores = dict(sorted(found.scores.items()))
            ax.semilogx(list(scores), list(scores.values()), marker=".", label=recipe)
            drawn += [score for score in scores.values() if score is not None]
        ax.set(title=task.name, xlabel="lr", ylabel=f"validation {task.metric}")
        if task.is_text and drawn:  # a run that nearly diverged would flatten the others
            ax.set_ylim(0.97 * min(drawn), 1.25 * median(drawn))
        header = ["optimizer", "best lr", f"test {task.metric}", "lr range", "D > theta"]
        report.print_table(task.name, header, rows)
    report.save(figure, store.folder / plot)


def sweep(store: Store, tasks: Sequence[Task], seeds: int) -> None:
    """Every scope and eps, at the defaults' best lr."""
    for task in tasks:
        lr = search(store, task, "adacn", seeds).best_lr
        rows = []
        for scope in SCOPES:
            rows.append([scope])
            for eps in EPSILONS:
                run = Run(task, f"adacn:scope={scope},eps={eps}", lr)
                rows[-1].append(_validation_scores(store.results(run, seeds)))
        title = f"{task.name} at lr {lr:g}: validation {task.metric} (D > theta), by eps"
        report.print_table(title, ["scope", *EPSILONS], rows)


def noise(store: Store, tasks: Sequence[Task], seeds: int) -> None:
    """Secants with less noise. The first task chooses their eps, and the others judge them."""
    tuning, *held_out = tasks
    lr = search(store, tuning, "adacn", seeds).best_lr
    rows, chosen = [], ["adacn"]
    for kind in secants.KINDS:
        merits, row = {}, [kind]
        for eps in EPSILONS[:-1]:
            recipe = f"adacn:secant={kind},eps={eps}"
            trials = [store.results(Run(tuning, recipe, rate), seeds) for rate in (lr, 4 * lr)]
            best = max(trials, key=partial(_merit, tuning))
            merits[recipe] = _merit(tuning, best)
            row.append(_validation_scores(best))
        rows.append(row)
        chosen.append(max(merits, key=merits.__getitem__))
    title = f"{tuning.name}: validation {tuning.metric} (D > theta) at lr {lr:g} or {4 * lr:g}"
    report.print_table(title, ["secant", *EPSILONS[:-1]], rows)
    if held_out:
        compare(store, held_out, seeds, chosen, plot="noise.png")


def precision(store: Store, tasks: Sequence[Task], seeds: int) -> None:
    """AdaCN with bfloat16 state, and with bfloat16 weights, at float32's best lr."""
    rows = []
    for task in tasks:
        lr = search(store, task, "adacn", seeds).best_lr
        runs = [
            Run(task, "adacn", lr),
            Run(task, "adacn:state_dtype=bfloat16", lr),
            Run(task, "adacn", lr, precision="bfloat16"),
        ]
        scores = [_test_scores(store.results(run, seeds)) for run in runs]
        rows.append([task.name, task.metric, *scores])
    header = ["task", "metric", "float32", "bfloat16 state", "bfloat16 weights"]
    report.print_table("Test scores", header, rows)


def _test_scores(results: Sequence[Result]) -> str:
    return report.spread([result.final.test for result in results])


def _validation_scores(results: Sequence[Result]) -> str:
    score = report.spread([result.final.validation for result in results])
    return f"{score} ({report.percent([result.above_theta for result in results])})"


def _merit(task: Task, results: Sequence[Result]) -> float:
    return fmean(task.merit(result.final.validation) for result in results)
