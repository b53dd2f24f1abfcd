import torch

from .interface import Backend, Unavailable


def load(device: torch.device) -> Backend:
    raise Unavailable("the Triton kernels are not written yet")
