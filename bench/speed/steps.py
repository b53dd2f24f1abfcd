"""`optimizer.step()` as users call it: host cost included, with fresh gradient tensors."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adacn_cuda import AdaCN

from .peers import CompiledAlgorithm1
from .shapes import SHAPES, Shapes
from .timing import Bench, Job, Row

ADAMW, COMPILED, APOLLO, COPY = "fused AdamW", "compiled Algorithm 1", "Apollo", "copy"
VARIANTS: dict[str, dict[str, Any]] = {
    "row": {},
    "tensor": {"scope": "tensor"},
    "global": {"scope": "global"},
    "row, bfloat16 state": {"state_dtype": torch.bfloat16},
    "row, bfloat16 weights and state": {"state_dtype": torch.bfloat16, "dtype": torch.bfloat16},
    "row, float16 weights": {"dtype": torch.float16},
    "row, float64": {"dtype": torch.float64},
}
FOOTPRINT = 32  # bytes per parameter that a contestant holds, at most; twice that in float64


class Contestant(NamedTuple):
    make: Callable[[list[Tensor]], Any]
    dtype: torch.dtype = torch.float32
    flat: bool = False
    graph: bool = False


def _contestants(bench: Bench) -> dict[str, Contestant]:
    from pytorch_optimizer import ApolloDQN

    def ours(backend: str, dtype: torch.dtype = torch.float32, **options: Any) -> Contestant:
        return Contestant(partial(AdaCN, backend=backend, **options), dtype)

    adamw = partial(torch.optim.AdamW, fused=True)
    found = {
        ADAMW: Contestant(adamw),
        COMPILED: Contestant(CompiledAlgorithm1, flat=True),
        APOLLO: Contestant(ApolloDQN),
        "fused SGD": Contestant(partial(torch.optim.SGD, momentum=0.9, fused=True)),
    }
    for variant, options in VARIANTS.items():
        found |= {f"{backend} {variant}": ours(backend, **options) for backend in bench.backends}
    if bench.gpu:
        found[f"{ADAMW}, graph"] = Contestant(partial(adamw, capturable=True), graph=True)
        found |= {f"{b} row, graph": ours(b)._replace(graph=True) for b in bench.backends}
    return found


class Run:
    """One optimizer on random weights. Gradients are cut from `pool`, each time elsewhere."""

    def __init__(self, contestant: Contestant, shapes: Shapes, pool: Tensor) -> None:
        self.shapes = [(sum(map(math.prod, shapes)),)] if contestant.flat else shapes
        self.pool, self.dtype, self.turn = pool, contestant.dtype, 0
        self.params = [p.requires_grad_() for p in self._draw()]
        self.optimizer = contestant.make(self.params)
        self.job = Job(self.optimizer.step, self.new_gradients)
        if contestant.graph:
            self.new_gradients()
            self.optimizer.step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.optimizer.step()
            self.job = Job(graph.replay)

    def _draw(self) -> list[Tensor]:
        self.turn += 1
        sizes = list(map(math.prod, self.shapes))
        parts = self.pool[self.turn % 64 :][: sum(sizes)].split(sizes)
        return [
            t.view(s).to(self.dtype, copy=True) for t, s in zip(parts, self.shapes, strict=True)
        ]

    def new_gradients(self) -> None:
        for param, gradient in zip(self.params, self._draw(), strict=True):
            param.grad = gradient

    def update(self) -> Tensor:
        """How three steps move the weights."""
        start = torch.cat([p.detach().flatten() for p in self.params]).double()
        for _ in range(3):
            self.new_gradients()
            self.optimizer.step()
        return torch.cat([p.detach().flatten() for p in self.params]) - start


def _pool(bench: Bench, shapes: Shapes) -> Tensor:
    return torch.randn(sum(map(math.prod, shapes)) + 64, device=bench.device) * 0.02


def check(bench: Bench, name: str, contestant: Contestant, shapes: Shapes) -> None:
    """Compares with the reference, on the first rows of each distinct shape."""
    options = getattr(contestant.make, "keywords", {})
    if name == COMPILED:
        options, shapes = {"scope": "global"}, [(10_000,)]
    elif "backend" not in options:
        return
    sample = [(min(s[0], 24), *s[1:]) if len(s) > 1 else s for s in dict.fromkeys(shapes)]
    oracle = Contestant(partial(AdaCN, **options | {"backend": "reference"}), contestant.dtype)
    pool = _pool(bench, sample)
    ours, expected = (
        Run(c._replace(graph=False), sample, pool).update() for c in (contestant, oracle)
    )
    error = ((ours - expected).norm() / expected.norm()).item()
    sixteen_bits = contestant.dtype.itemsize == 2 or "state_dtype" in options
    if not error < (1e-2 if sixteen_bits else 1e-4):
        raise AssertionError(f"{name} is {error:.1e} away from the reference")


def measure(bench: Bench) -> Iterator[Row]:
    contestants = _contestants(bench)
    check(bench, COMPILED, contestants[COMPILED], [])
    for model in filter(SHAPES.get, bench.models or (["ResNet-20"] if bench.quick else SHAPES)):
        shapes = SHAPES[model]()
        size = sum(map(math.prod, shapes))
        room = int(bench.memory / size / FOOTPRINT) - 1  # contestants that fit beside the copy
        if room < 1:
            continue
        pool, waiting = _pool(bench, shapes), dict(contestants)
        copy = Job(partial(torch.empty_like(pool).copy_, pool))
        if room < 2:
            waiting = {name: c for name, c in waiting.items() if c.dtype != torch.float64}
        for name in waiting.keys() - {COMPILED}:
            check(bench, name, waiting[name], shapes)
        while heat := list(waiting)[: max(room - 1, 1)]:
            runs = {name: Run(waiting.pop(name), shapes, pool) for name in heat}
            jobs = {COPY: copy} | {name: run.job for name, run in runs.items()}
            results = bench.race(jobs, rounds=9 if size > 1e7 and not bench.gpu else 31)
            for name in runs:
                yield {"model": model, "parameters": size, "tensors": len(shapes), "name": name} | (
                    results[name] | {"copy_ms": results[COPY]["ms"]}
                )
            del runs, jobs


def measure_host(bench: Bench) -> Iterator[Row]:
    """On the CPU this includes the kernels, which run inside the call."""
    shapes, contestants = SHAPES["300 tiny tensors"](), _contestants(bench)
    names = [ADAMW, *(f"{backend} row" for backend in bench.backends)]
    runs = {name: Run(contestants[name], shapes, _pool(bench, shapes)) for name in names}
    jobs = {name: run.job for name, run in runs.items()}
    for name in names[1:]:
        run = Run(contestants[name], shapes, _pool(bench, shapes))
        (bucket,) = run.optimizer._buckets
        bucket._launch = lambda *_: None
        jobs[f"{name}, without its launches"] = run.job
    for name, result in bench.race(jobs, rounds=300, clock=bench.host).items():
        yield {"name": name} | result
