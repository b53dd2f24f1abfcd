"""What `torch.optim` promises, and the loops that people write around it."""

import copy
import gc
import math
import weakref

import pytest
import torch
from helpers import SCOPES, assert_same, bowl, build, descend, params_of, snapshot
from torch import nn
from torch.optim import lr_scheduler

from adacn_cuda import AdaCN, RhoScheduler

SHAPES = [(6, 5), (7,), (2, 16500)]


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("explicit", [False, True], ids=["implicit", "explicit"])
def test_grad_scaler(target, scope, explicit):
    plain, scaled = (
        target.adacn(target.params(SHAPES[:2]), scope=scope, weight_decay=0.1, max_grad_norm=3.0)
        for _ in range(2)
    )
    scaler = torch.amp.GradScaler(target.device, init_scale=1024.0)
    for k in range(4):
        params, overflow = params_of(scaled), k == 2
        scaled.zero_grad()
        scaler.scale(bowl(params, k).to(target.device)).backward()
        if overflow:
            params[0].grad[0, 0] = math.inf
        else:
            descend(plain, [k])
        if explicit:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        assert_same(snapshot(scaled), snapshot(plain))
    assert scaler.get_scale() == 512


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


@pytest.mark.parametrize("rho", [lambda: 5.0, lambda: torch.tensor(5.0, dtype=torch.float64)])
def test_rho_scheduler(fast, rho):
    def make():
        groups = [{"params": p} for p in fast.params(SHAPES[:2])]
        return RhoScheduler(fast.adacn(groups, rho=rho()), total_epochs=3)

    first, second, seen = make(), make(), []
    for _ in range(4):
        seen += first.get_last_rho()
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        second.load_state_dict(first.state_dict())
        assert second.get_last_rho() == first.get_last_rho()
        first.step()
    assert seen == pytest.approx([value for value in (4.05, 4.5, 5, 5) for _ in range(2)])
    assert RhoScheduler(fast.adacn(fast.params([()]))).get_last_rho() == [5 * 0.9**199]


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


def test_state_may_hold_the_users_own_keys_and_plain_numbers(fast, either):
    source, fresh = (build(either, fast, fast.params(SHAPES[:2])) for _ in range(2))
    source.state["done"] = False
    descend(source, [0])
    saved = source.state_dict()
    for entry in (saved["state"][0], saved["state"][1]):
        entry |= {key: value.item() for key, value in entry.items() if value.ndim == 0}
    before = copy.deepcopy(saved)
    fresh.load_state_dict(saved)
    assert fresh.state["done"] is False
    assert_same(fresh.state_dict()["state"], source.state_dict()["state"])
    assert_same(saved["state"], before["state"])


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


def test_frozen_parameters_may_be_anything_and_meta_ones_cannot_step():
    AdaCN([torch.ones(2, dtype=torch.int8), torch.ones(2)]).step()
    p = torch.ones(2, device="meta")
    p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match="materialize"):
        AdaCN([p]).step()


def test_adacn_runs_its_closure_with_grad_enabled_and_returns_the_result(fast):
    (p,) = fast.params([(3,)])
    start, optimizer = p.detach().clone(), fast.adacn([p], lr=1.0)
    assert optimizer.step() is None and optimizer.state[p]["step"] == 0
    with torch.no_grad():
        assert optimizer.step(lambda: p.sum().backward() or "loss") == "loss"
    torch.testing.assert_close(p, start - 1)


def test_a_plain_tensor_with_a_gradient_steps_even_in_inference_mode(fast):
    p = torch.zeros(3, device=fast.device)
    optimizer = fast.adacn([p], lr=1.0, rho=0.0)
    p.grad = torch.ones_like(p)
    with torch.inference_mode():
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert p.tolist() == pytest.approx([-2] * 3)


def test_a_float32_gradient_for_a_bfloat16_weight(fast):
    p = torch.zeros(3, dtype=torch.bfloat16, device=fast.device, requires_grad=True)
    p.grad_dtype = torch.float32
    p.grad = torch.full((3,), 2.0, device=fast.device)
    fast.adacn([p], lr=1.0, betas=(0.0, 0.0)).step()
    assert p.tolist() == [-2] * 3


@pytest.mark.parametrize("scope", SCOPES[:2])
def test_stepping_in_the_backward_pass_equals_the_ordinary_step(target, scope):
    def make():
        params = target.params(SHAPES)
        params[1].data = params[1].data.bfloat16()
        groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.1}]
        return target.adacn(groups, scope=scope)

    ordinary, eager = make(), make()
    handle = eager.step_in_backward()
    for k in range(4):
        if k == 1:
            params_of(eager)[0].data = params_of(eager)[0].data.clone()
        if k == 2:
            eager.load_state_dict(ordinary.state_dict())
        if k == 3:
            handle.remove()
        descend(ordinary, [k])
        bowl(params_of(eager), k).backward()
        assert [p.grad is None for p in params_of(eager)] == [k < 3] * 3
        eager.step()
        assert_same(snapshot(eager), snapshot(ordinary))


def test_switching_to_the_backward_pass_in_mid_run_keeps_the_state(fast):
    optimizer = fast.adacn(fast.params(SHAPES))
    descend(optimizer, range(2))
    before = snapshot(optimizer)
    optimizer.step_in_backward()
    assert_same(snapshot(optimizer), before)


def test_stepping_in_the_backward_pass_refuses_what_needs_every_gradient(fast):
    for options in ({"scope": "global"}, {"max_grad_norm": 1.0}):
        with pytest.raises(ValueError, match="every gradient"):
            fast.adacn(fast.params(SHAPES[:1]), **options).step_in_backward()
    optimizer, scaler = fast.adacn(fast.params(SHAPES[:1])), torch.amp.GradScaler(fast.device)
    optimizer.step_in_backward()
    (param,), before = params_of(optimizer), snapshot(optimizer)
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.scale(param.sum()).backward()
    assert_same(snapshot(optimizer), before)

    scaler = torch.amp.GradScaler(fast.device, enabled=False)
    scaler.scale(param.sum()).backward()
    assert optimizer.state[param]["step"] == 1

    late = torch.amp.GradScaler(fast.device)  # only step() can notice one that comes later
    late.scale(param.sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        late.step(optimizer)


def test_everything_is_freed_without_the_garbage_collector(target, either):
    build(either, target, target.params([(1,)]))  # torch's first optimizer imports much
    gc.disable()
    try:
        params = target.params(SHAPES[:2])
        optimizer = build(either, target, params)
        if either == "row":
            optimizer.step_in_backward()
        descend(optimizer, range(2))
        alive = [weakref.ref(thing) for thing in (optimizer, *optimizer._buckets, *params)]
        del optimizer, params
        assert [ref() for ref in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_adacn_does_not_hold_on_to_gradients(target):
    (p,) = target.params([(3,)])
    optimizer = target.adacn([p])
    descend(optimizer, [0])
    grad = weakref.ref(p.grad)
    optimizer.zero_grad()
    assert grad() is None
