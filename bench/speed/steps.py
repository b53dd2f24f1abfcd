"""`optimizer.step()` as users call it: host cost included, with fresh gradient tensors."""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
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
    "row, bfloat16 state": {"state_dtype": torch.bfloat16},
    "tensor": {"scope": "tensor"},
    "global": {"scope": "global"},
    "row, bfloat16 weights and state": {"state_dtype": torch.bfloat16, "dtype": torch.bfloat16},
    "row, float16 weights": {"dtype": torch.float16},
    "row, float64": {"dtype": torch.float64},
}


class Contestant(NamedTuple):
    make: Callable[[list[Tensor]], Any]
    footprint: int = 20  # bytes per parameter of weights, gradients and state
    dtype: torch.dtype = torch.float32
    flat: bool = False
    graph: bool = False


def _ours(backend: str, dtype: torch.dtype = torch.float32, **options: Any) -> Contestant:
    state = options.get("state_dtype", torch.promote_types(dtype, torch.float32))
    footprint = 2 * dtype.itemsize + 3 * state.itemsize
    return Contestant(partial(AdaCN, backend=backend, **options), footprint, dtype)


def _contestants(bench: Bench) -> dict[str, Contestant]:
    """Those that the targets compare come first, so that they share a heat if memory allows."""
    adamw = partial(torch.optim.AdamW, fused=True)
    found = {ADAMW: Contestant(adamw, 16), COMPILED: Contestant(CompiledAlgorithm1, 28, flat=True)}
    for variant, options in VARIANTS.items():
        found |= {f"{backend} {variant}": _ours(backend, **options) for backend in bench.backends}
    if find_spec("pytorch_optimizer"):  # an offline machine may lack it
        found[APOLLO] = Contestant(import_module("pytorch_optimizer").ApolloDQN)
    found["fused SGD"] = Contestant(partial(torch.optim.SGD, momentum=0.9, fused=True), 12)
    if bench.gpu:
        found[f"{ADAMW}, graph"] = Contestant(partial(adamw, capturable=True), 16, graph=True)
        found |= {f"{b} row, graph": _ours(b)._replace(graph=True) for b in bench.backends}
    return found


def _heats(contestants: dict[str, Contestant], room: float) -> list[dict[str, Contestant]]:
    """Groups that each fit in `room` bytes per parameter."""
    heats: list[dict[str, Contestant]] = []
    for name, contestant in contestants.items():
        used = sum(c.footprint for c in heats[-1].values()) if heats else math.inf
        if contestant.footprint > room:
            continue
        if used + contestant.footprint > room:
            heats.append({})
        heats[-1][name] = contestant
    return heats


class Run:
    """One optimizer on random weights, with gradients cut from a new place in `pool`."""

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
    oracle = Contestant(
        partial(AdaCN, **options | {"backend": "reference"}), dtype=contestant.dtype
    )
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
        room = bench.memory / size - 12  # beside the pool, the copy and fresh gradients
        if room < contestants[COMPILED].footprint:
            continue
        for name in contestants.keys() - {COMPILED}:
            check(bench, name, contestants[name], shapes)
        pool = _pool(bench, shapes)
        copy = Job(partial(torch.empty_like(pool).copy_, pool))
        for heat in _heats(contestants, room):
            runs = {name: Run(contestant, shapes, pool) for name, contestant in heat.items()}
            jobs = {COPY: copy} | {name: run.job for name, run in runs.items()}
            results = bench.race(jobs, rounds=9 if size > 1e7 and not bench.gpu else 31)
            for name in runs:
                yield {"model": model, "parameters": size, "tensors": len(shapes), "name": name} | (
                    results[name] | {"copy_ms": results[COPY]["ms"]}
                )
            del runs, jobs
            gc.collect()  # a run and its job refer to each other
        del pool, copy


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
