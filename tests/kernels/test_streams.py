"""Streams, waits, devices and CUDA graphs, which only a GPU can show."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import (
    GPU,
    SCOPES,
    assert_near,
    assert_same,
    build,
    descend,
    noise,
    snapshot,
)
from tests.support.models import cnn, data

SHAPES = [(40, 30), (9,), (2, 20000)]


@contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_step_never_waits(gpu, kind):
    model, (x, y) = cnn().cuda(), data("cuda")
    options = {"hessian_every": 2} if "adacubic" in kind else {"max_grad_norm": 1.0}
    optimizer = build(kind, gpu, model.parameters(), lr=torch.tensor(0.1).cuda(), **options)
    closure = lambda: F.cross_entropy(model(x), y)  # noqa: E731
    with no_waits():
        for _ in range(20):
            if "adacubic" not in kind:
                optimizer.zero_grad()
                closure().backward()
            optimizer.step(closure)


@pytest.mark.gpu
def test_steps_queued_behind_a_busy_side_stream_keep_their_own_tables(gpu):
    queued, waited = (gpu.adacn(gpu.params(SHAPES)) for _ in range(2))
    grads = [[noise(p, k).float() for p in gpu.params(SHAPES)] for k in range(30)]

    def step(optimizer, k, grads):
        optimizer.param_groups[0]["lr"] = 0.01 * k
        for p, g in zip(optimizer.param_groups[0]["params"], grads, strict=True):
            p.grad = g.clone()  # on another stream, the step would read this too early
        optimizer.step()

    for k, each in enumerate(grads):
        step(waited, k, each)
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for k, each in enumerate(grads):
            step(queued, k, each)
    torch.cuda.synchronize()
    assert_same(snapshot(queued), snapshot(waited))


@pytest.mark.gpu
@pytest.mark.skipif(GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_parameters_device(gpu, either):
    optimizers = [
        build(either, gpu, gpu._replace(device=f"cuda:{i}").params(SHAPES)) for i in (0, 1)
    ]
    for optimizer in optimizers:
        descend(optimizer, range(3))
    assert torch.cuda.current_device() == 0
    assert_near(*map(snapshot, optimizers), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("scope", SCOPES)
def test_adacn_in_cuda_graphs(gpu, scope):
    def make():
        lr, rho = (torch.tensor(value, device="cuda") for value in (0.1, 5.0))
        optimizer = gpu.adacn(gpu.params(SHAPES), lr=lr, rho=rho, scope=scope, max_grad_norm=9.0)
        descend(optimizer, [0])
        return optimizer, optimizer.param_groups[0]

    (captured, group), (eager, eager_group), recorded = make(), make(), []
    for k in range(2):  # each capture has gradients of its own
        grads = [noise(p, k).float() for p in group["params"]]
        for p, g in zip(group["params"], grads, strict=True):
            p.grad = g
        recorded.append((torch.cuda.CUDAGraph(), grads))
        with torch.cuda.graph(recorded[-1][0]):
            captured.step()
    for k in range(6):
        graph, grads = recorded[k % 2]
        for each in (group, eager_group):
            each["lr"].mul_(0.9), each["rho"].add_(3)
        for p, g in zip(eager_group["params"], grads, strict=True):
            p.grad = g.mul_(0.7)
        graph.replay()
        eager.step()
        captured.load_state_dict(copy.deepcopy(captured.state_dict()))
    assert_same(snapshot(captured), snapshot(eager))
