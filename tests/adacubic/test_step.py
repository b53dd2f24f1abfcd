"""AdaCubic over many probes, many steps and several closures."""

import warnings
import weakref
from functools import partial

import torch
from torch import nn

from tests.support.helpers import (
    bowl,
    snapshot,
)

SHAPES = [(), (9,), (4, 3, 2, 2), (3, 1400)]


def test_the_estimate_converges_on_a_network(fast):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).to(fast.device).double()
    x = torch.randn(20, 3, dtype=torch.float64).to(fast.device)  # a GPU would draw other numbers
    names, params = zip(*model.named_parameters(), strict=True)

    def loss(flat):
        parts = flat.split([p.numel() for p in params])
        weights = {n: v.view_as(p) for n, v, p in zip(names, parts, params, strict=True)}
        return (torch.func.functional_call(model, weights, x) - 1).square().mean()

    exact = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(params).detach())
    variance = exact.square().sum() - exact.diag().square().sum()
    for probes in (10, 2000):
        optimizer = fast.adacubic(params, hutchinson_iters=probes, lr=0.0)
        optimizer.step(lambda: (model(x) - 1).square().mean())
        estimate = torch.cat([optimizer.state[p]["hessian"].flatten() for p in params])
        assert 0.3 < (estimate - exact.diag()).norm() / (variance / probes).sqrt() < 2


def test_rounding_noise_does_not_collapse_the_radius(fast, capfd):
    (x,) = fast.params([(50,)])
    optimizer = fast.adacubic([x])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(200):
            optimizer.step(lambda: 1000 + (x - 1 / 3).cosh().sum())
    assert optimizer.state[x]["xi"] >= 0.05
    assert capfd.readouterr() == ("", "")


def test_a_list_of_closures_is_their_sum_with_one_graph_alive_at_a_time(target):
    runs, graphs = [], []

    def part(params, k):
        assert not any(graph() for graph in graphs)
        hidden = params[0].sin()
        graphs.append(weakref.ref(hidden))
        return (hidden * hidden).sum().cpu() + bowl(params[k:], k)

    for together in (False, True):
        params = target.params(SHAPES[:3], torch.float64)
        optimizer = target.adacubic(params, hutchinson_iters=2, hessian_every=2, weight_decay=0.1)
        parts = [partial(part, params, k) for k in range(3)]
        whole = lambda: sum(graphs.clear() or part() for part in parts)  # noqa: B023, E731
        losses = [optimizer.step(whole if together else parts) for _ in range(3)]
        runs.append([losses, snapshot(optimizer)])
    torch.testing.assert_close(*runs, rtol=1e-10, atol=1e-10)
