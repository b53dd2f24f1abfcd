"""The random streams, and stochastic rounding."""

from typing import TypeVar

import torch
from torch import Tensor

Counter = TypeVar("Counter", int, Tensor)
MASK = 0xFFFFFFFF


def random_bits(key: int, counter: Counter) -> Counter:
    h = (key + (counter + 1) * 0x9E3779B9) & MASK
    h = (h ^ h >> 16) * 0x85EBCA6B & MASK
    h = (h ^ h >> 13) * 0xC2B2AE35 & MASK
    return h ^ h >> 16


def bits_like(tensor: Tensor, key: int, first_index: int = 0) -> Tensor:
    """32 bits per element, by logical index."""
    index = torch.arange(first_index, first_index + tensor.numel(), device=tensor.device)
    return random_bits(key, index).view(tensor.shape)


def round_to(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Picks one of the two nearest numbers of `dtype`, without bias, from 16 bits of noise."""
    if dtype.itemsize > 2:
        return value
    info = torch.finfo(dtype)
    binade = torch.frexp(value.abs().clamp(min=info.smallest_normal)).exponent - 1
    spacing = torch.exp2(binade.to(value.dtype)) * info.eps
    units = value.abs() / spacing
    up = units.frac() + noise / 65536 >= 1
    return ((units.floor() + up) * spacing).copysign(value)
