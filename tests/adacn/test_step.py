"""What AdaCN's step takes, returns, holds on to and warns about."""

import math
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.helpers import (
    descend,
)


def test_adacn_runs_its_closure_with_grad_enabled_and_returns_the_result(fast):
    (p,) = fast.params([(3,)])
    start, optimizer = p.detach().clone(), fast.adacn([p], units="absolute", lr=1.0)
    assert optimizer.step() is None and optimizer.state[p]["step"] == 0
    with torch.no_grad():
        assert optimizer.step(lambda: p.sum().backward() or "loss") == "loss"
    torch.testing.assert_close(p, start - 1)


def test_a_plain_tensor_with_a_gradient_steps_even_in_inference_mode(fast):
    p = torch.zeros(3, device=fast.device)
    optimizer = fast.adacn([p], units="absolute", lr=1.0, rho=0.0)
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
    fast.adacn([p], units="absolute", lr=1.0, betas=(0.0, 0.0)).step()
    assert p.tolist() == [-2] * 3


def test_adacn_does_not_hold_on_to_gradients(target):
    (p,) = target.params([(3,)])
    optimizer = target.adacn([p])
    descend(optimizer, [0])
    grad = weakref.ref(p.grad)
    optimizer.zero_grad()
    assert grad() is None


def test_a_later_step_warns_about_skips_and_does_not_nag(fast):
    (p,) = fast.params([(3,)])
    p.grad = torch.full_like(p, math.nan)
    optimizer = fast.adacn([p])
    with pytest.warns(RuntimeWarning, match="AdaCN has skipped") as caught:
        for _ in range(100):
            optimizer.step()
            p.sum().item()
    assert 2 <= len(caught) <= 7 and optimizer.skipped == 100


def test_adacn_runs_no_torch_operation_per_tensor(fast):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    counts = []
    for tensors in (1, 100):
        params = fast.params([(3, 4)] * tensors)
        optimizer = fast.adacn(params, max_grad_norm=1.0)
        torch.stack(params).cosh().sum().backward()
        with Count() as count:
            optimizer.step()
        counts.append(count.calls)
    assert counts[0] == counts[1]
