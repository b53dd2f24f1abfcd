"""AdaCubic beside its authors' code: whole steps, and the part that is not the model's."""

import contextlib
import copy
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adacn_cuda import AdaCubic
from bench import authors, models

from .timing import Bench, Job, Row

AUTHORS, LAZY = "authors' code", 10
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "LeNet": (models.lenet, (256, 1, 28, 28)),
    "ResNet-20": (models.resnet20, (32, 3, 32, 32)),
    "VGG11": (models.vgg11, (32, 3, 32, 32)),
    "ResNet34": (models.resnet34, (32, 3, 32, 32)),
}


class ModelClock:
    """Adds up the time spent in the closure and in autograd."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.seconds, self.running = bench, 0.0, False

    def counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            if not self.running:
                return function(*args, **kwargs)
            start = self.bench.now()
            result = function(*args, **kwargs)
            self.seconds += self.bench.now() - start
            return result

        return counted

    def remainder(self, job: Job) -> float:
        self.seconds, self.running = 0.0, True
        with mock.patch("torch.autograd.grad", self.counting(torch.autograd.grad)):
            whole = self.bench.wall(job)
        self.running = False
        return whole - self.seconds


def _loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _jobs(
    bench: Bench, model: nn.Module, shape: tuple[int, ...], clock: ModelClock
) -> dict[str, Job]:
    x = torch.empty(shape, device=bench.device)
    y = torch.empty(shape[0], dtype=torch.long, device=bench.device)

    def new_batch() -> None:
        x.normal_(), y.random_(10)

    def ours(backend: str, every: int = 1, graph: bool = False) -> Job:
        twin = copy.deepcopy(model)
        optimizer = AdaCubic(twin.parameters(), hessian_every=every, backend=backend)
        step = partial(optimizer.step, clock.counting(partial(_loss, twin, x, y)))
        step = partial(optimizer.graphed(partial(_loss, twin)), x, y) if graph else step
        return Job(lambda: [step() for _ in range(1 if bench.quick else every)], new_batch)

    best = bench.backends[0]
    jobs = {backend: ours(backend) for backend in bench.backends}
    jobs[f"{best}, hessian_every={LAZY}"] = ours(best, LAZY)
    if best != "cpu":
        jobs[f"{best}, graph"] = ours(best, graph=True)
        jobs[f"{best}, hessian_every={LAZY}, graph"] = ours(best, LAZY, graph=True)
    if bench.authors:
        theirs = authors.build(bench.authors, model.parameters())
        closure = clock.counting(authors.closure(theirs, partial(_loss, model, x, y)))
        jobs[AUTHORS] = Job(partial(theirs.step, closure), new_batch)  # type: ignore[arg-type]
    return jobs


def _lenet(bench: Bench) -> nn.Module:
    return models.lenet(width=1) if bench.quick else models.lenet()


def check(bench: Bench) -> None:
    moves = []
    for backend in ("reference", *bench.backends):
        torch.manual_seed(0)
        model = _lenet(bench).to(bench.device, torch.float64)
        x = torch.randn(8, 1, 28, 28, dtype=torch.float64, device=bench.device)
        optimizer = AdaCubic(model.parameters(), kappa_easy=1e-10, backend=backend)
        optimizer.step(partial(_loss, model, x, torch.arange(8, device=bench.device)))
        moves.append(list(model.parameters()))
    torch.testing.assert_close(moves[1:], moves[:1] * len(bench.backends))


def measure(bench: Bench) -> Iterator[Row]:
    check(bench)
    for name, (make, shape) in MODELS.items():
        if name not in (bench.models or (["LeNet"] if bench.quick else MODELS)):
            continue
        clock, model = (
            ModelClock(bench),
            (_lenet(bench) if name == "LeNet" else make()).to(bench.device),
        )
        jobs = _jobs(bench, model, (4, *shape[1:]) if bench.quick else shape, clock)
        eager = {key: job for key, job in jobs.items() if key in (AUTHORS, *bench.backends)}
        rounds, warm_up = (15, 3) if bench.gpu else (5, 1)
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Using backward"
            )  # the authors' code prints and warns
            whole = bench.race(jobs, rounds, warm_up=warm_up)
            own = bench.race(eager, rounds, clock.remainder, warm_up=0)
        for key, result in whole.items():
            result["ms"] = round(result["ms"] / (LAZY if "hessian_every" in key else 1), 3)
            extra = (
                {"own_ms": own[key]["ms"], "own_spread": own[key]["spread"]} if key in own else {}
            )
            yield {"model": name, "name": key} | result | extra
