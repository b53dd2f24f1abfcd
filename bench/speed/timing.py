"""Interleaved wall-clock timing, from a cold cache."""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from adacn_cuda.backends import BackendName

Row = dict[str, Any]


class Job(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # not timed


@dataclass
class Bench:
    device: torch.device
    quick: bool = False  # tiny sizes and few rounds, to check that everything runs
    authors: Path | None = None
    models: list[str] | None = None
    backends: Sequence[BackendName] = ()  # the best first; by default all that the device has
    names: str = ""  # a pattern for the contestants in `steps`

    def __post_init__(self) -> None:
        self.gpu = self.device.type == "cuda"
        self.backends = self.backends or (["cuda", "triton"] if self.gpu else ["cpu"])
        self._evictor = torch.zeros(2**20 if self.quick else 2**25, device=self.device)
        free = torch.cuda.mem_get_info()[0] if self.gpu else psutil.virtual_memory().available
        self.memory = 0.7 * free

    def now(self) -> float:
        if self.gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def _evict(self) -> None:
        self._evictor.sum()  # by reading, so that no dirty lines are left to write back

    def wall(self, job: Job) -> float:
        job.prepare()
        self._evict()
        start = self.now()
        job.run()
        return self.now() - start

    def host(self, job: Job) -> float:
        """Until the call returns, with caches warm from the same call."""
        job.prepare()
        job.run()
        job.prepare()
        start = self.now()
        job.run()
        return time.perf_counter() - start

    def device_time(self, job: Job) -> float:
        if not self.gpu:
            return self.wall(job)
        job.prepare()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):  # also keeps the GPU busy while the host queues the job
            self._evict()
        start.record()
        job.run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def race(
        self,
        jobs: Mapping[str, Job],
        rounds: int = 15,
        clock: Callable[[Job], float] | None = None,
        warm_up: int = 3,
    ) -> dict[str, Row]:
        """Each job's median, and its interquartile range as a share of that."""
        times: dict[str, list[float]] = {name: [] for name in jobs}
        warm_up, rounds = (0, 2) if self.quick else (warm_up, rounds)
        for _ in range(warm_up + rounds):
            for name, job in random.sample(list(jobs.items()), len(jobs)):
                times[name].append((clock or self.wall)(job))
        return {name: summary(values[warm_up:]) for name, values in times.items()}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--backends", nargs="+", choices=["cuda", "triton", "cpu"], default=())
    add("--quick", action="store_true", help="only check that it runs")


def summary(seconds: list[float]) -> Row:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return {"ms": float(f"{median * 1e3:.4g}"), "spread": round((high - low) / median, 3)}
