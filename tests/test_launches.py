"""How many launches a step takes, streams, waits and CUDA graphs."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import GPU, SCOPES, Target, assert_near, assert_same, build, descend, noise, snapshot
from test_closure import cnn, data
from torch.utils._python_dispatch import TorchDispatchMode

from adacn_cuda import graphs

SHAPES = [(40, 30), (9,), (2, 20000)]


@pytest.fixture(params=["cuda", "triton"])
def gpu(request):
    return Target(request.param, "cuda")


def launches(optimizer, step):
    (bucket,), names = optimizer._buckets, []
    launch = bucket._launch
    bucket._launch = lambda bucket, name, blocks: names.append(name) or launch(bucket, name, blocks)
    step()
    bucket._launch = launch
    return names


def test_launches_depend_on_neither_the_data_nor_the_number_of_tensors(fast, kind):
    seen = []
    for count in (1, 300):
        params = fast.params([(3, 4)] * count)
        optimizer = build(kind, fast, params)
        for scale in (1, 0, -1):

            def step(params=params, optimizer=optimizer, scale=scale):
                closure = lambda: scale * torch.stack(params).cosh().sum()  # noqa: E731
                closure().backward()
                optimizer.step(closure)

            seen.append(launches(optimizer, step))
    assert seen == seen[:1] * 6
    assert kind != "row" or seen[0] == [
        f"adacn_{p}" for p in ("prepare", "update", "reduce", "commit")
    ]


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


class Rerunner:
    """Stands in for CUDA graphs on the CPU: a replay runs the same phase on the same inputs."""

    captures = 0

    def warm_up(self, work):
        work()

    def capture(self, work):
        Rerunner.captures += 1
        return work


@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_a_graphed_adacubic_step_equals_the_eager_one(fast, monkeypatch):
    if fast.device == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda device: Rerunner())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (x, y), runs, captures = data(fast.device), [], Rerunner.captures
    for graphed in (False, True):
        torch.manual_seed(1)
        model = cnn().to(fast.device)
        lr = torch.tensor(1.0, device=fast.device)
        optimizer = fast.adacubic(model.parameters(), hessian_every=2, lr=lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        function = lambda x, y, model=model: F.cross_entropy(model(x), y)  # noqa: E731
        step, losses = optimizer.graphed(function), []
        for k in range(21):
            batch = (t[k : k + (9 if k == 7 else 16)] for t in (x, y))
            if k == 9:
                optimizer.param_groups[0]["weight_decay"] = 0.1
            model.train(k < 15)
            losses.append(step(*batch) if graphed else optimizer.step(partial(function, *batch)))
            scheduler.step()
        runs.append(
            [losses, snapshot(optimizer), model.state_dict(), torch.rand(3, device=fast.device)]
        )
    torch.testing.assert_close(*runs, **({"rtol": 0, "atol": 0} if fast.device == "cpu" else {}))
    if fast.device == "cpu":  # three phases, with and without a probe, for each of three settings
        assert Rerunner.captures - captures == 3 * 2 * 3


def test_a_graphed_step_is_an_ordinary_one_on_the_cpu():
    target = Target("cpu", "cpu")
    (p,) = target.params([(3,)])
    step = target.adacubic([p], xi0=1e3).graphed(lambda goal: (p - goal).square().sum())
    step(torch.ones(3))
    assert p.tolist() == pytest.approx([1, 1, 1])
    with pytest.raises(TypeError, match="only tensors"):
        step(2.0)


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
    options = {"hessian_every": 2} if kind == "adacubic" else {"max_grad_norm": 1.0}
    optimizer = build(kind, gpu, model.parameters(), lr=torch.tensor(0.1).cuda(), **options)
    closure = lambda: F.cross_entropy(model(x), y)  # noqa: E731
    with no_waits():
        for _ in range(20):
            if kind != "adacubic":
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


@pytest.mark.gpu
def test_a_plain_capture_of_adacubic_is_refused(gpu):
    (p,) = gpu.params([(3,)])
    optimizer = gpu.adacubic([p])
    with pytest.raises(RuntimeError, match="graphed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step(lambda: p.square().sum())
