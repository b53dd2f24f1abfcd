"""The math in plain PyTorch, a tensor at a time. It shares no arithmetic with the kernels."""

from typing import Any

import torch

from ..interface import Backend, Launch, Unavailable
from . import adacn, adacubic


def _bind(bucket: Any) -> Launch:
    @torch.no_grad()
    def launch(bucket: Any, name: str, blocks: int) -> None:
        PASSES[name](bucket)

    return launch


PASSES = adacn.PASSES | adacubic.PASSES


def load(device: torch.device) -> Backend:
    if device.type == "cuda" and not torch.cuda.is_available():
        raise Unavailable("torch sees no GPU")
    return Backend("reference", _bind)
