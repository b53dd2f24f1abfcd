"""AdaCN on every backend against the paper's algorithm."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adacn_cuda.flat import tiling
from tests.support.helpers import (
    GPU,
    REFERENCE,
    SCOPES,
    Target,
    assert_near,
    descend,
    noise,
    relative_error,
    snapshot,
)
from tests.support.parity import TOLERANCE, check_against_algorithm1

SMALL = [(), (37,), (5, 4, 3, 3), (3, 200)]
# Every team size, full and ragged, rows that overflow the registers, and rows that are split.
WIDTHS = [1, 3, 8, 9, 16, 27, 64, 100, 256, 300, 768, 2048, 4096, 4099, 9000, 16384, 16385, 20000]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("scope", [*SCOPES, "relative"])
def test_hundreds_of_noisy_steps(target, scope, dtype):
    check_against_algorithm1(target, scope, dtype, SMALL, 24 if target.interpreted else 200)


@pytest.mark.integration
@pytest.mark.skipif(GPU, reason="with a GPU, Triton is not interpreted")
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("scope", [*SCOPES, "relative"])
def test_all_of_those_steps_in_the_interpreter(scope, dtype):
    check_against_algorithm1(Target("triton", "cpu"), scope, dtype, SMALL, 200)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("scope", [*SCOPES, "relative"])
def test_every_row_width_with_clipping(target, scope, dtype):
    shapes = [(max(2, min(300, 5000 // width)) + 1, width) for width in WIDTHS] + [(17001,)]
    check_against_algorithm1(target, scope, dtype, shapes, 3, max_grad_norm=900.0)


@pytest.mark.parametrize("fault", [{"fresh_share": 0.29}, {"growth": 3}], ids=str)
def test_another_rule_is_told_apart(fault):
    with pytest.raises(AssertionError):
        check_against_algorithm1(REFERENCE, "relative", torch.float32, SMALL, 24, **fault)


def test_the_unit_of_each_kind_of_tensor(target):
    sizes = {(4, 16): 0.0, (5, 16): 0.5, (6, 16): 1e-3, (4,): 0.0, (5,): 0.05, (6,): 1.0}
    params = target.params(sizes, torch.float64)
    optimizer = target.adacn(params)
    for p, size in zip(params, sizes.values(), strict=True):
        p.data.fill_(size)
    descend(optimizer, range(2))
    units = [optimizer.state[p]["weight_unit"].item() for p in params]
    assert units == pytest.approx([16**-0.5, 0.5, 0.02, 0.02, 0.05, 0.1])


def test_tiles_of_several_rounds(kernels, monkeypatch):
    monkeypatch.setattr(tiling, "LARGE", 2**10)
    shapes = [(4100, 1), (300, 16), (300, 40), (7, 3000)]
    check_against_algorithm1(kernels, "relative", torch.float32, shapes, 3)


def test_two_steps_by_hand(target):
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, device=target.device, requires_grad=True)
    optimizer = target.adacn([x], lr=0.5, betas=(0.5, 0.5), eps=0, rho=2, theta=1, units="absolute")
    x.grad = x.new_tensor([6, 8])
    optimizer.step()  # D = theta, so s = -lr g = (-3, -4), of norm 5
    assert x.tolist() == pytest.approx([-2, -2], abs=1e-14)
    x.grad = x.new_tensor([6 - 27, 8 - 64])
    optimizer.step()  # s.y = 81 + 256 = sum(s^4), so B = s^2 and D = B + 5 = (14, 21)
    assert optimizer.state[x]["curvature"].tolist() == pytest.approx([9, 16], abs=1e-13)
    # m_hat = (g1 + 2 g2) / 3 = (-12, -104 / 3) and V_hat = (1 + 2 D^2) / 3 = (131, 883 / 3)
    expected = [-2 + 0.5 * 12 / 131**0.5, -2 + 0.5 * 104 / 3 / (883 / 3) ** 0.5]
    assert x.tolist() == pytest.approx(expected, abs=1e-14)


@settings(max_examples=8)
@given(st.sampled_from(SCOPES), st.integers(1, 5), st.integers(1, 70), st.integers(0, 10**6))
def test_weak_secant_equation(target, scope, rows, width, seed):
    (p,) = target.params([(rows, width)], torch.float64, seed)
    optimizer = target.adacn([p], eps=0, scope=scope, units="absolute")
    points, grads = [], []
    for k in range(3):
        points.append(p.detach().clone())
        p.grad = noise(p, seed + k)
        grads.append(p.grad)
        optimizer.step()
    s, y = points[2] - points[1], grads[2] - grads[1]
    dims = 1 if scope == "row" else (0, 1)
    left = (s * optimizer.state[p]["curvature"] * s).sum(dims)
    torch.testing.assert_close(left, (s * y).sum(dims), rtol=1e-7, atol=1e-12)


def test_the_scopes_differ():
    results = []
    for scope in SCOPES:
        optimizer = REFERENCE.adacn(REFERENCE.params(SMALL), scope=scope)
        descend(optimizer, range(30))
        results.append([entry["x"] for entry in snapshot(optimizer)])
    assert min(relative_error(results[i], results[i - 1]) for i in range(3)) > 1e-2


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rounding_follows_the_reference(kernels, dtype, state_dtype):
    """With other random bits, a third of the 16-bit values would differ."""
    results = []
    for target in (kernels, REFERENCE):
        params = target.params([(6, 8, 3, 3), (40, 24), (17000,)], dtype)
        params[0].data = params[0].data.to(memory_format=torch.channels_last)
        params[1].data *= 1e-5  # subnormal in float16
        optimizer = target.adacn(params, state_dtype=state_dtype)
        for k in range(3):
            for p, size in zip(params, (1, 1e-4, 1), strict=True):
                p.grad = (noise(p, k) * size).to(p)
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_near(*results, 1e-3)
    for ours, theirs in zip(*results, strict=True):
        for key, value in ours.items():
            if value.itemsize <= 2:
                assert (value.float() != theirs[key].float()).float().mean() < 0.01, key
