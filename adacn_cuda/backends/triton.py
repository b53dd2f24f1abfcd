"""The Triton backend. Its kernels are imported only when it is chosen."""

import importlib

import torch

from .interface import Backend, Unavailable


def load(device: torch.device) -> Backend:
    try:
        triton = importlib.import_module("triton")
        kernels = importlib.import_module("adacn_cuda.triton_kernels.launch")
    except ImportError as error:
        raise Unavailable(f"Triton does not load ({error})") from error
    if triton.knobs.runtime.interpret:
        # The interpreter would copy its arguments to the host, but not what the table points to.
        if device.type != "cpu":
            raise Unavailable("with TRITON_INTERPRET=1 it needs parameters on the CPU")
    elif device.type != "cuda":
        raise Unavailable("it needs parameters on a GPU, or TRITON_INTERPRET=1")
    elif not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU")
    return Backend("triton", kernels.bind)
