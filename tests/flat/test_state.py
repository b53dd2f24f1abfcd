"""State follows whatever is done to the model and the optimizer, and is freed with them."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from adacn_cuda import AdaCN, AdaCubic
from tests.support.helpers import (
    assert_near,
    assert_same,
    build,
    descend,
    snapshot,
)

SHAPES = [(6, 5), (7,), (2, 16500)]


def replace_data(model, optimizer):
    for p in model.parameters():
        p.data = p.data.clone()


def replace_state(model, optimizer):
    for entry in optimizer.state.values():
        for key, value in entry.items():
            entry[key] = value.cpu().clone()


@pytest.mark.parametrize(
    "disturb",
    [
        replace_data,
        replace_state,
        lambda model, _: model.double().float(),
        lambda model, _: model.cpu().to(next(model.parameters()).device),
        lambda model, _: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda _, optimizer: setattr(optimizer, "param_groups", [dict(optimizer.param_groups[0])]),
    ],
)
def test_nothing_goes_stale(fast, either, disturb):
    results = []
    for disturbed in (False, True):
        model = nn.ParameterList(fast.params([(4, 3), (5,)]))
        optimizer = build(either, fast, model.parameters())
        for k in range(3):
            descend(optimizer, [k])
            if disturbed:
                disturb(model, optimizer)
                model.to(fast.device)
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_a_model_converted_or_materialized_after_construction(fast, either):
    with torch.device("meta"):
        model = nn.Linear(3, 4)
    optimizer = (AdaCubic if "adacubic" in either else AdaCN)(model.parameters())
    values = fast.params([(4, 3), (4,)])
    for p, value in zip(model.parameters(), values, strict=True):
        torch.utils.swap_tensors(p, nn.Parameter(value.detach().clone()))
    twin = type(optimizer)(values)
    for each in (optimizer, twin):
        descend(each, range(2))
    model.double()
    descend(optimizer, [2])
    descend(twin, [2])
    assert_near(snapshot(optimizer), snapshot(twin), 1e-5)
    assert all(value.dtype == torch.float64 for value in optimizer.state[model.bias].values())


def test_edits_to_groups_and_state_take_effect(fast, either):
    (p,) = fast.params([(4, 3)])
    optimizer = build(either, fast, [p])
    descend(optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 0.0
    (q,) = copy.deepcopy([p])
    descend(optimizer, [2])
    assert torch.equal(p, q)
    fresh = build(either, fast, [q])
    optimizer.param_groups[0]["lr"] = fresh.param_groups[0]["lr"]
    optimizer.state.clear()
    for each in (optimizer, fresh):
        descend(each, range(2))
    assert_same(snapshot(optimizer), snapshot(fresh))


def test_a_resized_parameter_needs_its_state_dropped(fast, either):
    (p,) = fast.params([(4, 3)])
    optimizer = build(either, fast, [p])
    p.data = p.new_ones(5, 3)
    with pytest.raises(ValueError, match=r"del optimizer.state\[p\]"):
        optimizer.step(lambda: p.sum())
    del optimizer.state[p]
    descend(optimizer, [0])
    assert p.ne(1).all()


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
