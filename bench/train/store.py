"""Results on disk, one JSON line per run, so that no run is trained twice."""

import hashlib
import json
import platform
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from tqdm import tqdm

from . import data
from .loop import Point, Result, Run, Trainer


@dataclass(frozen=True)
class Store:
    folder: Path
    data_folder: Path
    device: torch.device
    authors_file: Path | None = None

    def results(self, run: Run, seeds: int) -> list[Result]:
        return [self.result(replace(run, seed=seed)) for seed in range(seeds)]

    def result(self, run: Run) -> Result:
        """The stored result of `run`, after training it if there is none."""
        key = hashlib.sha256(json.dumps(asdict(run), sort_keys=True).encode()).hexdigest()[:12]
        path = self.folder / f"{run.task.name}.jsonl"
        for record in map(json.loads, path.read_text().splitlines() if path.exists() else []):
            if record["key"] == key:
                curve = [Point(*point) for point in record["curve"]]
                return Result(curve, *map(record.get, ("above_theta", "rejected", "passes")))

        self.folder.mkdir(parents=True, exist_ok=True)
        checkpoint = self.folder / f"{key}.pt"
        dataset = data.load(run.task, self.data_folder, self.device)
        result = Trainer(run, dataset, self.authors_file).fit(checkpoint)
        record = {"key": key, **vars(run), "task": run.task.name, **vars(result)}
        record |= {"data": dataset.source, "on": _hardware(self.device)}
        known = {name: value for name, value in record.items() if value is not None}
        with path.open("a") as file:
            file.write(json.dumps(known, separators=(",", ":")) + "\n")
        checkpoint.unlink(missing_ok=True)
        tqdm.write(f"{run}: validation {result.final.validation}, {result.final.seconds} s")
        return result


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = f"{model[1] if model else platform.machine()} x{torch.get_num_threads()}"
    return f"{name}, torch {torch.__version__}"
