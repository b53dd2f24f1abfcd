import os
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    np.seterr(all="ignore")  # the interpreter computes both sides of a select

import emulator
from helpers import GPU, SCOPES, Target

from adacn_cuda import backends
from adacn_cuda.backends import native

backends.LOADERS["emulated"] = emulator.load
OLDER_CPUS = native.extension().instruction_sets()[:-1]
for index, name in enumerate(OLDER_CPUS):
    backends.LOADERS[name] = partial(native.load_cpu, instruction_set=index)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def _speed_up_the_interpreter():
    """It patches triton.language again for every helper call, which is most of its time."""
    from triton.runtime import interpreter

    ordinary, seen = interpreter.InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self in seen:
            return self.rewrite()(*args, **kwargs)
        seen.add(self)
        return ordinary(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call


if not GPU:
    _speed_up_the_interpreter()


def _param(backend, device):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return pytest.param(Target(backend, device), id=backend, marks=marks)


NATIVE = [_param("cpu", "cpu"), _param("cuda", "cuda")]
TRITON = _param("triton", "cuda" if GPU else "cpu")
KERNELS = [*NATIVE, *(_param(name, "cpu") for name in [*OLDER_CPUS, "emulated"]), TRITON]


@pytest.fixture(params=[*KERNELS, _param("reference", "cpu")])
def target(request):
    """Every backend."""
    return request.param


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Every backend but the reference."""
    return request.param


@pytest.fixture(params=[*NATIVE, *([TRITON] if GPU else [])])
def fast(request):
    """The backends that run at full speed here, for long runs and for logic above the kernels."""
    return request.param


@pytest.fixture(params=[*SCOPES, "adacubic"])
def kind(request):
    """AdaCN in each scope, and AdaCubic."""
    return request.param


@pytest.fixture(params=["row", "adacubic"])
def either(request):
    return request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a GPU")
