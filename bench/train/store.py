"""Results on disk, one JSON line per run, so that no run is trained twice."""

import json
import platform
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

Record = dict[str, Any]


@dataclass(frozen=True)
class Store:
    folder: Path
    data_folder: Path
    device: torch.device
    seeds: int = 3
    authors_file: Path | None = None

    def record(self, key: Record, train: Callable[[], Record]) -> Record:
        """The stored record that has the fields of `key`, after training it if there is none."""
        path = self.folder / f"{key['task']}.jsonl"
        files = sorted(self.folder.rglob(path.name))  # published runs may be filed in subfolders
        for record in (
            json.loads(line) for file in files for line in file.read_text().splitlines()
        ):
            if key.items() <= record.items():
                return record

        self.folder.mkdir(parents=True, exist_ok=True)
        tqdm.write(" ".join(f"{name}={value}" for name, value in key.items()), sys.stderr)
        record = key | train() | {"on": _hardware(self.device)}
        with path.open("a") as out:
            out.write(json.dumps(record, separators=(",", ":")) + "\n")
        return record


def clock(device: torch.device) -> float:
    """Wall time on a GPU. On the CPU, process time, which leaves out other programs' turns."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = f"{model[1] if model else platform.machine()} x{torch.get_num_threads()}"
    return f"{name}, torch {torch.__version__}"
