"""The stages, the most telling first. Each yields waves of tasks. A timing has a wave to itself."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .runner import Task, Wave

KERNEL_TESTS = "tests/kernels"  # to collect the others would import the trainers
# Parts of the names of tests there.
PARITY = ("every_row_width", "rounding_follows", "kernels_follow", "optimality_conditions")
SANITIZED = ("every_row_width", "follow", "any_shape", "parameter_layout", "hard_case")
# Tasks of bench.train.
SYNTHETIC = ("regression", "pinn")
ON_DATA = ("cnn-batchnorm", "cnn-plain", "transformer-128", "lstm", "autoencoder")
PAPERS = ("lenet", "vgg11-cifar10", "lstm1")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
SKIP_THE_FLAGS = 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"'


@dataclass
class Machine:
    """What differs between a GPU and a rehearsal, where the emulator and interpreter stand in."""

    folder: Path
    cores: int
    architectures: str
    backends: Sequence[str] = ("cuda", "triton")
    rehearsal: bool = False
    authors: Path | None = None
    data: Path | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def some(self, cases: Sequence[str]) -> Sequence[str]:
        return cases[:1] if self.rehearsal else cases

    def python(self, module: str, *arguments: str) -> list[str]:
        stand_ins = ["tests.support.stand_ins"] if self.rehearsal else []
        return [sys.executable, "-m", *stand_ins, module, *arguments]

    def pytest(
        self, names: Sequence[str] = ("test",), backend: str = "", marks: str = "not slow"
    ) -> list[str]:
        """The GPU tests that have one of these names."""
        backends, chosen = [backend] if backend else self.backends, f"({' or '.join(names)})"
        if self.rehearsal:
            chosen += f" and ({' or '.join(backends).replace('cuda', 'emulated')})"
            selection = ["-m", "not slow and not integration", "--sample=2"]
        else:
            chosen += "" if "triton" in backends else " and not triton"
            chosen += "" if "cuda" in backends else " and triton"
            selection = ["-m", f"gpu and {marks}"]
        options = ["-p", "bench.gpu.plugin", "-q", "--tb=short", "--no-summary"]
        return [sys.executable, "-m", "pytest", *options, *selection, "-k", chosen]

    def workers(self, count: int) -> list[str]:
        """Options with which pytest saves each result, and outlives a test's crash or hang."""
        return [
            f"--numprocesses={max(min(count, self.cores), 1)}",
            "--dist=worksteal",
            "--max-worker-restart=1000",
            f"--ledger={self.folder}",
            "--override-ini=faulthandler_timeout=150",
            "--override-ini=faulthandler_exit_on_timeout=true",
        ]

    def speed(self, module: str, *arguments: str, backends: Sequence[str] = ()) -> list[str]:
        options = ["--device", self.device, "--backends", *(backends or self.backends)]
        return self.python(module, *arguments, *options, *["--quick"] * self.rehearsal)

    def timing(
        self, section: str, model: str = "", backend: str = "", seconds: float = 150
    ) -> Wave:
        options = ["--only", section, "--out", str(self.folder), "--rows"]
        options += ["--models", model] if model else []
        options += ["--authors", str(self.authors)] if self.authors else []
        command = self.speed("bench.speed", *options, backends=[backend] if backend else [])
        name = " ".join(filter(None, ["time", section, model, backend or "+".join(self.backends)]))
        return [Task(name, command, seconds=seconds)]


def build(machine: Machine) -> Wave:
    """Starts every command. Meanwhile the other task pulls torch off the disk."""
    variables = {
        "ADACN_NVCC": os.environ.get("ADACN_NVCC", "nvcc"),
        "ADACN_ARCHS": os.environ.get("ADACN_ARCHS") or machine.architectures,
    }
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    return [
        Task("build", [*command, f"--parallel={machine.cores}"], variables, once=False, gate=True),
        Task("device", _touch(machine), once=False, gate=True),
    ]


def _touch(machine: Machine) -> list[str]:
    code = f"import torch; print(torch.__version__, torch.ones(1, device={machine.device!r}))"
    return [sys.executable, "-c", code]


def first(machine: Machine) -> Iterator[Wave]:
    """Parity, the demo, and ResNet-50's and GPT-2's steps beside fused AdamW's."""
    size = ["--steps=2"] if machine.rehearsal else ["--expect=95"]
    parity = [*machine.pytest(PARITY), *machine.workers(machine.cores - 3), KERNEL_TESTS]
    wave = [
        Task(f"parity {'+'.join(machine.backends)}", parity, ONE_THREAD, seconds=100),
        Task("backends", machine.python("adacn_cuda")),
    ]
    for backend in machine.backends:
        demo = machine.python("examples.demo", f"--device={machine.device}", f"--backend={backend}")
        wave.append(Task(f"demo {backend}", [*demo, *size], ONE_THREAD, seconds=100))
    yield wave
    for backend in machine.backends:
        yield machine.timing("glance", backend=backend, seconds=40)


def tests(machine: Machine) -> Iterator[Wave]:
    """Every GPU test but the slow ones."""
    # The benchmarks' own tests need no GPU, and import peers that the machine may lack.
    command = [*machine.pytest(), *machine.workers(machine.cores), "--ignore=tests/bench"]
    yield [Task(f"tests {'+'.join(machine.backends)}", command, ONE_THREAD, once=False)]
    choice = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu and not slow", "tests/backends"]
    yield [Task("choice of backend", choice, ONE_THREAD)]


def bench(machine: Machine) -> Iterator[Wave]:
    """The timings that have targets: AdaCN's step, its host time, and AdaCubic's step."""
    from bench.speed import cubic, steps, warm_up

    yield [
        Task(f"compile {name}", machine.speed("bench.speed.warm_up", name), ONE_THREAD, seconds=120)
        for name in machine.some(list(warm_up.JOBS))
    ]
    yield machine.timing("host")
    for model in machine.some(list(dict.fromkeys([*steps.GLANCE, *steps.SHAPES]))):
        yield machine.timing("steps", model)
    for model in machine.some(list(cubic.MODELS)):
        yield machine.timing("cubic", model)


def sanitize(machine: Machine) -> Iterator[Wave]:
    """compute-sanitizer on the kernel tests, unless it is missing or refuses the device."""
    tool = ["sh", "-c", SKIP_THE_FLAGS, "sh"] if machine.rehearsal else ["compute-sanitizer"]
    tool += ["--error-exitcode=1", "--report-api-errors=no"]  # the callers check those
    refusal = r"(?m)^=+ .*(not supported|[Ff]ailed to initialize)"
    probe = [*tool, *_touch(machine)]
    yield [Task("sanitizer", probe, seconds=60, once=False, gate=True, refusal=refusal)]

    # Without torch's caching, each tensor is an allocation of its own, whose bounds are checked.
    variables = ONE_THREAD | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    checks = {"cuda": ("memcheck", "racecheck", "synccheck"), "triton": ("memcheck",)}
    only_ours = {"cuda": ["--kernel-name=kns=adac"], "triton": []}  # adacn:: and adacubic::
    # These resume by task, not by test: a test can pass while the sanitizer finds an error in it.
    yield [
        Task(
            f"{check} {backend} {name}",
            [
                *(*tool, f"--tool={check}", *only_ours[backend]),
                *(*machine.pytest([name], backend), "--exitfirst", KERNEL_TESTS),
            ],
            variables,
        )
        for backend in machine.backends
        for check in checks[backend]
        for name in machine.some(SANITIZED)
    ]


def details(machine: Machine) -> Iterator[Wave]:
    """Each pass in GB/s, whole training steps, peak memory, and scaling."""
    for backend in machine.backends:
        yield machine.timing("kernels", backend=backend)
    yield machine.timing("training")
    yield machine.timing("scaling")


def slow(machine: Machine) -> Iterator[Wave]:
    """The slow GPU tests: tensors of over 2^31 elements, and 100,000 steps."""
    command = [*machine.pytest(marks="slow"), *machine.workers(2)]
    yield [Task(f"slow tests {'+'.join(machine.backends)}", command, once=False)]


def train(machine: Machine) -> Iterator[Wave]:
    """Small models beside tuned AdamW. With --data, more, and three runs of AdaCN's paper."""

    def run(experiment: str, task: str, *options: str, seconds: float = math.inf) -> Task:
        command = machine.python("bench.train", experiment, "--tasks", task, *options, "--seeds=1")
        command += [f"--device={machine.device}", f"--out={machine.folder / 'train' / task}"]
        command += [f"--data={machine.data}"] if machine.data else []
        return Task(f"train {task}", command, ONE_THREAD, seconds)

    small = [*machine.some(SYNTHETIC), *machine.some(ON_DATA if machine.data else ())]
    yield [run("compare", task, "--optimizers", "adacn", "adacubic", seconds=200) for task in small]
    preset = "--preset=small" if machine.rehearsal else "--preset=full"
    yield [run("paper", task, preset) for task in machine.some(PAPERS if machine.data else ())]


class Stage(NamedTuple):
    waves: Callable[[Machine], Iterator[Wave]]
    seconds: float = 470  # which leaves time to stop, inside 8 minutes


STAGES = {
    stage.waves.__name__: stage
    for stage in (Stage(first, 170), *map(Stage, (tests, bench, sanitize, train, details, slow)))
}
