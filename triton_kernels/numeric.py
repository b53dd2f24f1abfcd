"""Limits and random bits: csrc/numeric.h."""

import triton
import triton.language as tl
from triton.language import tensor

INF = tl.constexpr(float("inf"))


@triton.jit
def is_finite(value: tensor) -> tensor:
    return tl.abs(value) < INF


@triton.jit
def finite_or_zero(value: tensor) -> tensor:
    return tl.where(tl.abs(value) < INF, value, 0.0)


@triton.jit
def in_range(value: tensor) -> tensor:
    return (value >= 0) & (value <= tl.full((), 1e18, tl.float64))


@triton.jit
def square_root(value: tensor) -> tensor:
    """In float32, tl.sqrt would flush subnormals on a GPU."""
    return tl.sqrt(value) if value.dtype == tl.float64 else tl.sqrt_rn(value)


@triton.jit
def inverse_sqrt(value: tensor) -> tensor:
    """Anything below the least normal number counts as that. tl.rsqrt would flush it on a GPU."""
    if value.dtype == tl.float64:
        return 1 / tl.sqrt(tl.maximum(value, tl.full((), 2.0**-1022, tl.float64)))
    else:
        return tl.rsqrt(tl.maximum(value, tl.full((), 2.0**-126, tl.float32)))


@triton.jit
def saturate(value: tensor, limit: tl.constexpr) -> tensor:
    top = tl.full((), limit, value.dtype)
    return tl.maximum(tl.minimum(value, top, tl.PropagateNan.ALL), -top, tl.PropagateNan.ALL)


@triton.jit
def stir(key: tensor, counter: tensor) -> tensor:
    h = key.to(tl.uint32) + (counter.to(tl.uint32) + 1) * 0x9E3779B9
    return (h ^ h >> 16) * 0x85EBCA6B


@triton.jit
def stir_again(h: tensor) -> tensor:
    return (h ^ h >> 13) * 0xC2B2AE35


@triton.jit
def random_bits(key: tensor, counter: tensor) -> tensor:
    h = stir_again(stir(key, counter))
    return h ^ h >> 16


@triton.jit
def power(base: tensor, exponent: tensor) -> tensor:
    return tl.exp(exponent * tl.log(base))
