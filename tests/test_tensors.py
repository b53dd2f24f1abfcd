"""Any layout, shape and dtype; parameters that come, go and move; and what is refused."""

import copy
import math
import pickle

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    Target,
    assert_near,
    assert_same,
    bowl,
    build,
    descend,
    noise,
    relative_error,
    snapshot,
    through_a_file,
)
from torch import nn

from adacn_cuda import AdaCN, AdaCubic

LAYOUTS = {
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
    "sliced": lambda t: torch.stack([t, t], -1)[..., 1],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
}
SHAPE = (5, 4, 3, 2)


def test_any_parameter_layout(target, kind):
    results = []
    for arranged in (False, True):
        params = target.params([SHAPE] * len(LAYOUTS), torch.float64)
        if arranged:
            params = [
                nn.Parameter(f(p.detach())) for p, f in zip(params, LAYOUTS.values(), strict=True)
            ]
        optimizer = build(kind, target, params, weight_decay=0.1)
        descend(optimizer, range(3))
        results.append(snapshot(optimizer))
    assert_near(*results, 1e-10)


def test_any_gradient_layout(target):
    results, layouts = [], [*LAYOUTS.values(), lambda t: t[:1].expand(SHAPE)]
    for arranged in (False, True):
        params = target.params([SHAPE] * 2 * len(layouts))
        for p in params[len(layouts) :]:
            p.data = LAYOUTS["channels_last"](p.data)
        optimizer = target.adacn(params, state_dtype=torch.bfloat16)
        for k in range(3):
            for p, layout in zip(params, layouts * 2, strict=True):
                g = layout(noise(p, k).float())
                p.grad = g if arranged else torch.empty_like(p).copy_(g)
            optimizer.step()
        results.append(snapshot(optimizer))
    assert_near(*results, 1e-6 if target.backend == "triton" else 0)


def test_the_layout_may_change_between_steps_and_between_save_and_load(target, either):
    straight, edited, loaded = (
        build(either, target, target.params([SHAPE], torch.float64)) for _ in range(3)
    )
    descend(straight, range(4))
    descend(edited, range(2))
    ((p,), (q,)) = (optimizer.param_groups[0]["params"] for optimizer in (edited, loaded))
    saved = through_a_file(edited.state_dict())
    p.data, q.data = (LAYOUTS["channels_last"](p.data) for _ in range(2))
    loaded.load_state_dict(saved)
    for optimizer in (edited, loaded):
        descend(optimizer, range(2, 4))
        assert_near(snapshot(optimizer), snapshot(straight), 1e-10)


def test_any_shape(kernels, kind):
    shapes = [
        (0,),
        (),
        (1,),
        (0, 3),
        (3, 0),
        (7, 1),
        (2, 3, 4),
        (1, 1, 1, 1),
        (2, 3, 1, 2, 2),
        (0,),
    ]
    results = []
    for target in (kernels, REFERENCE):
        params = target.params(shapes, torch.float64)
        params[-2].data = params[-2].data.contiguous(memory_format=torch.channels_last_3d)
        optimizer = build(kind, target, [{"params": []}, {"params": params}, {"params": []}])
        descend(optimizer, range(3))
        results.append(snapshot(optimizer))
    assert_near(*results, 1e-5 if kind == "adacubic" else 1e-10)


def test_only_empty_tensors(target, kind):
    optimizer = build(kind, target, target.params([(0, 2)]))
    descend(optimizer, range(2))
    assert snapshot(optimizer)[0]["step"] == 2


def test_ten_thousand_tensors(fast, either):
    many, (one,) = fast.params([(3,)] * 10_000, torch.float64), fast.params([(1,)], torch.float64)
    one.data = torch.stack(many).detach()
    for params in (many, [one]):
        optimizer = build(either, fast, params, **({"rho": 0.0} if either == "row" else {}))
        for _ in range(2):
            closure = lambda: torch.stack(params).cosh().sum()  # noqa: B023, E731
            if either == "row":
                optimizer.zero_grad()
                closure().backward()
            optimizer.step(closure)
    assert relative_error(many, [one]) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**31 + 4096,), (2**19 + 1, 4096)], ids=["flat", "rows"])
def test_more_than_2_to_the_31_elements(fast, shape):
    p = torch.ones(shape, dtype=torch.bfloat16, device=fast.device, requires_grad=True)
    after = torch.ones(8, dtype=torch.bfloat16, device=fast.device, requires_grad=True)
    p.data.view(-1)[-4096:] = 4
    p.grad, after.grad = p.data, after.data  # saves 4 GB; each element is read before it is written
    optimizer = fast.adacn([p, after], lr=0.5, betas=(0.0, 0.0), state_dtype=torch.bfloat16)
    optimizer.step()
    flat = p.detach().view(-1)
    assert [*flat[:-4096].aminmax(), *flat[-4096:].aminmax()] == [0.5, 0.5, 2, 2]
    assert after.eq(0.5).all() and optimizer.state[p]["exp_avg"].view(-1)[-1] == 4


def test_a_parameter_without_a_gradient_keeps_everything(target, kind):
    params = target.params([(4, 3), (5,), (2, 2)])
    optimizer = build(kind, target, params, weight_decay=0.1)
    descend(optimizer, [0])
    before = snapshot(optimizer)
    params[2].requires_grad_(False)
    descend(optimizer, [1], params[:1])
    shared = ("xi", "step") if kind == "adacubic" else ()
    for old, new in zip(before[1:], snapshot(optimizer)[1:], strict=True):
        assert_same(new, old | {key: new[key] for key in shared})
    assert not torch.equal(before[0]["x"], params[0].cpu())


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
    optimizer = (AdaCubic if either == "adacubic" else AdaCN)(model.parameters())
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


def mixed(kind, targets, backend):
    dtypes = [torch.float64, torch.float32] + [torch.bfloat16, torch.float16] * (kind != "adacubic")
    params = [t.params([(6, 5)], dtype, i)[0] for t in targets for i, dtype in enumerate(dtypes)]
    options = {} if kind == "adacubic" else {"max_grad_norm": 5.0}
    optimizer = build(kind, Target(backend, None), params, **options)
    descend(optimizer, range(3))
    return optimizer


def test_dtypes_mix(kernels, kind):
    optimizer = mixed(kind, [kernels], kernels.backend)
    assert_near(snapshot(optimizer), snapshot(mixed(kind, [CPU], "reference")), 1e-4)
    assert all(t.itemsize >= 4 for entry in optimizer.state.values() for t in entry.values())


@pytest.mark.gpu
def test_devices_mix(kind):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    optimizer = mixed(kind, [CPU, Target("cuda", "cuda:0"), Target("cuda", last)], "auto")
    assert set(optimizer.backend.split("+")) == {"cpu", "cuda"}
    assert_near(snapshot(optimizer), snapshot(mixed(kind, [CPU] * 3, "reference")), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_small_updates_to_16_bit_weights_add_up(target, dtype):
    steps = 40 if target.interpreted else 1000
    p = torch.ones(4096, dtype=dtype, device=target.device, requires_grad=True)
    p.grad = torch.ones_like(p)
    optimizer = target.adacn([p], lr=1e-4, rho=0.0)
    for _ in range(steps):
        optimizer.step()
    assert 1 - p.double().mean().item() == pytest.approx(steps * 1e-4, rel=0.3 / steps**0.5)


def test_bfloat16_state_does_not_stall(fast):
    (p,) = fast.params([(4096,)])
    p.grad = torch.zeros_like(p)
    optimizer = fast.adacn([p], state_dtype=torch.bfloat16)
    for _ in range(3000):
        optimizer.step()
    state = optimizer.state[p]
    assert state["exp_avg_sq"].double().mean().item() == pytest.approx(1 - 0.999**3000, rel=0.01)
    assert sum(t.nbytes for t in state.values() if t.ndim) == 6 * p.numel()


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
        return loss if either == "adacubic" else loss.backward()

    with pytest.raises(TypeError, match="sparse=False"):
        optimizer.step(closure)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("optimizer", "name", "value"),
    [
        *(
            (AdaCN, name, bad)
            for name in ("lr", "eps", "rho", "theta", "weight_decay", "max_grad_norm")
            for bad in (-1.0, math.nan, math.inf, "1")
        ),
        *((AdaCN, "betas", bad) for bad in ((1.0, 0.9), (0.9, math.nan), (0.9,), 0.9)),
        *((AdaCN, "lr", bad) for bad in (torch.tensor(-1.0), torch.ones(2))),
        (AdaCN, "theta", 0.0),
        (AdaCN, "scope", "rows"),
        (AdaCN, "maximize", "no"),
        *(
            (AdaCubic, name, bad)
            for name in (
                "eta1",
                "eta2",
                "alpha1",
                "alpha2",
                "kappa_easy",
                "xi0",
                "xi_min",
                "xi_max",
                "lr",
                "hutchinson_iters",
                "hessian_every",
                "hessian_beta",
                "weight_decay",
            )
            for bad in (-1.0, math.nan)
        ),
        (AdaCubic, "eta1", 0.9),
        (AdaCubic, "xi0", 1e4),
        (AdaCubic, "hessian_every", 1.5),
    ],
)
def test_bad_values_are_refused_wherever_they_come_from(optimizer, name, value):
    params, refused = CPU.params([(2,)]), pytest.raises((TypeError, ValueError), match=name)
    with refused:
        optimizer(params, **{name: value})
    with refused:
        optimizer([{"params": params, name: value}])
    edited = optimizer(params)
    edited.param_groups[0][name] = value
    with refused:
        descend(edited, [0])
    assert_same(params, CPU.params([(2,)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: AdaCN(p, momentum=0.9), "momentum"),
        (lambda p: AdaCN([{"params": p, "weight_dacay": 0.1}]), "did you mean 'weight_decay'"),
        (lambda p: AdaCN([{"params": p, "amsgrad": True}]), "amsgrad"),
        (lambda p: AdaCN([{"params": p, "backend": "cpu"}]), "backend"),
        (lambda p: AdaCN([{"params": p[0]}, {"params": p[1], "max_grad_norm": 1}]), "whole"),
        (lambda p: AdaCN([{"params": p[0]}, {"params": p[1], "eps": 1}], scope="global"), "whole"),
        (lambda p: AdaCN(p, state_dtype=torch.float16), "float16"),
        (
            lambda p: AdaCN([p[0].detach().double().requires_grad_()], state_dtype=torch.bfloat16),
            "float64",
        ),
        (lambda p: AdaCN(p, backend="gpu"), "backend"),
        (lambda p: AdaCN([]), "empty"),
        (lambda p: AdaCubic([{"params": p, "seed": 0}]), "seed"),
        (lambda p: AdaCubic(p, eta=0.1), "'eta'"),
        (lambda p: AdaCubic(p, gamma1=0.9), "always rejected"),
        (lambda p: AdaCubic(p, grad_tol=1e-4), "last_step"),
        (lambda p: AdaCubic(p, solver="exact"), "one solver"),
        (lambda p: AdaCubic([{"params": p[0]}, {"params": p[1], "eta1": 0.1}]), "whole"),
        (lambda p: AdaCubic([p[0].detach().bfloat16().requires_grad_()]), "autocast"),
    ],
)
def test_no_argument_is_ignored(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(CPU.params([(2,), (2,)]))


def test_groups_may_carry_the_users_own_keys():
    optimizer = AdaCN([{"params": CPU.params([(2,)]), "name": "head", "lr_scale": 0.5}])
    assert pickle.loads(pickle.dumps(optimizer)).param_groups[0]["name"] == "head"


def test_gradients_are_left_alone(target, kind):
    params = target.params([(4, 3)])
    options = {} if kind == "adacubic" else {"maximize": True, "max_grad_norm": 0.1}
    optimizer = build(kind, target, params, weight_decay=0.1, **options)
    params[0].grad = grad = torch.ones_like(params[0])
    optimizer.step(lambda: bowl(params, 0))
    assert params[0].grad is grad and grad.eq(1).all()


def test_backward_through_a_stale_graph_raises(target, either):
    (p,) = target.params([(4, 3)])
    stale = p.square().sum()
    descend(build(either, target, [p]), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
