"""Builds, then runs stages on the GPU. Run it again to go on with what failed or did not finish."""

import argparse
import hashlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from .ledger import FAILED, PASSED, SKIPPED, UNFINISHED, Ledger
from .runner import Runner
from .stages import STAGES, Machine, build

PACKAGE, PROGRAMS = ["adacn_cuda", "csrc", "triton_kernels"], ["bench", "examples", "tests"]
SOURCES = {".py", ".h", ".cuh", ".cu", ".cpp"}


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench/gpu.sh",
        description=__doc__,
        epilog="\n".join(f"{name:10}{stage.waves.__doc__}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, both = parser.add_argument, ["cuda", "triton"]
    add("stages", nargs="*", metavar="STAGE", help="by default all, in the order below")
    add("--minutes", type=float, default=math.inf, help="a limit on the whole command")
    add("--backends", nargs="+", choices=both, default=both, help="to leave out a broken one")
    add("--authors", type=Path, help="AdaCubic.py from github.com/iTsingalis/AdaCubic")
    add("--data", type=Path, help="a folder with MNIST, CIFAR-10 and Penn Treebank, for train")
    add("--out", type=Path, help="default: build/gpu. $OUT, if set, gets a copy of each file")
    add("--cores", type=int, default=len(os.sched_getaffinity(0)), help="default: all")
    add("--rehearse", action="store_true", help="on the CPU, with small sizes")
    return parser


def find_gpus() -> list[list[str]]:
    """Each one's name and compute capability."""
    query = "nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader"
    status, listing = subprocess.getstatusoutput(query)
    return [] if status else [line.rsplit(", ", 1) for line in listing.splitlines()]


def fingerprint(folders: Sequence[str]) -> str:
    """Of their source files. A checkout that was copied may have no git."""
    paths = sorted(path for folder in folders for path in Path(folder).rglob("*"))
    text = b"".join(path.read_bytes() for path in paths if path.suffix in SOURCES)
    return hashlib.sha256(text).hexdigest()[:12]


def summary(stage: str, results: dict[str, str], seconds: float) -> list[str]:
    worst = min(results.values(), key=[FAILED, UNFINISHED, SKIPPED, PASSED].index)
    others = [f"  {result}: {name}" for name, result in results.items() if result != PASSED]
    return [f"{stage}: {worst} after {seconds:.0f} s", *others]


def main(argv: Sequence[str] | None = None) -> int:
    start, args = time.monotonic(), parser().parse_args(argv)
    if unknown := set(args.stages) - set(STAGES):
        parser().error(f"there is no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    if args.authors and not args.authors.is_file():
        parser().error(f"{args.authors} is not a file")
    if args.data and not args.data.is_dir():
        parser().error(f"{args.data} is not a folder")
    if not (args.minutes > 0 and args.cores > 0):
        parser().error("--minutes and --cores must be positive")
    if not (gpus := [["rehearsal", "9.0"]] if args.rehearse else find_gpus()):
        parser().error("nvidia-smi finds no GPU; --rehearse runs the stages without one")

    if args.rehearse:
        os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    folder = args.out or Path("build", "rehearsal" if args.rehearse else "gpu")
    architectures = " ".join({capability.replace(".", "") for _, capability in gpus})
    machine = Machine(
        folder, args.cores, architectures, args.backends, args.rehearse, args.authors, args.data
    )
    source = fingerprint(PACKAGE + PROGRAMS if args.rehearse else PACKAGE)
    ledger = Ledger.of(folder, f"source {source} on {gpus[0][0]}")
    runner = Runner(ledger, args.cores, Path(out) if (out := os.environ.get("OUT")) else None)
    end, lines, outcomes = start + 60 * args.minutes, [], set()
    built: dict[str, str] = {}
    for name in args.stages or STAGES:
        deadline = min(end, start + STAGES[name].seconds)  # the first one's includes the build
        results = built = built or runner.stage([build(machine)], deadline)
        if ready := set(built.values()) == {PASSED}:
            results = runner.stage(STAGES[name].waves(machine), deadline)
        lines += summary(name, results, time.monotonic() - start)
        outcomes |= set(results.values())
        start = time.monotonic()
        if not ready:
            break
    runner.say("", *lines, f"The log and the results are in {folder}.")
    return 1 if FAILED in outcomes else 3 if UNFINISHED in outcomes else 0


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the tasks are stopped too
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
