"""The backends, and the choice among them."""

import functools
import warnings
from collections.abc import Callable
from typing import Literal

import torch

from . import native, reference, triton
from .interface import Backend, Job, Launch, Unavailable

__all__ = [
    "LOADERS",
    "Backend",
    "BackendName",
    "Job",
    "Launch",
    "Unavailable",
    "check_name",
    "choose",
    "preferences",
]

BackendName = Literal["auto", "cuda", "triton", "cpu", "reference"]
LOADERS: dict[str, Callable[[torch.device], Backend]] = {
    "cuda": native.load_cuda,
    "triton": triton.load,
    "cpu": native.load_cpu,
    "reference": reference.load,
}


def check_name(name: str) -> None:
    if name != "auto" and name not in LOADERS:
        raise ValueError(f"backend must be 'auto' or one of {list(LOADERS)}, not {name!r}")


def preferences(device: torch.device) -> tuple[str, ...]:
    """The backends that "auto" tries on a device, best first."""
    return (*{"cuda": ("cuda", "triton"), "cpu": ("cpu",)}.get(device.type, ()), "reference")


def choose(name: str, device: torch.device) -> Backend:
    if name == "auto":
        return _best(device)
    try:
        return LOADERS[name](device)
    except Unavailable as reason:
        raise RuntimeError(f"backend={name!r} cannot run on {device}: {reason}") from None


@functools.cache  # so that it warns once
def _best(device: torch.device) -> Backend:
    reasons = []
    for name in preferences(device):
        try:
            backend = LOADERS[name](device)
            break
        except Unavailable as reason:
            reasons.append(f"{name!r} cannot run: {reason}")
    if reasons:
        warnings.warn(
            f"adacn_cuda uses its {backend.name!r} backend on {device}, because "
            f"{'; and '.join(reasons)}. `python -m adacn_cuda` lists what works here.",
            RuntimeWarning,
            stacklevel=2,
        )
    return backend
