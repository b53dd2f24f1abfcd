"""Only these tests run on every instruction set, the emulator and Triton's interpreter."""

from functools import partial

import pytest

from adacn_cuda import backends
from adacn_cuda.backends import native
from tests.support import emulator, interpreter
from tests.support.helpers import FAST, GPU, REFERENCE, Target, cases

backends.LOADERS["emulated"] = emulator.load
OLDER_CPUS = native.extension().instruction_sets()[:-1]
for index, name in enumerate(OLDER_CPUS):
    backends.LOADERS[name] = partial(native.load_cpu, instruction_set=index)
SLOWER = [*OLDER_CPUS, "emulated", *([] if GPU else ["triton"])]
KERNELS = [*FAST, *(Target(name, "cpu") for name in SLOWER)]
if not GPU:
    interpreter.speed_up()


@pytest.fixture(params=cases(*KERNELS, REFERENCE))
def target(request):
    """Every backend."""
    return request.param


@pytest.fixture(params=cases(*KERNELS))
def kernels(request):
    """Every backend but the reference."""
    return request.param
