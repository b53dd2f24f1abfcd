"""What differs between a GPU and the host."""

import torch
from torch import Tensor


def home_of(device: torch.device) -> torch.device:
    """Where tables and float64 scalars live. Other accelerators may have no float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(host: Tensor, device: torch.device, keep: list[Tensor]) -> Tensor:
    """`host` as it is now, on the device, without a wait. A capture's source goes into `keep`."""
    if device.type != "cuda":
        return host
    # torch's allocator keeps the pinned block until the copy has run.
    pinned = torch.empty_like(host, device="cpu", pin_memory=True).copy_(host)
    if capturing(device):
        keep.append(pinned)
    return pinned.to(device, non_blocking=True)
