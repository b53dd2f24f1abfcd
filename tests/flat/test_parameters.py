"""Parameters that are many, tied, thawed or added, and those that are refused."""

import pytest
import torch
from torch import nn

from adacn_cuda import AdaCN, AdaCubic
from tests.support.helpers import (
    CPU,
    assert_near,
    assert_same,
    build,
    descend,
    relative_error,
    snapshot,
)


def test_ten_thousand_tensors(fast, either):
    many, (one,) = fast.params([(3,)] * 10_000, torch.float64), fast.params([(1,)], torch.float64)
    for p in many:
        p.data += p.sign()  # so that relative units give each tensor the same, greatest scale
    one.data = torch.stack(many).detach()
    for params in (many, [one]):
        optimizer = build(
            either, fast, params, **({"rho": 0.0, "units": "absolute"} if either == "row" else {})
        )
        for _ in range(2):
            closure = lambda: torch.stack(params).cosh().sum()  # noqa: B023, E731
            if either == "row":
                optimizer.zero_grad()
                closure().backward()
            optimizer.step(closure)
    assert relative_error(many, [one]) < 1e-10


def test_thawed_and_added_parameters_start_as_if_they_had_waited(target, kind):
    results = []
    for late in (False, True):
        first, thawed, added = params = target.params([(4, 3), (5,), (2, 2)])
        thawed.requires_grad_(not late)
        groups = [{"params": [first, thawed]}, {"params": [added], "lr": 0.05}]
        optimizer = build(kind, target, groups[:1] if late else groups)
        assert len(optimizer.state) == (1 if late else 3)
        descend(optimizer, range(2), [first])
        if late:
            thawed.requires_grad_()
            optimizer.add_param_group(groups[1])
        descend(optimizer, range(2), params)
        results.append(snapshot(optimizer))
    assert_near(*results, 1e-6)


def test_tied_weights_step_once(fast, either):
    (p,), (q,) = fast.params([(4, 3)]), fast.params([(4, 3)])
    with pytest.warns(UserWarning, match="duplicate"):
        tied = build(either, fast, [p, p])
    descend(tied, range(2), [p])
    tied.load_state_dict(tied.state_dict())
    descend(tied, [2], [p])
    descend(build(either, fast, [q]), range(3))
    assert torch.equal(p, q)


def test_overlapping_parameters_are_refused_but_interleaved_ones_work(fast, either):
    base = torch.randn(4, 6, device=fast.device)
    for parts in (
        [base, base],
        [base[:3], base[2:]],
        [base[:, :4], base[:, 3:]],
        [base[0].expand(2, 6)],
    ):
        with pytest.raises(ValueError, match="overlap"):
            build(either, fast, map(nn.Parameter, parts))
    params = [nn.Parameter(base[:, :3]), nn.Parameter(base[:, 3:])]
    copies = [nn.Parameter(p.detach().clone()) for p in params]
    optimizer = build(either, fast, params)
    descend(optimizer, range(2))
    descend(build(either, fast, copies), range(2))
    assert torch.equal(base, torch.cat(copies, 1))
    params[0].data = params[1].data
    with pytest.raises(ValueError, match="overlap"):
        descend(optimizer, [2])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("optimizer", [AdaCN, AdaCubic])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64, requires_grad=True), "view_as_real"),
        (lambda: torch.eye(2).to_sparse().requires_grad_(), "sparse"),
        (lambda: torch.ones(2).as_subclass(Subclass).requires_grad_(), "Subclass"),
        (lambda: nn.LazyLinear(2).weight, "run the model once"),
    ],
)
def test_odd_parameters_are_refused(optimizer, make, message):
    with pytest.raises(TypeError, match=message):
        optimizer([make()])
    working = optimizer(CPU.params([(2,)]))
    with pytest.raises(TypeError, match=message):
        working.add_param_group({"params": make()})
    descend(working, [0])


def test_a_sparse_gradient_is_refused_before_anything_changes(target, either):
    (dense,) = target.params([(3,)], torch.float64)
    embedding = nn.Embedding(5, 3, sparse=True, device=target.device)
    optimizer = build(either, target, [dense, embedding.weight])
    before = snapshot(optimizer)

    def closure():
        loss = (embedding(torch.tensor([1], device=target.device)) * dense).sum()
        return loss if "adacubic" in either else loss.backward()

    with pytest.raises(TypeError, match="sparse=False"):
        optimizer.step(closure)
    assert_same(snapshot(optimizer), before)


def test_backward_through_a_stale_graph_raises(target, either):
    (p,) = target.params([(4, 3)])
    stale = p.square().sum()
    descend(build(either, target, [p]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_frozen_parameters_may_be_anything_and_meta_ones_cannot_step():
    AdaCN([torch.ones(2, dtype=torch.int8), torch.ones(2)]).step()
    p = torch.ones(2, device="meta")
    p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match="materialize"):
        AdaCN([p]).step()
