"""Rounding and random bits: csrc/numeric.h."""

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
    """On a GPU, tl.rsqrt flushes subnormals, so they are moved into range first."""
    if value.dtype == tl.float64:
        return 1 / tl.sqrt(value)
    else:
        lift = tl.where(value < 2.0**-100, 2.0**24, 1.0)
        return tl.rsqrt(value * lift * lift) * lift


@triton.jit
def saturate(value: tensor, limit: tl.constexpr) -> tensor:
    top = tl.full((), limit, value.dtype)
    return tl.maximum(tl.minimum(value, top, tl.PropagateNan.ALL), -top, tl.PropagateNan.ALL)


@triton.jit
def saturate_for(value: tensor, T: tl.constexpr) -> tensor:
    """Keeps `value` finite in type T."""
    if tl.float64 == T:
        return saturate(value, 1.7976931348623157e308)
    elif tl.float32 == T:
        return saturate(value, 3.4028234663852886e38)
    elif tl.bfloat16 == T:
        return saturate(value, 3.3895313892515355e38)
    else:
        return saturate(value, 65504.0)


@triton.jit
def round_to(value: tensor, noise: tensor, T: tl.constexpr) -> tensor:
    """Stochastic rounding, with 16 bits of noise."""
    if tl.bfloat16 == T:
        bits = (value.to(tl.uint32, bitcast=True) + noise) >> 16
        return bits.to(tl.uint16).to(T, bitcast=True)
    elif tl.float16 == T:
        magnitude = tl.abs(value)
        lifted = (magnitude + 2.0**-14).to(tl.uint32, bitcast=True) - (1 << 23)
        body = tl.where(magnitude < 2.0**-14, lifted, magnitude.to(tl.uint32, bitcast=True))
        rounded = (body - (112 << 23) + (noise >> 3)) >> 13
        sign = value.to(tl.uint32, bitcast=True) >> 16 & 0x8000
        return (
            (tl.where(rounded < 0x7FFF, rounded, 0x7FFF) | sign).to(tl.uint16).to(T, bitcast=True)
        )
    else:
        return value


@triton.jit
def random_bits(key: tensor, counter: tensor) -> tensor:
    h = key.to(tl.uint32) + (counter.to(tl.uint32) + 1) * 0x9E3779B9
    h = (h ^ h >> 16) * 0x85EBCA6B
    h = (h ^ h >> 13) * 0xC2B2AE35
    return h ^ h >> 16


@triton.jit
def power(base: tensor, exponent: tensor) -> tensor:
    return tl.exp(exponent * tl.log(base))
