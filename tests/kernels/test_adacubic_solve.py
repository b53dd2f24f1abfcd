"""The dual solve, through `step` on separable quadratics, where the Hessian estimate is exact."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.adacubic_oracle import exact_mu


def solve(target, g, h, xi, dtype=torch.float64, **options):
    """The step from 0, cut over two tensors, and the optimizer that took it."""
    g, h = (torch.as_tensor(np.asarray(t), dtype=dtype, device=target.device) for t in (g, h))
    params = [torch.zeros_like(part, requires_grad=True) for part in g.tensor_split(2)]
    optimizer = target.adacubic(params, xi0=xi, **options)
    seen = []

    def closure():
        x = torch.cat(params)
        seen.append(x.detach().cpu().double().numpy())
        return (g * x + h * x * x / 2).sum()

    optimizer.step(closure)
    return seen[1], optimizer.last_step


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**9)))
    n = draw(st.sampled_from([1, 2, 7, 300]))
    h = 10 ** rng.uniform(-6, 6, n) if draw(st.booleans()) else rng.exponential(size=n)
    kind = draw(st.sampled_from(["definite", "indefinite", "equal", "ties", "flat"]))
    if kind != "definite":
        h *= rng.choice([-1, 1], n)
    if kind == "equal":
        h[:] = h[0]
    if kind == "ties":
        h[rng.random(n) < 0.3] = h.min()
    if kind == "flat":
        h = np.abs(h) * (rng.random(n) < 0.5)
    g = rng.normal(size=n) * 10.0 ** draw(st.integers(-6, 4))
    g[rng.random(n) < draw(st.sampled_from([0, 0.5]))] = 0
    g[h == h.min()] *= draw(st.sampled_from([1, 1, 1e-4, 1e-12, 0]))  # nearly hard, and hard
    xi = 10.0 ** draw(st.integers(-16, 3))
    return *(v.astype(np.float32).astype(np.float64) for v in (g, h)), xi


def check(target, problem, dtype, kappa):
    g, h, xi = problem
    s, last = solve(target, g, h, xi, dtype, kappa_easy=kappa)
    rounding = 1e-5 if dtype == torch.float32 else 1e-11
    radius, least, length = xi ** (1 / 3), h.min(), np.linalg.norm(s)
    lam, d = last.nu.item() * radius / 2, h - least
    mu = exact_mu(g, d, least, radius)

    assert lam >= max(0, -least) * (1 - rounding)
    assert length <= radius * (1 + rounding)
    assert lam == 0 or length >= radius * (1 - kappa - rounding)
    residual = np.abs((h + lam) * s + g)
    assert np.all(residual <= rounding * (np.abs(g) + (np.abs(h) + lam) * np.abs(s)))
    assert np.all(s * g <= 0)
    stray = np.flatnonzero((g == 0) & (s != 0))
    assert list(stray) == ([np.argmin(h)] if mu == 0 and least < 0 else [])

    with np.errstate(divide="ignore", invalid="ignore"):
        exact = np.where(g == 0, 0, -g / (d + mu))
    if not len(stray):
        # Every coordinate shrinks as lam grows, which bounds the distance by the two lengths.
        allowed = math.sqrt(2 * (kappa + rounding)) * np.linalg.norm(exact)
        assert np.linalg.norm(s - exact) <= allowed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_optimality_conditions(target, dtype):
    @settings(max_examples=30 if target.interpreted else 400)
    @given(problems(), st.sampled_from([0.1, 0.01, 1e-4]))
    def run(problem, kappa):
        check(target, problem, dtype, kappa)

    run()


def test_the_root_is_exact_with_a_tight_tolerance(target):
    @settings(max_examples=10 if target.interpreted else 150)
    @given(problems())
    def run(problem):
        check(target, problem, torch.float64, 1e-12)

    run()


def test_interior(target):
    s, last = solve(target, [1, -2], [10, 20], xi=1)
    assert s == pytest.approx([-0.1, 0.1]) and last.nu == 0


def test_boundary(target):
    s, last = solve(target, [9, 16], [1, 2], xi=125, kappa_easy=1e-10)  # lam = 2
    assert s == pytest.approx([-3, -4]) and last.nu.item() == pytest.approx(2 * 2 / 5)


def test_hard_case_fills_the_first_coordinate_of_least_curvature(target):
    s, last = solve(target, [6, 0, 0, 0], [1, 5, -1, -1], xi=125)
    assert s == pytest.approx([-3, 0, 4, 0]) and last.nu.item() == pytest.approx(2 / 5)


def test_first_means_logically_first(target):
    (x,) = target.params([(400, 3, 2, 2)])
    x.data = torch.zeros_like(x, memory_format=torch.channels_last)
    h = torch.ones_like(x)
    h[390, 0, 1, 1] = h[390, 1, 0, 0] = -1  # the second comes first in memory
    target.adacubic([x]).step(lambda: (h * x * x).sum())
    assert x.nonzero().tolist() == [[390, 0, 1, 1]]


def test_a_gradient_too_faint_to_resolve_still_sets_the_direction(target):
    s, _ = solve(target, [1e-38, 0.5], [-1, 1], xi=1, dtype=torch.float32)
    assert s == pytest.approx([-((1 - 0.25**2) ** 0.5), -0.25], rel=1e-5)


@pytest.mark.parametrize("faint", [1e-2, 1e-3, 1e-5])
def test_a_nearly_hard_case_takes_one_pass(kernels, faint):
    """One outlier of negative curvature takes much of the step, as with a noisy estimate."""
    g, h = [faint, *[0.1] * 100], [-1, *[0.2] * 100]
    s, last = solve(kernels, g, h, xi=1, dtype=torch.float32)
    assert last.passes == 1 and 0.99 <= np.linalg.norm(s) <= 1 + 1e-5


def test_rounding_in_a_steep_cell_does_not_lengthen_the_step(target):
    for faint in (1e-9, 1e-8):
        g, h = [faint] * 3000 + [0.01] * 50, [-1] * 3000 + [1] * 50
        s, _ = solve(target, g, h, xi=1, dtype=torch.float32, kappa_easy=0.1)
        assert 0.9 <= np.linalg.norm(s) <= 1 + 1e-5
