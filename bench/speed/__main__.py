"""Times everything, on the GPU if there is one, and writes JSON, tables and a plot."""

import argparse
import json
import platform
import subprocess
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch
from tqdm import tqdm

from . import cubic, kernels, lifecycle, machine_code, report, steps
from .shapes import SHAPES
from .timing import Bench, Row, add_options

SECTIONS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "glance": steps.measure_glance,
    "steps": steps.measure,
    "cached": steps.measure_cached,
    "host": steps.measure_host,
    "kernels": kernels.measure,
    "code": machine_code.measure,
    "cubic": cubic.measure,
    "cubic-default": cubic.measure_default,
    "training": lifecycle.measure_training,
    "scaling": lifecycle.measure_scaling,
}
IDENTITY = (
    "model",
    "case",
    "name",
    "backend",
    "elements",
    "width",
    "aligned",
    "weights",
    "state",
)  # of a row


def machine(bench: Bench) -> Row:
    threads = torch.get_num_threads()
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {threads} threads"
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
    return {
        "device": bench.device.type,
        "processor": torch.cuda.get_device_name() if bench.gpu else cpu,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": metadata.version("triton") if bench.gpu else None,
        "commit": commit or None,
    }


def save(results: report.Results, section: str, row: Row, path: Path) -> None:
    """Adds the row, in place of an earlier one on the same thing. A kill leaves the file whole."""
    rows = {tuple(map(each.get, IDENTITY)): each for each in [*results.get(section, []), row]}
    results[section] = list(rows.values())
    (draft := path.with_suffix(".partial")).write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, help="run these, and keep the other results")
    add("--models", nargs="+", choices=[*SHAPES | cubic.MODELS], help="for steps and cubic")
    add("--names", default="", metavar="REGEX", help="for steps: who runs beside fused AdamW")
    add("--authors", type=Path, help="AdaCubic.py from github.com/iTsingalis/AdaCubic")
    add("--out", type=Path, default=Path(__file__).parents[1] / "results" / "speed")
    add("--rows", action="store_true", help="print each row as it comes, and no tables")
    add_options(parser)
    args = parser.parse_args(argv)
    if args.authors and not args.authors.is_file():
        parser.error(f"{args.authors} is not a file")

    torch.manual_seed(0)
    bench = Bench(torch.device(args.device), args.quick, args.authors, args.models, args.backends)
    bench.names = args.names
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.device}.json"
    results = json.loads(path.read_text()) if args.only and path.exists() else {}
    results["machine"] = machine(bench)
    for name in args.only or [name for name in SECTIONS if name != "glance"]:  # steps has it all
        if not (args.models or args.backends):
            results.pop(name, None)
        for row in tqdm(SECTIONS[name](bench), name, unit=" results", disable=args.rows or None):
            save(results, name, row, path)
            if args.rows:
                print(*(f"{key}={value}" for key, value in row.items()), sep="  ")
    if args.rows:
        path.with_suffix(".md").write_text(report.markdown(results) + "\n", encoding="utf-8")
    else:
        print(report.markdown(results))
    if results.get("steps"):
        report.plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
