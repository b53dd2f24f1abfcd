"""Each pass alone, in GB/s, beside a copy of as many elements."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.flat.table import GRADIENTS, PRODUCTS

from .steps import Contestant, check
from .timing import Bench, Job, Row

# Bytes per float32 element that each pass must move.
ADACN = {"norm": 4, "dot": 12, "update": 36}
ADACUBIC = {
    "probe": 4,
    "accumulate": 8,
    "gather": 8,
    "survey": 12,
    "measure": 8,
    "trial": 24,
    "settle": 8,
}
WIDTHS = (1, 9, 16, 64, 147, 768, 1023, 4096, 11008, 16384, 2**16, 2**20)


def _random(bench: Bench, size: int, width: int, aligned: bool) -> Tensor:
    rows = max(size // width, 1)
    flat = torch.empty(rows * width + 1, device=bench.device).normal_(std=0.02)
    return (flat[:-1] if aligned else flat[1:]).view(rows, width)


def _adacn_jobs(x: Tensor, g: Tensor, backend: str) -> dict[str, Job]:
    x.grad = g
    optimizer = AdaCN([x], max_grad_norm=1e9, backend=backend)
    optimizer.step()
    (bucket,) = optimizer._buckets
    names = [name for name in ADACN if bucket.blocks[f"adacn_{name}"]]
    return {name: Job(partial(bucket.run, f"adacn_{name}")) for name in names}


def _adacubic_jobs(x: Tensor, g: Tensor, backend: str) -> dict[str, Job]:
    optimizer = AdaCubic([x], backend=backend)
    optimizer.step(lambda: (x * (x + g)).sum())
    region, plan = optimizer._locate(), optimizer._plan()
    table = region.lead.table
    for array in (GRADIENTS, PRODUCTS):
        table.point(array, [g])
    table.send([*plan.settings._replace(share=1, tiny=region.tiny), *plan.groups])

    def run_up_to(target: str) -> None:
        """A pass does its full work only on what the ones before it have left."""
        for name in list(ADACUBIC)[: list(ADACUBIC).index(target)]:
            if name == "measure":
                region.solve(0.01)
            else:
                region.run(f"adacubic_{name}")
        if target == "measure":
            region.decide("adacubic_bracket")

    return {
        name: Job(partial(region.run, f"adacubic_{name}"), partial(run_up_to, name))
        for name in ADACUBIC
    }


def _cases(bench: Bench) -> Iterator[tuple[int, int, bool, bool]]:
    """Elements, row width, whether aligned, and whether AdaCubic runs too."""
    large = 2**14 if bench.quick else 2**27 if bench.gpu else 2**25
    for size in (2**10, 2**15, 2**20, large, 2**31 + 2**20):
        if size <= large or (size * 26 < bench.memory and not bench.quick):
            yield size, 1024, True, size <= large
    yield large, 1024, False, True
    for width in WIDTHS[:2] if bench.quick else WIDTHS:
        yield large, width, True, False


def measure(bench: Bench) -> Iterator[Row]:
    for backend in bench.backends:
        contestant = Contestant(partial(AdaCN, backend=backend))
        check(bench, backend, contestant, [(3, width) for width in WIDTHS])
        for size, width, aligned, cubic in _cases(bench):
            x, g = (_random(bench, size, width, aligned) for _ in range(2))
            jobs = {"copy": Job(partial(torch.empty_like(x).copy_, g))}
            jobs |= _adacn_jobs(x.requires_grad_(), g, backend)
            jobs |= _adacubic_jobs(x, g, backend) if cubic else {}
            for name, result in bench.race(jobs, rounds=7, clock=bench.device_time).items():
                moved = x.numel() * ({"copy": 8} | ADACN | ADACUBIC)[name]
                case = {"backend": backend, "elements": size, "width": width, "aligned": aligned}
                yield case | {"name": name, "GB/s": round(moved / result["ms"] / 1e6, 1)} | result
            del x, g, jobs
