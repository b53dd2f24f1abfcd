"""Relative units as the default, and the way back to the paper's."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from adacn_cuda import AdaCN
from tests.support.helpers import CPU, assert_near, assert_same, descend, noise, params_of, snapshot

SHAPES = [(6, 5), (7,)]


def options_of(optimizer):
    names = ("units", "scope", "lr", "betas", "eps", "decoupled_weight_decay")
    return [optimizer.param_groups[-1][name] for name in names]


def test_each_constructors_defaults():
    params, absolute = CPU.params(SHAPES), [0.2, (0.9, 0.999)]
    assert options_of(AdaCN(params)) == ["relative", "row", 1, (0.9, 0.99), 0.1, True]
    assert options_of(AdaCN(params, units="absolute")) == [
        "absolute",
        "row",
        *absolute,
        1e-6,
        False,
    ]
    for paper in (AdaCN.paper(params), AdaCN(params, scope="global", eps=1e-8)):
        assert options_of(paper) == ["absolute", "global", *absolute, 1e-8, False]
    assert "backend: cpu" in repr(AdaCN.paper(params, lr=0.4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "metric"}, "units must be one of"),
        ({"units": "relative", "scope": "tensor"}, "needs scope='row'"),
        ({"units": "absolute", "state_dtype": "float8_e4m3fn"}, "needs relative units"),
        ({"state_dtype": "int8"}, "state_dtype must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        AdaCN(CPU.params(SHAPES), **options)


def test_an_lr_meant_for_adamw_is_noticed():
    with pytest.warns(UserWarning, match="barely moves"):
        AdaCN(CPU.params(SHAPES), lr=1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        AdaCN(CPU.params(SHAPES), lr=0.02), AdaCN.paper(CPU.params(SHAPES), lr=1e-3)


def test_a_checkpoint_brings_its_units_to_later_groups_too():
    optimizer = AdaCN(CPU.params(SHAPES), eps=0.5)
    optimizer.load_state_dict(AdaCN(CPU.params(SHAPES), units="absolute").state_dict())
    optimizer.add_param_group({"params": CPU.params([(2,)])})
    assert options_of(optimizer) == ["absolute", "row", 0.2, (0.9, 0.999), 0.5, False]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_format_1_goes_on_with_its_run(tmp_path):
    old, new = (nn.ParameterList(CPU.params(SHAPES)) for _ in range(2))
    source, resumed = AdaCN(old.parameters(), units="absolute"), AdaCN(new.parameters())
    descend(source, range(3))
    saved = get_optimizer_state_dict(old, source)
    saved["param_groups"][0]["format_version"] = 1
    for holder in (saved["param_groups"][0], *saved["state"].values()):
        for key in ("units", "grad_rms", "weight_unit"):
            holder.pop(key, None)
    dcp.save(saved, checkpoint_id=tmp_path)
    loaded = get_optimizer_state_dict(new, resumed)
    dcp.load(
        loaded, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    set_optimizer_state_dict(new, resumed, loaded)
    new.load_state_dict(old.state_dict())
    for each in (source, resumed):
        descend(each, range(3, 6))
    assert_same(snapshot(resumed), snapshot(source))


def test_a_run_may_change_its_state_dtype(fast):
    wide = fast.adacn(fast.params(SHAPES))
    descend(wide, range(5))
    small = fast.adacn(copy.deepcopy(params_of(wide)), state_dtype="float8_e4m3fn")
    small.load_state_dict(wide.state_dict())
    assert_near(snapshot(small), snapshot(wide), 2**-3)  # half of the coarsest spacing
    wide.load_state_dict(small.state_dict())
    assert_near(snapshot(small), snapshot(wide), 0)


def regression(fast, steps, size=1.0, spike=None):
    """The loss over all the data, every 100 steps."""
    torch.manual_seed(0)
    x = torch.randn(1024, 8).to(fast.device)
    y = size * (2 + x[:, :1] * x[:, 1:2] + x[:, 2:3].sin())
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1)).to(fast.device)
    optimizer, losses = fast.adacn(model.parameters()), []
    for k in range(steps):
        if k % 100 == 0:
            losses.append(F.mse_loss(model(x), y).item())
        batch = torch.randint(1024, (64,))
        optimizer.zero_grad()
        (F.mse_loss(model(x[batch]), y[batch]) * (1e4 if k == spike else 1)).backward()
        optimizer.step()
    return losses


def test_the_defaults_train_on_raw_targets(fast):
    losses = regression(fast, 801, size=100.0)
    assert max(losses) == losses[0] and losses[-1] < losses[0] / 10


@pytest.mark.parametrize("spike", [0, 200])
def test_one_spike_does_not_cripple_the_run(fast, spike):
    at_step_200 = regression(fast, 201)[-1]
    assert regression(fast, 601, spike=spike)[-1] < at_step_200


def test_diagnostics(fast):
    params = fast.params([(4, 3), (100, 100)], torch.float64)
    optimizer = fast.adacn(params, units="absolute", lr=1.0, eps=1e18, betas=(0.9, 0.0))
    assert [float(value) for value in optimizer.diagnostics().values()] == [0, 0, 0]
    for k in range(2):
        before = [p.detach().clone() for p in params]
        for p in params:
            p.grad = noise(p, k) * 0.01  # the shift passes theta only in the large tensor
        params[0].grad[0, 0] = float("nan") if k else 0
        optimizer.step()
    found = optimizer.diagnostics()
    moves = torch.cat([(p - x).flatten() for p, x in zip(params, before, strict=True)])
    size = moves.norm() / nn.utils.parameters_to_vector(params).norm()
    assert found["curved_share"].item() == pytest.approx(10000 / 10012)
    assert found["step_size"].item() == pytest.approx(size.item()) and found["skipped"] == 1


def test_format_version_2_loads_and_carries_on(target):
    """The fixture has the weights and state after 3 steps, and the weights after 3 more."""
    fixture = torch.load(Path(__file__).parents[1] / "fixtures" / "adacn-v2.pt", weights_only=True)
    params = [p.to(target.device).requires_grad_() for p in fixture["weights"]]
    optimizer = target.adacn(params, units="absolute")
    optimizer.load_state_dict(fixture["optimizer"])
    descend(optimizer, range(3, 6))
    torch.testing.assert_close([p.detach().cpu() for p in params], fixture["later"])
