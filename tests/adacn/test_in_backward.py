"""Stepping in the backward pass."""

import pytest
import torch

from tests.support.helpers import SCOPES, assert_same, bowl, descend, params_of, snapshot

SHAPES = [(6, 5), (7,), (2, 16500)]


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
