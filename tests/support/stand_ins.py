"""`python -m tests.support.stand_ins MODULE ARGUMENTS` runs a program as if the CPU were a GPU.

Its "cuda" backend is the emulator. With TRITON_INTERPRET=1, "triton" is the interpreter.
"""

import runpy
import sys

import numpy as np

from adacn_cuda import backends
from tests.support import emulator, interpreter

if __name__ == "__main__":
    np.seterr(all="ignore")  # the interpreter computes both sides of a select
    interpreter.speed_up()
    backends.LOADERS["cuda"] = emulator.load
    sys.argv.pop(0)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
