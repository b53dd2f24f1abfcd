"""Times everything, on the GPU if there is one, and writes JSON, tables and a plot."""

import argparse
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch
from tqdm import tqdm

from . import cubic, kernels, lifecycle, report, steps
from .shapes import SHAPES
from .timing import Bench, Row

SECTIONS = {
    "steps": steps.measure,
    "host": steps.measure_host,
    "kernels": kernels.measure,
    "cubic": cubic.measure,
    "training": lifecycle.measure_training,
    "scaling": lifecycle.measure_scaling,
}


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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=SECTIONS, help="run these, and keep other sections' results")
    add("--models", nargs="+", choices=[*SHAPES | cubic.MODELS], help="for steps and cubic")
    add("--authors", type=Path, help="AdaCubic.py from github.com/iTsingalis/AdaCubic")
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path(__file__).parents[1] / "results" / "speed")
    add("--quick", action="store_true", help="only check that it runs")
    args = parser.parse_args(argv)
    if args.authors and not args.authors.is_file():
        parser.error(f"{args.authors} is not a file")

    torch.manual_seed(0)
    bench = Bench(torch.device(args.device), args.quick, args.authors, args.models)
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.device}.json"
    results = json.loads(path.read_text()) if args.only and path.exists() else {}
    results["machine"] = machine(bench)
    for name in args.only or SECTIONS:
        results[name] = list(tqdm(SECTIONS[name](bench), desc=name, unit=" results", disable=None))
        path.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results))
    if results.get("steps"):
        report.plot(results, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
