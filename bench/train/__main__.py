"""Train models and print the results as tables. Run again to resume; nothing is trained twice."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import optimizers
from .papers import adacn, adacubic, functions
from .papers.tasks import PRESETS
from .store import Store
from .suite import experiments
from .suite.tasks import TASKS

SUITE: dict[str, Callable[..., None]] = {
    "compare": experiments.compare,
    "constant": experiments.constant,
    "longer": experiments.longer,
    "ranges": experiments.ranges,
    "ablation": experiments.ablation,
    "scale": experiments.scale,
    "precision": experiments.precision,
}
EXPERIMENTS: dict[str, Callable[..., None]] = SUITE | {
    "paper": adacn.compare,
    "adacubic": adacubic.compare,
    "functions": functions.run,
}
TAKE_RECIPES = ("compare", "constant", "longer", "ranges", "precision", "adacubic")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    folder = args.out / ("suite" if args.experiment in SUITE else args.preset)
    if args.experiment == "functions":
        functions.run(folder)
        return
    try:
        tasks = _choose_tasks(args)
        _check_options(args)
    except ValueError as error:
        parser.error(str(error))

    device = torch.device(args.device)
    if folder.name != "full" and device.type == "cpu":
        torch.set_num_threads(1)
    store = Store(folder, args.data, device, args.seeds, args.authors)
    recipes = [args.optimizers] if args.optimizers else []
    EXPERIMENTS[args.experiment](store, tasks, *recipes)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.train",
        description=__doc__,
        epilog="\n".join(f"{name:<11}{run.__doc__}" for name, run in EXPERIMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS)
    add("--tasks", nargs="+", metavar="TASK", help=f"the suite has: {', '.join(TASKS)}")
    add("--optimizers", nargs="+", metavar="RECIPE", help="such as adacubic or adacn:eps=1")
    add("--seeds", type=int, default=3, help="how many (default: 3)")
    add("--data", type=Path, default=Path("build/data"), help="what it lacks is downloaded")
    add("--out", type=Path, default=Path("build/train"), help="for results, plots and checkpoints")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--preset", choices=PRESETS, default="full", help="of the papers' tasks: full needs a GPU")
    add("--authors", type=Path, metavar="FILE", help="the authors' AdaCubic.py, for adacubic")
    return parser


def _choose_tasks(args: argparse.Namespace) -> list[Any]:
    suitable: dict[str, Any]
    if args.experiment in SUITE:
        suitable = TASKS
    else:
        suitable = {
            name: task
            for name, task in PRESETS[args.preset].items()
            if name.startswith("cubic-") == (args.experiment == "adacubic")
        }
    for name in args.tasks or []:
        if name not in suitable:
            raise ValueError(f"no task {name!r} here; choose from {', '.join(suitable)}")
    return [suitable[name] for name in args.tasks or suitable]


def _check_options(args: argparse.Namespace) -> None:
    cubic = args.experiment == "adacubic"
    if args.seeds < 1:
        raise ValueError("--seeds must be at least 1")
    if cubic and args.authors is None:
        raise ValueError("adacubic needs --authors: AdaCubic.py of github.com/iTsingalis/AdaCubic")
    if args.optimizers and args.experiment not in TAKE_RECIPES:
        raise ValueError(f"only {', '.join(TAKE_RECIPES)} take --optimizers")
    for recipe in args.optimizers or []:
        name = optimizers.parse(recipe)[0]
        if name not in (
            ("adacubic-paper", *optimizers.AUTHORS) if cubic else optimizers.CONSTRUCTORS
        ):
            raise ValueError(f"{args.experiment} cannot run {recipe}")


if __name__ == "__main__":
    main()
