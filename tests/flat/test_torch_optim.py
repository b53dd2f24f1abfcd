"""What `torch.optim` promises, and the loops that people write around it."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from adacn_cuda import AdaCN
from tests.support.helpers import assert_same, build, descend, params_of, snapshot

SHAPES = [(6, 5), (7,), (2, 16500)]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.StepLR(o, 2, 0.5),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
        lambda o: lr_scheduler.OneCycleLR(o, 0.3, 8, cycle_momentum=isinstance(o, AdaCN)),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.1), lr_scheduler.ExponentialLR(o, 0.5)], [2]
        ),
    ],
)
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.filterwarnings("error")
def test_schedulers_equal_setting_values_by_hand(fast, either, make, as_tensor):
    lr = torch.tensor(0.1, dtype=torch.float64, device=fast.device) if as_tensor else 0.1
    scheduled, manual = (build(either, fast, fast.params(SHAPES[:2]), lr=v) for v in (lr, 0.1))
    scheduler, rates = make(scheduled), set()
    for k in range(6):
        group = scheduled.param_groups[0]
        manual.param_groups[0] |= {key: group[key] for key in group.keys() & {"betas"}}
        rates.add(manual.param_groups[0].update(lr=float(group["lr"])) or float(group["lr"]))
        descend(scheduled, [k])
        descend(manual, [k])
        scheduler.step()
    assert_same(snapshot(scheduled), snapshot(manual))
    assert len(rates) > 2


def test_step_inside_a_compiled_function(fast, either):
    compiled, eager = (build(either, fast, fast.params(SHAPES[:2])) for _ in range(2))

    def train(optimizer):
        closure = lambda: sum(p.cosh().sum() for p in params_of(optimizer))  # noqa: E731
        if either == "row":
            optimizer.zero_grad()
            closure().backward()
        return optimizer.step(closure) * 2

    for _ in range(3):
        assert torch.compile(train, backend="eager")(compiled) == train(eager)
    assert_same(snapshot(compiled), snapshot(eager))


def test_hooks(fast, either):
    optimizer, calls = build(either, fast, fast.params(SHAPES[:2])), []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{name}_{when}_hook")
            register(lambda *_, label=f"{when} {name}": calls.append(label))
    descend(optimizer, [0])
    saved = optimizer.state_dict()
    other = copy.deepcopy(saved)
    other["state"][0]["step"].fill_(41)
    optimizer.register_load_state_dict_pre_hook(lambda *_: other)
    optimizer.register_load_state_dict_post_hook(
        lambda o: calls.append(o.state[params_of(o)[0]]["step"].item())
    )
    optimizer.load_state_dict(saved)
    names = ("step", "state_dict", "load_state_dict")
    assert calls == [*(f"{when} {name}" for name in names for when in ("pre", "post")), 41]


def test_named_parameters_and_extra_state_survive_a_checkpoint(fast, either):
    model = nn.Linear(2, 2, device=fast.device)
    named, plain = (build(either, fast, p) for p in (model.named_parameters(), model.parameters()))
    named.state[model.bias]["average"] = torch.ones(2)
    plain.load_state_dict(named.state_dict())
    assert plain.param_groups[0]["param_names"] == ["weight", "bias"]
    assert plain.state[model.bias]["average"].tolist() == [1, 1]
    assert type(plain).__name__ in repr(plain) and "lr: " in repr(plain)


def test_torchs_default_dtype_and_device_play_no_part(target, either):
    def run():
        optimizer = build(either, target, params)
        params[0].grad = torch.ones_like(params[0])
        optimizer.step(lambda: params[0].cosh().sum())
        return optimizer

    params = target.params(SHAPES[:1])
    expected = snapshot(run())
    params = target.params(SHAPES[:1])
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            optimizer = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(snapshot(optimizer), expected)
