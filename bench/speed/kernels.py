"""Each pass alone, in GB/s, beside a copy of as many elements."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.backends import BackendName

from .steps import Contestant, check
from .timing import Bench, Job, Row, summary

# Bytes per float32 element that each pass must move.
ADACN = {"norm": 4, "dot": 12, "update": 36}
PAPER = {"probe": 4, "survey": 8, "measure": 8, "trial": 24, "settle": 8}
RELATIVE = {"screen": 4, "absorb": 20, "move": 16}
ADACUBIC = PAPER | RELATIVE
ROUNDS = 7
WIDTHS = (1, 9, 16, 64, 147, 768, 1023, 4096, 11008, 16384, 28672, 2**16, 2**20)


def _random(bench: Bench, size: int, width: int, aligned: bool) -> Tensor:
    rows = max(size // width, 1)
    flat = torch.empty(rows * width + 1, device=bench.device).normal_(std=0.02)
    return (flat[:-1] if aligned else flat[1:]).view(rows, width)


def _adacn_jobs(x: Tensor, g: Tensor, backend: BackendName) -> dict[str, Job]:
    x.grad = g
    optimizer = AdaCN([x], max_grad_norm=1e9, backend=backend)
    optimizer.step()
    (bucket,) = optimizer._buckets
    names = [name for name in ADACN if bucket.blocks[f"adacn_{name}"]]
    return {name: Job(partial(bucket.run, f"adacn_{name}")) for name in names}


def _time_adacubic(bench: Bench, x: Tensor, g: Tensor, backend: BackendName) -> dict[str, Row]:
    """Times the passes inside real steps, since each works on what those before it have left."""
    paper = _time_passes(bench, x, g, AdaCubic.paper([x], backend=backend), PAPER)
    default = AdaCubic([x], trial_every=None, backend=backend)
    return paper | _time_passes(bench, x, g, default, RELATIVE)


def _time_passes(
    bench: Bench, x: Tensor, g: Tensor, optimizer: AdaCubic, names: Iterable[str]
) -> dict[str, Row]:
    penalty = itertools.cycle([0, 1e30])  # on the trial point, so that settle has a move to undo
    step = partial(optimizer.step, lambda: (x * (x + g)).sum() + next(penalty))
    step()
    (bucket,) = optimizer._buckets
    run, rounds = type(bucket).run, list[dict[str, float]]()

    def timed(self: Any, *passes: str) -> None:
        for name in passes:
            seconds = bench.device_time(Job(partial(run, self, name)))
            rounds[-1].setdefault(name, seconds)  # later ones are spare, and return at once

    with mock.patch.object(type(bucket), "run", timed):
        for _ in range(2 if bench.quick else ROUNDS):
            rounds.append({})
            step()
    return {name: summary([each[f"adacubic_{name}"] for each in rounds]) for name in names}


def _widths(bench: Bench) -> tuple[int, ...]:
    return WIDTHS[:2] if bench.quick else WIDTHS


def _cases(bench: Bench) -> Iterator[tuple[int, int, bool, bool]]:
    """Elements, row width, whether aligned, and whether AdaCubic runs too."""
    large = 2**11 if bench.quick else 2**27 if bench.gpu else 2**25
    for size in (2**10, 2**15, 2**20, large, 2**31 + 2**20):
        if size <= large or (size * 26 < bench.memory and not bench.quick):
            yield size, 1024, True, size <= large
    yield large, 1024, False, True
    for width in _widths(bench):
        yield large, width, True, False


def measure(bench: Bench) -> Iterator[Row]:
    for backend in bench.backends:
        contestant = Contestant(partial(AdaCN, backend=backend))
        check(bench, backend, contestant, [(3, width) for width in _widths(bench)])
        for size, width, aligned, cubic in _cases(bench):
            x, g = (_random(bench, size, width, aligned) for _ in range(2))
            jobs = {"copy": Job(partial(torch.empty_like(x).copy_, g))}
            jobs |= _adacn_jobs(x.requires_grad_(), g, backend)
            results = bench.race(jobs, ROUNDS, bench.device_time)
            results |= _time_adacubic(bench, x, g, backend) if cubic else {}
            for name, result in results.items():
                moved = x.numel() * ({"copy": 8} | ADACN | ADACUBIC)[name]
                case = {"backend": backend, "elements": size, "width": width, "aligned": aligned}
                yield case | {"name": name, "GB/s": round(moved / result["ms"] / 1e6, 1)} | result
            del x, g, jobs
            gc.collect()
