"""Extreme and non-finite gradients, rounding and repeatability."""

import math
import warnings

import pytest
import torch

from tests.support.algorithm1 import Algorithm1
from tests.support.helpers import (
    REFERENCE,
    SCOPES,
    assert_near,
    assert_same,
    build,
    descend,
    noise,
    relative_error,
    resident_bytes,
    snapshot,
)

SHAPES = [(4, 6), (5,), (2, 16500), (3, 1)]


def all_finite(optimizer):
    return all(t.isfinite().all() for entry in snapshot(optimizer) for t in entry.values())


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 30.0, "eps": 0.0, "rho": 0.0}, {"max_grad_norm": 1.0, "theta": 1e-30}],
    ids=["defaults", "undamped", "clipped"],
)
def test_extreme_gradients_leave_adacn_finite(target, scope, options):
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    params = [target.params([(2, 6)], dtype)[0] for dtype in dtypes]
    optimizer = target.adacn(params, scope=scope, **options)
    for k, size in enumerate(["zero", "tiny", "max", "max", "one", "tiny", "max", "zero"]):
        for p in params:
            value = {"zero": 0, "one": 1}.get(size, getattr(torch.finfo(p.dtype), size, None))
            p.grad = (noise(p, k).sign() * value).to(p)
        optimizer.step()
    assert all_finite(optimizer) and optimizer.skipped == 0


@pytest.mark.parametrize("size", [0, 1e-44, 1e-30, 1e30, 1e37])
def test_extreme_gradients_leave_adacubic_finite(target, size):
    (p,) = target.params([(6,)])
    optimizer = target.adacubic([p])
    for _ in range(3):
        optimizer.step(lambda: (p.sin() * size).sum())
    assert all_finite(optimizer) and optimizer.skipped == 0


def test_zero_lr_moves_nothing(target, kind):
    params = target.params(SHAPES[:2])
    optimizer = build(kind, target, params, lr=0.0)
    descend(optimizer, range(3))
    assert all_finite(optimizer)
    assert_same(params, target.params(SHAPES[:2]))


def poisoned_run(target, scope, bad, **options):
    params = target.params(SHAPES, torch.float64)
    optimizer = target.adacn(params, scope=scope, weight_decay=0.1, **options)
    snapshots = []
    for k in range(3):
        for p in params:
            p.grad = noise(p, k)
        if k == 1:
            params[0].grad[2, 1] = params[2].grad[1, -1] = params[3].grad[1] = bad
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()
        snapshots.append(snapshot(optimizer))
    return optimizer, snapshots


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(("bad", "clip"), [(math.nan, None), (-math.inf, 50.0)])
def test_a_non_finite_gradient_skips_only_its_segment(target, scope, bad, clip):
    optimizer, (before, after, end) = poisoned_run(target, scope, bad, max_grad_norm=clip)
    kept = {
        "row": [[False, False, True, False], [False] * 5, [False, True], [False, True, False]],
        "tensor": [[True] * 4, [False] * 5, [True] * 2, [True] * 3],
        "global": [[True] * 4, [True] * 5, [True] * 2, [True] * 3],
    }[scope]
    for old, new, expected in zip(before, after, kept, strict=True):
        for key in ("x", "exp_avg", "exp_avg_sq", "curvature"):
            assert (old[key] == new[key]).reshape(len(expected), -1).all(1).tolist() == expected
        assert new["step"] == 2
    assert optimizer.skipped == (4 if scope == "global" else 3) and all_finite(optimizer)
    # A zero step says nothing about curvature.
    assert torch.equal(end[0]["curvature"][2], after[0]["curvature"][2])
    assert_near(end, poisoned_run(REFERENCE, scope, bad, max_grad_norm=clip)[1][-1], 1e-10)


def test_the_same_inputs_give_the_same_bits(kernels, kind):
    results, threads = [], torch.get_num_threads()
    shapes = [(40, 30), (9000,)] if kernels.interpreted else [(900, 300), (150_000,), (3, 40_000)]
    try:
        for count in (1, 2, 5):
            params = kernels.params(shapes)
            optimizer = build(
                kind, kernels, params, **({} if kind == "adacubic" else {"max_grad_norm": 9.0})
            )
            torch.set_num_threads(count)
            for k in range(2):
                for p in params:
                    p.grad = noise(p, k).float()
                # Only the elementwise part of this loss reaches the state.
                optimizer.step(lambda: sum((p**4 + p * p.grad).sum() for p in params))  # noqa: B023
            results.append(snapshot(optimizer))
    finally:
        torch.set_num_threads(threads)
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.slow
def test_no_drift_in_100_000_steps(fast):

    (p,) = fast.params([(4, 8)], torch.float64)
    (q,) = fast.params([(4, 8)])
    optimizer = fast.adacn([p, q], lr=0.1, rho=50.0, eps=1e-4)
    oracle = Algorithm1([p], "row")
    for k in range(100_000):
        g = 3 * oracle.x[0] + noise(oracle.x[0], k)
        p.grad, q.grad = g.to(p), g.to(q)
        oracle.step([g], optimizer.param_groups)
        optimizer.step()
        if k == 1000:
            start = resident_bytes(fast.device)
    errors = [relative_error([optimizer.state[t]["exp_avg_sq"]], oracle.V) for t in (p, q)]
    assert errors[0] < 1e-10 and errors[1] < 1e-4 and relative_error([p], oracle.x) < 1e-10
    assert resident_bytes(fast.device) - start < 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nan_weights_are_not_hidden(target, dtype):
    (p,) = target.params([(2, 40)], dtype)
    p.data[0, 0], p.grad = math.nan, torch.ones_like(p)
    target.adacn([p]).step()
    assert p.isnan().nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_updates_to_16_bit_weights_add_up(target, dtype):
    steps = 40 if target.interpreted else 1000
    p = torch.ones(4096, dtype=dtype, device=target.device, requires_grad=True)
    p.grad = torch.ones_like(p)
    optimizer = target.adacn([p], lr=1e-4, rho=0.0)
    for _ in range(steps):
        optimizer.step()
    assert 1 - p.double().mean().item() == pytest.approx(steps * 1e-4, rel=0.3 / steps**0.5)


def test_bfloat16_state_does_not_stall(fast):
    (p,) = fast.params([(4096,)])
    p.grad = torch.zeros_like(p)
    optimizer = fast.adacn([p], state_dtype=torch.bfloat16)
    for _ in range(3000):
        optimizer.step()
    state = optimizer.state[p]
    assert state["exp_avg_sq"].double().mean().item() == pytest.approx(1 - 0.999**3000, rel=0.01)
    assert sum(t.nbytes for t in state.values() if t.ndim) == 6 * p.numel()
