"""Whole AdaCubic steps on every backend against the paper's algorithm."""

from functools import partial

import pytest
import torch

from tests.support.adacubic_oracle import AdaCubicOracle
from tests.support.helpers import CPU, noise, relative_error
from tests.support.losses import flat, network, observed

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}
SHAPES = [(4, 3, 2), (6,)]  # each in a group of its own
SIZES = torch.tensor([24, 6])


def convex(x, k):
    return (x - 0.3 * noise(x, k)).cosh().sum() + x.sum() ** 2 / 100


def saddle(x, k):
    """The last tensor starts at 0, where it has no gradient and the least curvature."""
    depth = x.new_tensor([3, 5, 8, 2, 8, 1])
    return convex(x[:24], k) + (x[24:] ** 4 / 10 - depth * x[24:] ** 2).sum()


def start(target, dtype, loss):
    params = target.params(SHAPES, dtype)
    if loss is saddle:
        params[1].data.zero_()
    return params


def check(target, dtype, loss, steps, options, misread=None):
    """Returns the branches taken. `misread` has options that only the oracle is given."""
    params, tolerance = start(target, dtype, loss), TOLERANCE[dtype]
    options = {"lr": (1.0, 1.0), "weight_decay": (0.0, 0.0)} | options
    told = options | (misread or {})
    groups = [{"params": p} for p in params]
    for name in ("lr", "weight_decay"):
        for group, value in zip(groups, options.pop(name), strict=True):
            group[name] = value
        told[name] = torch.tensor(told[name], dtype=torch.float64).repeat_interleave(SIZES)
    optimizer = target.adacubic(groups, kappa_easy=tolerance / 1000, **options)
    oracle = AdaCubicOracle(flat(params), eps=torch.finfo(dtype).eps, **told)

    for k in range(steps):
        before, oracle_before, probes = flat(params), oracle.x, []
        optimizer.step(partial(observed, partial(loss, k=k), params, probes))
        oracle.step(partial(loss, k=k), probes)

        last, state = optimizer.last_step, [optimizer.state[p] for p in params]
        assert last.accepted == oracle.accepted, k
        # The error is relative, so a rejected step must give back every bit.
        assert relative_error([flat(params) - before], [oracle.x - oracle_before]) < tolerance, k
        hessian = flat(entry["hessian"] for entry in state) + told["weight_decay"]
        assert relative_error([hessian], [oracle.H]) < tolerance, k
        for name in ("loss", "ratio", "radius", "nu"):
            expected = pytest.approx(getattr(oracle, name), rel=tolerance, abs=0)
            assert getattr(last, name).item() == expected, (k, name)
        assert state[0]["xi"].item() == pytest.approx(oracle.xi, rel=tolerance, abs=0), k
    return oracle.events


EVERY_OPTION = {
    "lr": (0.7, 0.4), "weight_decay": (0.3, 0.05), "hutchinson_iters": 2, "hessian_every": 2,
    "hessian_beta": 0.6, "eta1": 0.2, "eta2": 0.6, "alpha1": 4.0, "alpha2": 0.1, "xi0": 2.0,
}  # fmt: skip
CASES = {
    "defaults": (network, 8, {}, {"grown", "kept", "rejected", "boundary"}),
    "every option": (network, 8, EVERY_OPTION, {"grown", "kept", "rejected"}),
    "bounded": (network, 4, {"xi0": 4.0, "xi_min": 2.0, "xi_max": 4.0}, {"floor"}),
    "convex": (convex, 4, {"xi0": 10.0, "xi_max": 20.0}, {"boundary", "interior", "cap"}),
    "saddle": (saddle, 3, {"xi0": 8.0, "weight_decay": (0.0, 0.5)}, {"hard", "grown"}),
}


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_whole_steps(target, case, dtype):
    *run, branches = CASES[case]
    assert check(target, dtype, *run) >= branches


@pytest.mark.parametrize(
    "misread",
    [
        {"lr": (0.7, 0.401)},
        {"weight_decay": (0.3, 0.051)},
        {"hutchinson_iters": 1},
        {"hessian_every": 1},
        {"hessian_beta": 0.601},
        {"eta1": -10.0},
        {"eta2": 10.0},
        {"alpha1": 4.01},
        {"alpha2": 0.101},
    ],
    ids=str,
)
def test_another_algorithm_fails(misread):
    with pytest.raises(AssertionError):
        check(CPU, torch.float32, *CASES["every option"][:3], misread)
