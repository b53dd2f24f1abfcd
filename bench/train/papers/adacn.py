"""AdaCN against the figures in its paper."""

from collections.abc import Sequence

from .. import report
from ..store import Store
from .loop import Run, results
from .tasks import Task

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


def compare(store: Store, tasks: Sequence[Task]) -> None:
    """AdaCN with the paper's settings and lr, and in absolute units by rows at that lr."""
    rows = []
    for task in tasks:
        ours = [
            report.spread(
                [result.final.test for result in results(store, Run(task, recipe, task.lr))]
            )
            for recipe in ("adacn-paper", "adacn:units=absolute")
        ]
        published = str(PUBLISHED[task.name])
        rows.append([task.name, task.metric, f"{task.lr:g}", str(task.epochs), published, *ours])
    header = ["task", "metric", "lr", "epochs", "published", "paper's settings", "absolute units"]
    report.print_table("Test scores at the paper's lr", header, rows)
