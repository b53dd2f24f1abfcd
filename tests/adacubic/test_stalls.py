"""A run goes on, or says why it does not."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import assert_same, snapshot
from tests.support.models import mlp, regression

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("inside", [0, 1, 3], ids=["nothing", "the head", "the criterion"])
def test_a_forward_pass_outside_the_closure_is_refused(fast, inside):
    model, (x, y) = mlp(fast.device), regression(fast.device)
    optimizer = fast.adacubic(model.parameters())
    before, hidden = [entry["x"] for entry in snapshot(optimizer)], model[:2](x)
    output = model[2](hidden)
    loss = F.mse_loss(output, y)
    closures = {
        0: lambda: loss,
        1: lambda: F.mse_loss(model[2](hidden), y),
        3: lambda: F.mse_loss(output, y),
    }
    with pytest.raises(RuntimeError, match="computed from the weights outside it"):
        optimizer.step(closures[inside])
    assert_same([entry["x"] for entry in snapshot(optimizer)], before)


def test_views_targets_and_other_models_may_come_from_outside(fast):
    model, other, (x, _) = mlp(fast.device), mlp(fast.device), regression(fast.device)
    view, old, theirs = model[0].weight.t(), model(x), other(x)
    optimizer = fast.adacubic(model.parameters(), xi0=1e-6)
    optimizer.step(lambda: F.mse_loss(model[1:](x @ view) + theirs, old.detach()))
    assert optimizer.last_step.accepted


def test_runs_that_differ_in_more_than_the_weights_are_named(fast):
    model, (x, y), own = mlp(fast.device), regression(fast.device), torch.Generator().manual_seed(0)
    optimizer = fast.adacubic(model.parameters())
    with pytest.warns(RuntimeWarning, match="stalled.*differ only in the weights"):
        for _ in range(500):
            optimizer.step(lambda: F.mse_loss(model(x), y) + torch.rand((), generator=own))


def routed(device):
    experts = [nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(4)]
    model, (x, y) = nn.ModuleList([nn.Linear(8, 4), *experts]).to(device), regression(device)

    def loss():
        weight, choice = model[0](x).softmax(-1).max(-1, keepdim=True)
        return F.mse_loss(torch.cat([e(x) for e in experts], 1).gather(1, choice) * weight, y)

    return model, loss


def kinked(device):
    model, (x, y) = mlp(device), regression(device)
    return model, lambda: F.l1_loss(model(x), y)


@pytest.mark.parametrize("task", [routed, kinked])
def test_a_loss_that_is_not_smooth_goes_on_falling_after_it_stalls(fast, task):
    model, loss = task(fast.device)
    optimizer = fast.adacubic(model.parameters())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(1000):
            stalled = optimizer.last_step.loss if optimizer.last_step else None
            optimizer.step(loss)
            if said:
                break
        assert "not smooth" in str(said[0].message)
        assert min(optimizer.step(loss) for _ in range(300)) < 0.9 * stalled


def test_a_norm_penalty_at_zero_trains(fast):
    model, (x, y) = nn.Linear(8, 1, device=fast.device), regression(fast.device)
    nn.init.zeros_(model.weight)
    optimizer = fast.adacubic(model.parameters())
    penalized = lambda: F.mse_loss(model(x), y) + 0.01 * model.weight.norm()  # noqa: E731
    losses = [optimizer.step(penalized) for _ in range(20)]
    assert optimizer.skipped == 0 and losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("floor", [0, 1e-3, 1])
def test_converging_is_not_stalling(fast, floor):
    matrix = torch.randn(30, 10, dtype=torch.float64, device=fast.device) + 0.5
    p = torch.zeros_like(matrix[0], requires_grad=True)
    optimizer = fast.adacubic([p])
    for _ in range(400):
        optimizer.step(lambda: floor + (matrix @ (p - 1)).square().mean())
    assert optimizer.last_step.radius < 1e-4 and (p - 1).abs().max() < 1e-4
