"""AdaCN's passes over tiles: csrc/adacn/math.h and csrc/cuda/adacn_update.cuh.

A program works on a column of packs, one per thread. Each row of the tensor takes a power-of-two
run of them, whose length is known only at run time, so one compiled kernel serves every shape.
Holding whole rows makes Triton spill registers, so the update reads a row again, from the cache.
"""

import triton
import triton.language as tl
from triton.language import tensor

from .adacn_scalars import (
    LIMIT,
    S_BETA1,
    S_BETA2,
    S_DECAY,
    S_EPS,
    S_FACTOR,
    S_HALF_RHO,
    S_REST1,
    S_REST2,
    S_SCALE,
    S_SHRINK,
    S_THETA,
    STEP_SIZE,
    T_DOT,
    T_FOURTH,
    T_LAST_NORM_SQ,
    T_SLOPE,
    TALLY_SIZE,
    moves,
)
from .numeric import (
    finite_or_zero,
    inverse_sqrt,
    random_bits,
    round_to,
    saturate,
    saturate_for,
    square_root,
)
from .tiles import (
    CHUNKS,
    FIRST_INDEX,
    FIRST_RANGE,
    FIRST_ROW,
    LANES,
    ORDINAL,
    THREADS,
    WIDTH,
    find_tile,
    fits,
    flat_start,
    kernel,
    logical,
    pointer,
    when,
)


@triton.jit
def _gradient(step: tensor, raw: tensor, x: tensor) -> tensor:
    decay = tl.load(step + S_DECAY)
    return raw * tl.load(step + S_FACTOR) + tl.where(decay == 0, 0.0, decay * x)


@triton.jit
def _displacement(scale: tensor, m: tensor, v: tensor) -> tensor:
    return tl.where(v > 0, saturate_for(-scale * inverse_sqrt(v) * m, m.dtype), 0.0)


@triton.jit
def _row_sums(values: tensor, lanes: tensor) -> tensor:
    """Gives each pack the sum over its row."""
    for k in tl.static_range(9):
        if lanes == 1 << k:
            matrix = tl.reshape(values, (THREADS >> k, 1 << k))
            sums = tl.broadcast_to(tl.sum(matrix, 1)[:, None], matrix.shape)
            values = tl.reshape(sums, (THREADS,))
    return values


@triton.jit
def _team(lanes: tensor) -> tensor:
    """The row that each pack belongs to."""
    return tl.arange(0, THREADS) // lanes


@triton.jit
def _chunk(shape: tl.tuple, chunk: tensor, PACK: tl.constexpr) -> tuple[tensor, tensor]:
    """The places of the tile's elements in one turn of a loop, and a mask for each pack."""
    lanes, rows, count = shape
    team, width = _team(lanes), count // PACK * PACK
    column = (chunk * lanes + tl.arange(0, THREADS) % lanes) * PACK
    at = (team * width + column)[:, None] + tl.arange(0, PACK)[None, :]
    return at, ((team < rows) & (column < width))[:, None]


@triton.jit
def _chunks(shape: tl.tuple, PACK: tl.constexpr) -> tensor:
    stride = shape[0] * PACK
    return (shape[2] + stride - 1) // stride


@triton.jit
def _secant(
    shape: tl.tuple, operands: tl.tuple, step: tensor, scale: tensor, PACK: tl.constexpr
) -> tuple[tensor, tensor]:
    """Per pack: s.g, and sum(s^4), which is NaN if a gradient is not finite."""
    A: tl.constexpr = step.dtype.element_ty
    dot = tl.zeros((THREADS,), A)
    fourth, chunk = dot, _chunks(shape, PACK)
    while chunk > 0:  # backwards, so that the update finds more of it in the cache
        chunk -= 1
        at, mask = _chunk(shape, chunk, PACK)
        x = tl.load(operands[0] + at, when(tl.load(step + S_DECAY) != 0, mask), 0.0).to(A)
        g = _gradient(step, tl.load(operands[1] + at, mask, 0.0).to(A), x)
        m, v = (
            tl.load(operands[2] + at, mask, 0.0).to(A),
            tl.load(operands[3] + at, mask, 0.0).to(A),
        )
        s = _displacement(scale, m, v)
        dot += tl.sum(s * g, 1)
        fourth += tl.sum((s * s) * (s * s) + g * 0, 1)
    return dot, fourth


@triton.jit
def _sum_squares(
    address: tensor, start: tensor, count: tensor, G: tl.constexpr, PACK: tl.constexpr
) -> tensor:
    g, shape = pointer(address, start, G, PACK), (THREADS, 1, count)
    squares, chunk = tl.zeros((THREADS,), tl.float64), _chunks(shape, PACK)
    while chunk > 0:
        chunk -= 1
        at, mask = _chunk(shape, chunk, PACK)
        raw = tl.load(g + at, mask, 0.0)
        wide = finite_or_zero(raw if tl.float64 == G else raw.to(tl.float32)).to(tl.float64)
        squares += tl.sum(wide * wide, 1)
    return tl.sum(squares)


@kernel
def norm(
    table: tensor,
    entries: tensor,
    owners: tensor,
    tensors: tensor,
    partials: tensor,
    G: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    owner, _, _, rows, start, count = find_tile(entries, owners)
    address = tl.load(table + tensors + owner)
    count = tl.where(address != 0, rows * count, 0)
    if fits(address, start | count, PACK):
        squares = _sum_squares(address, start, count, G, PACK)
    else:
        squares = _sum_squares(address, start, count, G, 1)
    tl.store(partials + tl.program_id(0).to(tl.int64) * TALLY_SIZE, squares)


@triton.jit
def _operands(
    source: tl.tuple, W: tl.constexpr, G: tl.constexpr, PACK: tl.constexpr
) -> tuple[tensor, ...]:
    """Pointers to the tile's x, g, m, V and B."""
    entry, start, weights, gradients, exp_avg, exp_avg_sq, curvature = source
    x, g = pointer(weights, start, W, PACK), pointer(gradients, start, G, PACK)
    flat = flat_start(entry, start, PACK)
    return x, g, exp_avg + flat, exp_avg_sq + flat, curvature + flat


@triton.jit
def _dot(
    source: tl.tuple,
    count: tensor,
    step: tensor,
    scale: tensor,
    W: tl.constexpr,
    G: tl.constexpr,
    PACK: tl.constexpr,
) -> tuple[tensor, tensor]:
    dot, fourth = _secant((THREADS, 1, count), _operands(source, W, G, PACK), step, scale, PACK)
    return tl.sum(dot), tl.sum(fourth)


@kernel
def dot(
    table: tensor,
    entries: tensor,
    owners: tensor,
    tensors: tensor,
    partials: tensor,
    constants: tensor,
    last_scale: tensor,
    exp_avg: tensor,
    exp_avg_sq: tensor,
    curvature: tensor,
    W: tl.constexpr,
    G: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    owner, entry, row, _, start, count = find_tile(entries, owners)
    if moves(table, tensors, owner):
        x, g = tl.load(table + owner), tl.load(table + tensors + owner)
        step = constants + owner * STEP_SIZE
        scale = tl.load(last_scale + tl.load(entry + FIRST_ROW) + row)
        source = entry, start, x, g, exp_avg, exp_avg_sq, curvature
        if fits(x | g, start | count, PACK):
            product, fourth = _dot(source, count, step, scale, W, G, PACK)
        else:
            product, fourth = _dot(source, count, step, scale, W, G, 1)
        tally = partials + tl.program_id(0).to(tl.int64) * TALLY_SIZE
        tl.store(tally, product)
        tl.store(tally + 1, fourth)


@triton.jit
def _update_elements(
    operands: tl.tuple, at: tensor, mask: tensor, step: tensor, segment: tl.tuple, stream: tl.tuple
) -> tuple[tensor, tensor]:
    """Returns, per pack, s.(g + B s) and s.s."""
    xs, gs, ms, vs, bs = operands
    last_scale, coefficient, shift = segment
    A: tl.constexpr = step.dtype.element_ty
    W: tl.constexpr = xs.dtype.element_ty
    S: tl.constexpr = ms.dtype.element_ty
    x = tl.load(xs + at, mask, 0.0).to(A)
    g = _gradient(step, tl.load(gs + at, mask, 0.0).to(A), x)
    m, v = tl.load(ms + at, mask, 0.0).to(A), tl.load(vs + at, mask, 0.0).to(A)
    b = tl.load(bs + at, mask, 0.0).to(A)
    # V is never NaN. Saying otherwise makes Triton compute the noise in the threads that use it.
    entry, start, key = stream
    index = logical(entry, start.to(tl.int32) + at + (v != v).to(tl.int32))
    noise = random_bits(key, tl.load(entry + FIRST_INDEX).to(tl.uint32) + index)
    last, more = _displacement(last_scale, m, v), noise * 0x2C1B3C6D

    b = round_to(saturate(b + coefficient * last * last, LIMIT), more >> 16, S)  # eq. 11
    d = saturate(tl.maximum(tl.abs(b.to(A) + shift), tl.load(step + S_THETA)), LIMIT)  # eq. 13
    m = tl.load(step + S_BETA1) * m + tl.load(step + S_REST1) * g  # eq. 14
    v = tl.load(step + S_BETA2) * v + tl.load(step + S_REST2) * d * d
    m, v = round_to(saturate_for(m, S), noise & 0xFFFF, S), round_to(v, more & 0xFFFF, S)
    s, shrink = _displacement(tl.load(step + S_SCALE), m.to(A), v.to(A)), tl.load(step + S_SHRINK)
    x = saturate_for(x + tl.where(shrink == 0, s, s - shrink * x), W)

    tl.store(xs + at, round_to(x, tl.where(x == x, noise >> 16, 0), W), mask)
    tl.store(ms + at, m, mask)
    tl.store(vs + at, v, mask)
    tl.store(bs + at, b, mask)
    return tl.sum(s * (g + b.to(A) * s), 1), tl.sum(s * s, 1)  # masked elements have s = 0


@triton.jit
def _update(
    source: tl.tuple,
    shape: tl.tuple,
    shared: tl.tuple,
    W: tl.constexpr,
    G: tl.constexpr,
    PACK: tl.constexpr,
) -> tuple[tensor, tensor, tensor]:
    entry, start, lanes, rows = source[0], source[1], shape[0], shape[1]
    step, shift, key, last_scale, last_slope, split_gap, split_fourth = shared
    operands, team, split = _operands(source, W, G, PACK), _team(lanes), tl.load(entry + CHUNKS) > 0
    scale = tl.load(last_scale + team, team < rows, 0.0)
    slope = tl.zeros_like(scale)
    if split:
        gap, fourth = slope + split_gap, slope + split_fourth
    else:
        gap, fourth = _secant(shape, operands, step, scale[:, None], PACK)
        gap = _row_sums(gap, lanes) - tl.load(last_slope + team, team < rows, 0.0)
        fourth = _row_sums(fourth, lanes)
    coefficient = finite_or_zero(gap / (fourth + tl.load(step + S_EPS)))
    skipped, segment = fourth != fourth, (scale[:, None], coefficient[:, None], shift)

    squares, chunk = slope, lanes * 0
    while chunk < _chunks(shape, PACK):
        at, mask = _chunk(shape, chunk, PACK)
        more = _update_elements(
            operands, at, mask & ~skipped[:, None], step, segment, (entry, start, key)
        )
        slope += more[0]
        squares += more[1]
        chunk += 1

    leads = (tl.arange(0, THREADS) == team * lanes) & (team < rows)
    slope = _row_sums(slope, lanes)
    tl.debug_barrier()  # every thread has read the scalars that these stores replace
    tl.store(
        last_scale + team, tl.where(skipped, 0.0, tl.load(step + S_SCALE)), when(~split, leads)
    )
    tl.store(last_slope + team, finite_or_zero(slope), when(~split, leads))
    count = tl.sum((leads & skipped).to(tl.int32))
    return tl.sum(tl.where(leads, slope, 0.0)), tl.sum(squares), count


@kernel
def update(
    table: tensor,
    entries: tensor,
    owners: tensor,
    tensors: tensor,
    partials: tensor,
    sums: tensor,
    totals: tensor,
    step: tensor,
    last_norm_sq: tensor,
    constants: tensor,
    last_scale: tensor,
    last_slope: tensor,
    exp_avg: tensor,
    exp_avg_sq: tensor,
    curvature: tensor,
    global_scope: tl.constexpr,
    W: tl.constexpr,
    G: tl.constexpr,
    PACK: tl.constexpr,
) -> None:
    A: tl.constexpr = constants.dtype.element_ty
    owner, entry, row, rows, start, count = find_tile(entries, owners)
    if moves(table, tensors, owner):
        own = constants + owner * STEP_SIZE
        at = tl.load(entry + FIRST_ROW) + row
        if global_scope:
            gap, fourth = (
                tl.load(totals + T_DOT) - tl.load(totals + T_SLOPE),
                tl.load(totals + T_FOURTH),
            )
            norm_sq = tl.load(totals + T_LAST_NORM_SQ)
        else:
            split = tl.load(entry + CHUNKS) > 0
            secant = sums + (tl.load(entry + FIRST_RANGE) + row) * TALLY_SIZE
            gap = tl.load(secant, split, 0.0) - tl.load(last_slope + at, split, 0.0)
            fourth, norm_sq = tl.load(secant + 1, split, 0.0), tl.load(last_norm_sq + owner)
        shift = tl.load(own + S_HALF_RHO) * square_root(norm_sq.to(A))
        key = random_bits(owner * 0, tl.load(entry + ORDINAL))
        key = random_bits(key, tl.load(step + owner).to(tl.int64))

        x, g = tl.load(table + owner), tl.load(table + tensors + owner)
        source = entry, start, x, g, exp_avg, exp_avg_sq, curvature
        shape = tl.load(entry + LANES).to(tl.int32), rows, count
        shared = own, shift, key, last_scale + at, last_slope + at, gap.to(A), fourth.to(A)
        if fits(x | g, start | count, PACK):
            slope, squares, skipped = _update(source, shape, shared, W, G, PACK)
        else:
            slope, squares, skipped = _update(source, shape, shared, W, G, 1)
        tally = partials + tl.program_id(0).to(tl.int64) * TALLY_SIZE
        tl.store(tally, slope)
        tl.store(tally + 1, squares)
        tl.store(tally + 2, tl.where(start == row * tl.load(entry + WIDTH), skipped, 0))
