"""AdaCubic's estimate, verdict and radius."""

import math

import pytest
import torch

from tests.support.helpers import (
    REFERENCE,
    assert_near,
    assert_same,
    bowl,
    descend,
    noise,
    snapshot,
)

SHAPES = [(), (9,), (4, 3, 2, 2), (3, 1400)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hutchinson_iters": 3, "average_conv_kernel": True},
        {"hessian_every": 3, "hessian_beta": 0.8},
    ],
    ids=["defaults", "averaged", "lazy"],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_kernels_follow_the_reference(kernels, options, dtype, tolerance):
    results = []
    for target in (kernels, REFERENCE):
        params = target.params(SHAPES, dtype)
        params[2].data = params[2].data.to(memory_format=torch.channels_last)
        groups = [{"params": params[:2], "weight_decay": 0.3}, {"params": params[2:], "lr": 0.7}]
        optimizer = target.adacubic(groups, kappa_easy=tolerance / 1000, **options)
        descend(optimizer, range(4 if kernels.interpreted else 12))
        results.append(snapshot(optimizer))
    assert_near(*results, tolerance)


def test_the_estimate_is_exact_on_a_separable_function(target):
    params = target.params(SHAPES, torch.float64)
    expected = [-p.detach().sin() + 12 * p.detach() ** 2 for p in params]
    optimizer = target.adacubic(params, weight_decay=0.5)
    optimizer.step(lambda: sum((p.sin() + p**4).sum() for p in params))
    for p, diagonal in zip(params, expected, strict=True):
        torch.testing.assert_close(optimizer.state[p]["hessian"], diagonal, rtol=1e-12, atol=1e-12)


def test_smoothing_is_a_bias_corrected_average_of_every_nth_estimate(target):
    (x,) = target.params([(3,)], torch.float64)
    optimizer = target.adacubic([x], hessian_every=2, hessian_beta=0.5)
    seen = []
    for curvature in (4, 100, 10, 100):
        optimizer.step(lambda c=curvature: c * x.square().sum() / 2)
        seen.append(optimizer.state[x]["hessian"][0].item())
    assert seen == pytest.approx([4, 4, (4 + 2 * 10) / 3, (4 + 2 * 10) / 3])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_kernel_averaging(target, layout):
    (x,) = target.params([(30, 17, 3, 3)], torch.float64)
    x.data = x.data.to(memory_format=layout)
    h = noise(x, 1)
    optimizer = target.adacubic([x], average_conv_kernel=True)
    optimizer.step(lambda: (h * x * x).sum() / 2)
    expected = h.mean((2, 3), keepdim=True).expand_as(h)
    torch.testing.assert_close(optimizer.state[x]["hessian"], expected)


def scripted(target, ratio, **options):
    """One step on -x from 0 with radius 2, whose trial loss gives this ratio."""
    x = torch.zeros(1, dtype=torch.float64, device=target.device, requires_grad=True)
    optimizer = target.adacubic([x], **{"xi0": 8.0} | options)
    predicted = 2 - 0.5 * 8 / 6  # lam = 1/2, so nu = 1/2
    losses = iter([lambda: -x.sum(), lambda: x.sum() * 0 - ratio * predicted])
    optimizer.step(lambda: next(losses)())
    return x.item(), optimizer.state[x]["xi"].item(), optimizer.last_step


@pytest.mark.parametrize(
    ("ratio", "options", "x", "xi"),
    [
        (0.8, {}, 2, 20),
        (0.8, {"xi_max": 10.0}, 2, 10),
        (0.8, {"lr": 0.25}, 0.5, 20),
        (0.7, {}, 2, 8),
        (0.06, {}, 2, 8),
        (0.04, {}, 0, 2),
        (0.04, {"xi_min": 3.0}, 0, 3),
        (-5, {}, 0, 2),
        (math.nan, {}, 0, 2),
        (math.inf, {}, 0, 2),
        (-math.inf, {}, 0, 2),
    ],
)
def test_each_verdict(target, ratio, options, x, xi):
    *result, last = scripted(target, ratio, **options)
    assert result == pytest.approx([x, xi])
    assert (last.loss, last.accepted) == (0, x != 0)
    assert [last.ratio.item(), last.radius.item(), last.nu.item()] == pytest.approx(
        [ratio, 2, 0.5], nan_ok=True
    )


def test_a_short_successful_step_does_not_shrink_the_region(target):
    (x,) = target.params([(1,)], torch.float64)
    optimizer = target.adacubic([x], xi0=500.0)
    optimizer.step(lambda: x.square().sum())
    assert x.item() == pytest.approx(0, abs=1e-12) and optimizer.state[x]["xi"] == 500


def test_weight_decay_equals_a_penalty_in_the_loss(target):
    runs = []
    for decay, penalty in ((0.7, 0), (0, 0.7)):
        params = target.params(SHAPES[:3], torch.float64)
        optimizer = target.adacubic(params, weight_decay=decay, kappa_easy=1e-10)
        for k in range(3):
            bare = bowl(params, k)
            loss = optimizer.step(
                lambda: bowl(params, k) + penalty / 2 * sum(p.square().sum() for p in params).cpu()  # noqa: B023
            )
            assert penalty or loss.item() == bare.item()
        runs.append([*params, optimizer.last_step.ratio])
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum() * 0 + math.nan,
        lambda x: (x - x.detach()).abs().sqrt().sum(),
    ],
    ids=["loss", "gradient"],
)
def test_a_non_finite_start_changes_nothing_and_warns_later(target, fault):
    (x,) = target.params([(5,)])
    optimizer = target.adacubic([x], hessian_beta=0.5)
    descend(optimizer, [0])
    (before,) = snapshot(optimizer)
    optimizer.step(lambda: fault(x))
    assert_same(snapshot(optimizer), [before | {k: before[k] + 1 for k in ("step", "skipped")}])
    assert optimizer.skipped == 1 and not optimizer.last_step.accepted
    with pytest.warns(RuntimeWarning, match="skipped 1 steps"):
        for k in range(1 if target.device == "cpu" else 20):
            descend(optimizer, [k])


@pytest.mark.parametrize(
    "fault", [torch.norm, lambda x: (x * 1e30).square().sum()], ids=["nan", "inf"]
)
def test_non_finite_curvature_counts_as_none(target, fault):
    x, y = target.params([(5,), (3,)])
    start, optimizer = x.detach().clone(), target.adacubic([x, y], xi0=1e-6)
    optimizer.step(lambda: fault(x - x.detach()).clamp(max=1) + 1e6 * x.sum() + y.square().sum())
    assert optimizer.skipped == 0 and optimizer.last_step.accepted and (x < start).all()
    assert not optimizer.state[x]["hessian"].any() and optimizer.state[y]["hessian"].eq(2).all()


def test_a_stall_resets_the_radius_and_lets_the_loss_rise_a_little(target):
    (x,) = target.params([(5,)], torch.float64)
    optimizer = target.adacubic([x])

    def step(rise):
        rises = iter([0, rise])
        optimizer.step(lambda: (x - x.detach()).sum() * 1e-3 + 1 + next(rises))
        return bool(optimizer.last_step.accepted)

    assert not step(0.01) and optimizer.state[x]["xi"] < 0.05
    optimizer.state[x]["xi"].fill_(1e-13)
    assert not step(0.01) and optimizer.state[x]["xi"] == 0.05
    assert step(0.01) and not step(0.04)
    optimizer.state[x]["xi"].fill_(1e-13)
    assert not step(0.04) and step(0.04)  # a second stall doubles the share


def test_a_zero_gradient_batch_keeps_the_radius(target):
    (x,) = target.params([(5,)])
    start, optimizer, offsets = x.detach().clone(), target.adacubic([x]), iter([0, 0, 1, 2])
    for _ in range(2):  # the second time, the loss even rises by itself
        optimizer.step(lambda: x.sum() * 0 + next(offsets))
    assert optimizer.state[x]["xi"] == 0.05 and torch.equal(x, start)


def test_a_saddle_is_escaped(target):
    x = torch.zeros(2, device=target.device, requires_grad=True)
    optimizer = target.adacubic([x])
    for _ in range(8):
        optimizer.step(lambda: x[0] ** 2 + (x[1] ** 2 - 1) ** 2)
    assert x.abs().tolist() == pytest.approx([0, 1], abs=1e-3)


def test_the_scale_of_the_loss_does_not_matter(target):
    paths = []
    for scale in (1, 1e-8, 1e8):
        params = target.params(SHAPES[:3], torch.float64)
        optimizer = target.adacubic(params)
        for k in range(3 if target.interpreted else 10):
            optimizer.step(lambda: bowl(params, k) * scale)  # noqa: B023
        paths.append(params)
    torch.testing.assert_close(paths[1:], paths[:1] * 2, rtol=1e-9, atol=1e-9)
