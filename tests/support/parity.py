"""A run of AdaCN beside its oracle."""

import math

import torch

from tests.support.algorithm1 import Algorithm1
from tests.support.helpers import (
    noise,
    relative_error,
)
from tests.support.relative_adacn import RelativeAdaCN

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4}


def check_against_algorithm1(target, scope, dtype, shapes, steps, max_grad_norm=None, **faults):
    """`scope` may also be "relative", for rows in relative units. `faults` go to that oracle."""
    relative = scope == "relative"
    params = target.params(shapes, dtype)
    # Relative steps are small shares of the weights, or of 0.02. float32 shows them only near 0.
    size = 1e-4 if relative and dtype == torch.float32 else 1
    for p in params:
        p.data *= size
    half = len(params) // 2
    optimizer = target.adacn(
        [
            {"params": params[:half], "weight_decay": 0.05, "maximize": True},
            {"params": params[half:], "weight_decay": 0.02, "decoupled_weight_decay": True},
        ],
        scope="row" if relative else scope,
        units="relative" if relative else "absolute",
        decoupled_weight_decay=False,
        max_grad_norm=max_grad_norm,
    )
    groups = [optimizer.param_groups[i >= half] for i in range(len(params))]
    oracle = RelativeAdaCN(params, **faults) if relative else Algorithm1(params, scope)
    for k in range(steps):
        for j, group in enumerate(optimizer.param_groups):
            group["lr"] = 0.1 + 0.05 * math.sin(k / 7 + j)
            group["rho"] = 20 + 10 * math.cos(k / 5)
            group["rho"] /= 10 if relative else 1
            group["betas"] = (0.7 + 0.1 * math.sin(k / 3), 0.99 - 0.01 * j)
            group["theta"] = 0.5 + 0.1 * (k % 3)
            group["eps"] = 1e-4 * (1 + k % 2)
        before, oracle_before = [p.detach().double().clone() for p in params], list(oracle.x)
        for i, p in enumerate(params):
            g = 3 * oracle.x[i] + noise(oracle.x[i], 1000 * k + i)
            g = g * 30 if relative and (k + i) % 7 == 2 else g  # a spike
            p.grad = None if (k + i) % 11 == 10 else (-g if i < half else g).to(p)
        oracle.step([p.grad for p in params], groups, max_grad_norm)
        optimizer.step()

        updates = [p.detach().double() - x for p, x in zip(params, before, strict=True)]
        expected = [new - old for new, old in zip(oracle.x, oracle_before, strict=True)]
        assert relative_error(updates, expected) < TOLERANCE[dtype], k
    for key, expected in {
        "exp_avg": oracle.m,
        "exp_avg_sq": oracle.V,
        "curvature": oracle.B,
    }.items():
        actual = [optimizer.state[p][key] for p in params]
        assert relative_error(actual, expected) < TOLERANCE[dtype], key
    assert [optimizer.state[p]["step"].item() for p in params] == oracle.k
    assert relative_error(params, oracle.x) < TOLERANCE[dtype]
    assert oracle.above_theta and oracle.shifted, "this case is only momentum SGD"
