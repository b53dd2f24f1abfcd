"""What each process of tests/distributed runs: `torchrun ranks.py FOLDER CASE...`."""

import copy
import math
import os
import signal
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from adacn_cuda import AdaCN, AdaCubic
from adacn_cuda.adacubic import averaging
from adacn_cuda.flat import ranks
from adacn_cuda.flat.table import Table
from tests.support.helpers import GPU, SCOPES, assert_same, relative_error

FOLDER = Path(sys.argv[1])
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = "cuda" if GPU else "cpu"  # also the name of its native backend


def network():
    """Its 7 rows shard unevenly, and its single last row leaves some ranks with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(DEVICE, torch.float64)


def loss(model, step, joined=False):
    x = torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    x = (x if joined else x.chunk(WORLD)[RANK]).to(DEVICE)
    return 5 * (model(x) - x.prod(1, keepdim=True).tanh()).square().mean()


def train(model, optimizer, steps=range(5), joined=False):
    for step in steps:
        if isinstance(optimizer, AdaCubic):
            optimizer.step(lambda step=step: loss(model, step, joined))
        else:
            optimizer.zero_grad()
            loss(model, step, joined).backward()
            optimizer.step()
    return whole(model.parameters())


def whole(tensors):
    tensors = (t.detach().to(DEVICE) for t in tensors)  # NCCL cannot gather offloaded shards
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def alone(cls, steps=range(5), **options):
    model = network()
    return train(model, cls(model.parameters(), **options), steps, joined=True)


def assert_ranks_agree(value):
    values = [None] * WORLD
    dist.all_gather_object(values, value)
    assert_same(values, [values[0]] * WORLD)


def sharded(*shape, **options):
    names = ("replicate", "shard")[-len(shape) :] if shape else None
    mesh, model = init_device_mesh(DEVICE, shape or (WORLD,), mesh_dim_names=names), network()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


@contextmanager
def all_reduces():
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        yield spy.call_args_list


def tables_sent_as_to_a_gpu():
    """The host then cannot see what is done to the table that the kernels read."""

    def send(table, *values, ordinary=Table.send):
        ordinary(table, *values)
        table.sent = table._host.clone()

    return mock.patch.object(Table, "send", send)


def ddp_adacn():
    for scope in SCOPES:
        model = DDP(network(), gradient_as_bucket_view=True)
        weights = train(model, AdaCN(model.parameters(), scope=scope))
        assert_ranks_agree(weights)
        assert relative_error(weights, alone(AdaCN, scope=scope)) < 1e-10


def ddp_adacubic():
    shared = {"hessian_every": 2, "hessian_beta": 0.5, "weight_decay": 0.1}
    for cls, options, collectives in [  # gradients and loss; products; trials
        (AdaCubic.paper, shared | {"hutchinson_iters": 2}, 10 + 3 + 5),
        (AdaCubic.paper, shared, 10 + 3 + 5),
        (AdaCubic, shared | {"trial_every": 3}, 10 + 3 + 2),
        (AdaCubic, {}, 10 + 1),
    ]:
        for backend, static in [(DEVICE, False), (DEVICE, True), ("reference", False)]:
            model = DDP(network(), static_graph=static)
            optimizer = cls(model.parameters(), seed=RANK, backend=backend, **options)
            with all_reduces() as calls:
                weights = train(model, optimizer)
            assert len(calls) == collectives
            assert_ranks_agree([weights, optimizer.last_step._replace(ratio=0)])
            assert relative_error(weights, alone(cls, seed=0, backend=backend, **options)) < 1e-10


def adacubic_averages_while_the_backward_pass_runs():
    model, sent_before_the_first_layer = DDP(network()), []
    optimizer = AdaCubic(model.parameters())
    model.module[0].weight.register_hook(lambda _: sent_before_the_first_layer.append(len(calls)))
    with mock.patch.object(averaging, "CHUNK_BYTES", 1), all_reduces() as calls:
        for step in range(5):
            calls.clear()
            optimizer.step([lambda step=step: loss(model, step) / 2] * 2)
    assert sent_before_the_first_layer[-2] == 0 and sent_before_the_first_layer[-1] >= 2
    assert relative_error(whole(model.parameters()), alone(AdaCubic)) < 1e-10


def adacubic_finds_ddp_that_is_not_called_as_a_module():
    replicated, wrapped = replicate(network()), DDP(network())
    for model, forward in [(replicated, replicated), (wrapped, wrapped.forward)]:
        optimizer = AdaCubic(model.parameters(), seed=RANK)
        for step in range(5):
            optimizer.step(partial(loss, forward, step))
        assert relative_error(whole(model.parameters()), alone(AdaCubic, seed=0)) < 1e-10


def ddp_adacubic_with_norm_dropout_and_unused_parameters():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.2), network()).double()
            self.first_rank = nn.Parameter(torch.ones(2, 2).double().T)  # stepped through a copy
            self.nobody = nn.Parameter(torch.ones(1).double())

        def forward(self, x):
            return self.body(x) * (1 if RANK else self.first_rank.mean())

    for cls in (AdaCubic, AdaCubic.paper):
        model = DDP(Branches(), find_unused_parameters=True)
        torch.manual_seed(RANK)
        with tables_sent_as_to_a_gpu(), mock.patch.object(averaging, "CHUNK_BYTES", 1):
            assert_ranks_agree(train(model, cls(model.parameters(), weight_decay=0.1)))
        assert model.module.nobody == 1 and (model.module.first_rank != 1).all()
        assert model.module.body[0].num_batches_tracked == 5


def adacubic_outside_ddp_uses_no_collectives():
    with all_reduces() as calls:
        alone(AdaCubic, range(RANK + 1))
    assert not calls


def adacubic_without_ddp_must_be_told_what_is_meant():
    def run(model, *group):
        optimizer = AdaCubic(model.parameters(), seed=RANK)
        for each in group:
            optimizer.set_process_group(each)
        return train(model, optimizer)

    def differing():
        model = network()
        model[0].bias.data += RANK
        return model

    for make in (network, lambda: DDP(network()).module):
        model = make()
        with pytest.raises(RuntimeError, match=r"train alone.*set_process_group"):
            run(model)
        assert_same(whole(model.parameters()), whole(network().parameters()))
    assert relative_error(run(network(), dist.group.WORLD), alone(AdaCubic, seed=0)) < 1e-10
    with pytest.raises(RuntimeError, match="different weights"):
        run(differing(), dist.group.WORLD)
    with all_reduces() as calls:
        assert_same(run(DDP(network()), None), run(network(), None))
        assert_same(run(differing()), run(differing(), None))
    assert not calls


def adacubic_takes_a_standard_closure_and_a_late_wrapper():
    bare = network()
    model, optimizer = bare, AdaCubic(bare.parameters(), seed=0, hessian_every=2)

    def closure(step):
        optimizer.zero_grad()
        loss(model, step, joined=step == 0).backward()

    for step in range(5):
        optimizer.step(partial(closure, step))
        model = DDP(bare) if step == 0 else model
    expected = alone(AdaCubic, seed=0, hessian_every=2)
    assert relative_error(whole(bare.parameters()), expected) < 1e-10


def one_rank_has_nan():
    poison = math.nan if RANK == WORLD - 1 else 1
    for cls, wrap in [(AdaCubic, DDP), (AdaCN, DDP), (AdaCN, None)]:
        model = wrap(network()) if wrap else sharded()
        optimizer = cls(model.parameters(), **{"trial_every": 1} if cls is AdaCubic else {})
        before = copy.deepcopy(train(model, optimizer, [0]))
        if cls is AdaCubic:
            trial = iter([1, poison])
            optimizer.step(lambda: loss(model, 1) * next(trial))  # noqa: B023
            optimizer.step(lambda: loss(model, 1) * poison)  # noqa: B023
        else:
            (loss(model, 1) * poison).backward()
            optimizer.step()
        assert_same(whole(model.parameters()), before)
        with pytest.warns(RuntimeWarning, match="skipped"):
            weights = train(model, optimizer, [2])
        assert_ranks_agree([weights, optimizer.skipped])  # NaN would not be equal


def fsdp():
    for scope in SCOPES:
        for backend in (DEVICE, "reference"):
            model, options = sharded(), {"scope": scope, "max_grad_norm": 2.0, "weight_decay": 0.1}
            optimizer = AdaCN(model.parameters(), backend=backend, **options)
            assert relative_error(train(model, optimizer), alone(AdaCN, **options)) < 1e-10
            with all_reduces() as calls:
                optimizer.step()
            assert [call.args[0].shape for call in calls] == [(4, 4)] * 3


def shards_round_and_skip_as_one_process_does():
    mesh = init_device_mesh("cpu", (WORLD,))
    for backend in ("cpu", "triton"):
        torch.manual_seed(0)
        full = [torch.randn(shape).bfloat16() for shape in [(7, 9), (11,), (2, 16400)]]
        split = [distribute_tensor(t.clone(), mesh, [Shard(0)]).requires_grad_() for t in full]
        pair = [
            AdaCN([t.requires_grad_() for t in side], state_dtype=torch.bfloat16, backend=backend)
            for side in (full, split)
        ]
        for step in range(3):
            for p, q in zip(full, split, strict=True):
                p.grad = torch.randn_like(p)
                p.grad.view(-1)[-1] = math.inf if step == 1 else 0
                q.grad = distribute_tensor(p.grad, mesh, [Shard(0)])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                pair[0].step(), pair[1].step()
        for p, q in zip(full, whole(split), strict=True):
            assert (p != q).float().mean() < 0.01
        assert pair[0].skipped == pair[1].skipped == 3


def hybrid_sharding():
    for shape in [(n, WORLD // n) for n in range(1, WORLD + 1) if WORLD % n == 0]:
        for scope in ("row", "global"):
            model = sharded(*shape)
            weights = train(model, AdaCN(model.parameters(), scope=scope))
            assert relative_error(weights, alone(AdaCN, scope=scope)) < 1e-10


def tensor_parallel():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 1)).double()

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for scope in SCOPES:
        single, model = make(), parallelize_module(make(), init_device_mesh("cpu", (WORLD,)), plan)
        if scope == "row":
            with pytest.raises(ValueError, match="scope='tensor'"):
                AdaCN(model.parameters())
            continue
        runs = [train(m, AdaCN(m.parameters(), scope=scope), joined=True) for m in (model, single)]
        assert relative_error(*runs) < 1e-10


def zero_redundancy():
    for scope in SCOPES[:2]:
        model = DDP(network())
        first, second = (
            ZeroRedundancyOptimizer(model.parameters(), AdaCN, scope=scope) for _ in range(2)
        )
        train(model, first, range(3))
        first.consolidate_state_dict()
        saved = [first.state_dict() if RANK == 0 else None]
        dist.broadcast_object_list(saved)
        second.load_state_dict(saved[0])
        assert relative_error(train(model, second, range(3, 5)), alone(AdaCN, scope=scope)) < 1e-10


def model_wide_sums_under_zero_redundancy():
    for options in ({"max_grad_norm": 0.5}, {"scope": "global"}):
        model = DDP(network())
        zero = ZeroRedundancyOptimizer(model.parameters(), AdaCN, **options)
        with pytest.raises(RuntimeError, match="set_process_group"):
            train(model, zero)
        assert_same(whole(model.parameters()), whole(network().parameters()))
        zero.optim.set_process_group(zero.process_group)
        assert relative_error(train(model, zero), alone(AdaCN, **options)) < 1e-10


def model_wide_sums_over_stages_of_equal_shapes():
    """Each rank steps one layer, as a pipeline stage does."""

    def stages():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(5, 5) for _ in range(WORLD))).double()

    def run(model, optimizer):
        for step in range(3):
            model.zero_grad()
            loss(model, step, joined=True).backward()
            optimizer.step()
            for rank, layer in enumerate(model):
                for p in layer.parameters():
                    dist.broadcast(p.data, rank)
        return whole(model.parameters())

    single, results = stages(), []
    expected = run(single, AdaCN(single.parameters(), max_grad_norm=0.1))
    for group in (dist.group.WORLD, None):
        model = stages()
        optimizer = AdaCN(model[RANK].parameters(), max_grad_norm=0.1)
        with pytest.raises(RuntimeError, match="pipeline"):
            run(model, optimizer)
        optimizer.set_process_group(group)
        results.append(relative_error(run(model, optimizer), expected))
    assert results[0] < 1e-10 and results[1] > 1e-3


def one_rank_clips_by_itself():
    with mock.patch.object(ranks, "PATIENCE", 0.2):
        if RANK == 0:
            alone(AdaCN, max_grad_norm=0.5)
    dist.barrier()
    model = DDP(network())  # the next meeting is not upset by the one that nobody came to
    assert_ranks_agree(train(model, AdaCN(model.parameters(), max_grad_norm=0.5)))


def refusals():
    with pytest.raises(ValueError, match="sharded"):
        AdaCubic(sharded().parameters())
    with pytest.raises(RuntimeError, match="average"):
        AdaCN(network().parameters()).step_in_backward()
    for original in (False, True):
        old = FullyShardedDataParallel(
            network(), device_id=torch.device("cpu"), use_orig_params=original
        )
        with pytest.raises(TypeError, match="FSDP1"):
            AdaCN(old.parameters())


def jobs():
    for name, model, cls, options in [
        *((scope, sharded(), AdaCN, {"scope": scope}) for scope in SCOPES),
        ("adacubic", DDP(network()), AdaCubic, {"seed": 3, "hessian_every": 2}),
        ("paper", DDP(network()), AdaCubic.paper, {"seed": 3, "hessian_every": 2}),
    ]:
        yield FOLDER / name, model, cls(model.parameters(), **options), partial(cls, **options)


def state(model, optimizer, **options):
    both = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def save_and_get_killed():
    for folder, model, optimizer, _ in jobs():
        state(model, optimizer)  # asking before the first step must not change the run
        train(model, optimizer, range(3))
        dcp.save(state(model, optimizer), checkpoint_id=folder)
        weights = train(model, optimizer, range(3, 6))
        if RANK == 0:
            torch.save((WORLD, weights), folder / "uninterrupted.pt")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume():
    for folder, model, optimizer, make in jobs():
        loaded = state(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(model, optimizer, **loaded)
        unsharded = copy.deepcopy(state(model, optimizer, full_state_dict=True))
        optimizer.state.clear()
        optimizer.state_dict()
        set_state_dict(
            model, optimizer, **unsharded, options=StateDictOptions(full_state_dict=True)
        )
        weights = train(model, optimizer, range(3, 6))
        world, uninterrupted = torch.load(folder / "uninterrupted.pt")
        assert relative_error(weights, uninterrupted) <= (0 if world == WORLD else 1e-10)
        assert relative_error(weights, alone(make, range(6))) < 1e-10


def fsdp_checkpoints_are_current(**sharding):
    """Each one holds the state that one process has by then, and the last one resumes."""
    for scope in SCOPES:
        options = {"scope": scope, "max_grad_norm": 2.0, "weight_decay": 0.1}
        model, single, fresh = sharded(**sharding), network(), sharded(**sharding)
        optimizer, expected, resumed = (
            AdaCN(each.parameters(), **options) for each in (model, single, fresh)
        )
        for steps in (range(2), range(2, 5)):
            weights = train(model, optimizer, steps)
            assert relative_error(weights, train(single, expected, steps, joined=True)) < 1e-10
            saved = state(model, optimizer)
            for name, param in single.named_parameters():
                entry = saved["optim_state_dict"]["state"][name]
                assert entry["step"] == steps.stop
                for key in ("exp_avg", "exp_avg_sq", "curvature", "last_scale"):
                    error = relative_error(whole([entry[key]]), [expected.state[param][key]])
                    assert error < 1e-10, (scope, name, key)

        folder = FOLDER / "-".join([scope, *sharding])
        dcp.save(saved, checkpoint_id=folder)
        loaded = state(fresh, resumed)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(fresh, resumed, **loaded)
        assert_same(train(fresh, resumed, range(5, 8)), train(model, optimizer, range(5, 8)))
    return optimizer


def fsdp_with_cpu_offload():
    optimizer = fsdp_checkpoints_are_current(offload_policy=CPUOffloadPolicy(pin_memory=GPU))
    assert optimizer.backend == "cpu"
    assert all(entry["exp_avg"].to_local().is_cpu for entry in optimizer.state.values())


def trainers():
    from tests.support import trainers as t

    sampler = torch.utils.data.DistributedSampler(t.dataset(), shuffle=False)
    in_order = torch.utils.data.DataLoader(t.dataset(), t.BATCH, sampler=sampler)
    for cls in (AdaCN, AdaCubic):
        expected, _ = t.plain(cls, accumulate=WORLD)
        trainer = t.train(cls, FOLDER / "trainer")
        assert isinstance(trainer.model_wrapped, DDP)
        _, module = t.fit(cls, data=in_order, strategy="ddp", devices=WORLD)
        for model in (trainer.model, module):
            assert_ranks_agree(whole(model.parameters()))
            assert relative_error(model.parameters(), expected) < 1e-5


if __name__ == "__main__":
    if GPU:
        torch.cuda.set_device(RANK)
    dist.init_process_group("nccl" if GPU else "gloo", timeout=timedelta(seconds=120))
    for case in sys.argv[2:]:
        globals()[case]()
        print(f"{case} passed on rank {RANK} of {dist.get_backend()}", flush=True)
    # These must live until the end: see examples/with_fsdp.py. Each group has its own threads.
    groups = dist.distributed_c10d._world.pg_map
    barriers = [dist.barrier(group, async_op=True) for group in groups]
    for barrier in barriers:
        barrier.wait()
    dist.destroy_process_group()
