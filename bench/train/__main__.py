"""Train models and print the results as tables. Run again to resume; nothing is trained twice."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from . import adacn, adacubic, functions, optimizers
from .store import Store
from .tasks import PRESETS, Task

EXPERIMENTS: dict[str, Callable[..., None]] = {
    "paper": adacn.paper,
    "compare": adacn.compare,
    "sweep": adacn.sweep,
    "noise": adacn.noise,
    "precision": adacn.precision,
    "adacubic": adacubic.compare,
    "functions": functions.run,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    folder = args.out / args.preset
    if args.experiment == "functions":
        functions.run(folder)
        return
    try:
        tasks = _choose_tasks(args)
        _check_options(args)
    except ValueError as error:
        parser.error(str(error))

    device = torch.device(args.device)
    if args.preset == "small" and device.type == "cpu":
        torch.set_num_threads(1)
    store = Store(folder, args.data, device, args.authors)
    recipes = [args.optimizers] if args.optimizers else []
    EXPERIMENTS[args.experiment](store, tasks, args.seeds, *recipes)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.train",
        description=__doc__,
        epilog="\n".join(f"{name:<11}{run.__doc__}" for name, run in EXPERIMENTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS)
    add("--preset", choices=PRESETS, default="full", help="full needs a GPU; small suits one core")
    add("--tasks", nargs="+", metavar="TASK", help=f"of: {', '.join(PRESETS['full'])}")
    add("--optimizers", nargs="+", metavar="RECIPE", help="such as sgd or adacn:eps=1e-4")
    add("--seeds", type=int, default=3, help="how many (default: 3)")
    add("--data", type=Path, default=Path("build/data"), help="what it lacks is downloaded")
    add("--out", type=Path, default=Path("build/train"), help="for results, plots and checkpoints")
    add("--authors", type=Path, metavar="FILE", help="the authors' AdaCubic.py, for adacubic")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def _choose_tasks(args: argparse.Namespace) -> list[Task]:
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
    if args.optimizers and args.experiment not in ("compare", "adacubic"):
        raise ValueError("only compare and adacubic take --optimizers")
    for recipe in args.optimizers or []:
        if (optimizers.parse(recipe)[0] in optimizers.CUBIC) != cubic:
            raise ValueError(f"{args.experiment} cannot run {recipe}")


if __name__ == "__main__":
    main()
