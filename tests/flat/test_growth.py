"""Work grows linearly with the number of groups. It is counted in calls, not in seconds."""

import sys

import pytest
import torch

from adacn_cuda import AdaCN, AdaCubic
from tests.support.helpers import CPU, assert_same, descend, snapshot


def calls_of(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


def adding(params, cls=AdaCN):
    optimizer = cls(params[:1])
    return lambda: (
        [optimizer.add_param_group({"params": p}) for p in params[1:]],
        optimizer.backend,
    )


def in_backward(params):
    optimizer = AdaCN([{"params": p} for p in params])
    optimizer.step_in_backward()
    return lambda: (torch.stack(params).sum().backward(), optimizer.step())


@pytest.mark.parametrize("make", [adding, lambda params: adding(params, AdaCubic), in_backward])
def test_four_times_the_groups_take_four_times_the_work(make):
    few, many = (calls_of(make(CPU.params([(2, 2)] * count))) for count in (40, 160))
    assert many < 4.4 * few


def test_a_parameter_cannot_join_two_groups(either):
    first, second = CPU.params([(2,), (2,)])
    optimizer = (AdaCubic if "adacubic" in either else AdaCN)([first])
    optimizer.add_param_group({"params": second})
    descend(optimizer, [0])
    before = snapshot(optimizer)
    for param in (first, second):
        with pytest.raises(ValueError, match="more than one"):
            optimizer.add_param_group({"params": param})
    assert_same(snapshot(optimizer), before)
    optimizer.add_param_group(optimizer.param_groups.pop())
