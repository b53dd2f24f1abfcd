"""AdaCubic's step as CUDA graphs."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from adacn_cuda.adacubic import graphs, recorder
from tests.support import tape
from tests.support.helpers import Target, snapshot
from tests.support.models import cnn, data


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("paper", [False, True])
def test_replays_equal_eager_steps_and_follow_a_scheduler(fast, monkeypatch, as_tensor, paper):
    if fast.device == "cpu":
        monkeypatch.setattr(graphs, "recorder_for", lambda device: tape.Recorder())
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    (x, y), runs = data(fast.device), []
    for graphed in (False, True):
        torch.manual_seed(1)
        model, calls = cnn().to(fast.device), []
        lr = torch.tensor(1.0, device=fast.device) if as_tensor else 1.0
        groups = [{"params": model[:3].parameters()}, {"params": model[3:].parameters()}]
        make = fast.adacubic if paper else partial(fast.relative, trial_every=2)
        optimizer = make(groups, hessian_every=2, lr=lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

        def function(x, y, model=model, calls=calls):
            calls.append(None)
            return F.cross_entropy(model(x), y)

        step, losses = optimizer.graphed(function), []
        for k in range(25):
            batch = (t[k : k + (9 if k == 7 else 16)] for t in (x, y))
            if k == 9:
                optimizer.param_groups[1]["weight_decay"] = 0.1
            if k == 11:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            model.train(k < 15)
            losses.append(step(*batch) if graphed else optimizer.step(partial(function, *batch)))
            scheduler.step()
        runs.append(
            [losses, snapshot(optimizer), model.state_dict(), torch.rand(3, device=fast.device)]
        )
    torch.testing.assert_close(*runs, **({"rtol": 0, "atol": 0} if fast.device == "cpu" else {}))
    # Python ran to warm up and to capture, with and without a probe, in training and in eval, and
    # once for the odd batch. The other 16 steps were replays.
    assert len(calls) == (2 * (2 * 2 * 2 + 1) if paper else (2 + 1) * 2 * 2 + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["waits", "raises"])
def test_a_failed_capture_names_its_cause_and_can_be_tried_again(gpu, fault):
    runs = []
    for faulty in ([], [fault]):
        torch.manual_seed(1)
        model, (x, y), now = cnn().cuda(), data("cuda"), []
        optimizer = gpu.adacubic(model.parameters())

        def function(x, y, model=model, now=now):
            loss = F.cross_entropy(model(x), y)
            if now and (now == ["raises"] or loss.item() >= 0):
                raise RuntimeError("on purpose")
            return loss

        step, stream = optimizer.graphed(function), torch.cuda.current_stream()
        step(x, y)
        now[:] = faulty
        if faulty:
            with pytest.raises(RuntimeError, match="could not be captured"):
                step(x, y)
        now.clear()
        assert torch.cuda.current_stream() == stream
        runs.append([torch.rand(3, device="cuda"), *(step(x, y) for _ in range(3))])
    torch.testing.assert_close(*runs, rtol=1e-3, atol=1e-4)


def test_a_failed_capture_gives_up_its_pool(monkeypatch):
    """Against torch.cuda's rules: a pool dies with its graphs, and only success frees the RNG."""
    dead, state = set(), {"stream": "default", "generator": "free"}

    @contextmanager
    def stream(chosen):
        before, state["stream"] = state["stream"], chosen
        try:
            yield
        finally:
            state["stream"] = before

    @contextmanager
    def graph(graph, pool, side, mode):
        assert pool not in dead, "use_count > 0 INTERNAL ASSERT FAILED"
        state.update(stream=side, generator="capturing")
        dead.add(pool)
        try:
            yield
        except RuntimeError:
            raise RuntimeError("operation failed due to a previous error")  # noqa: B904
        dead.remove(pool), state.update(stream="default", generator="free")

    class Graph:
        replay = "replay"

    fakes = {"Stream": lambda _: "side", "graph_pool_handle": object, "CUDAGraph": Graph}
    fakes |= {"graph": graph, "stream": stream, "current_stream": lambda _: state["stream"]}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: None, torch.version.cuda)
    monkeypatch.setattr(recorder, "_failed", [])

    def broken():
        raise RuntimeError("the legacy stream would depend on a capturing one")

    under_test = recorder.Recorder(torch.device("cpu"))
    with pytest.raises(RuntimeError, match=r"(?s)legacy stream.*earlier forward pass"):
        under_test.capture([list, broken])
    assert state == {"stream": "default", "generator": "free"}
    assert under_test.capture([list, list]) == ["replay"] * 2


def test_a_graphed_step_is_an_ordinary_one_on_the_cpu():
    target = Target("cpu", "cpu")
    (p,) = target.params([(3,)])
    step = target.adacubic([p], xi0=1e3).graphed(lambda goal: (p - goal).square().sum())
    step(torch.ones(3))
    assert p.tolist() == pytest.approx([1, 1, 1])
    with pytest.raises(TypeError, match="only tensors"):
        step(2.0)


@pytest.mark.gpu
def test_a_plain_capture_of_adacubic_is_refused(gpu):
    (p,) = gpu.params([(3,)])
    optimizer = gpu.adacubic([p])
    with pytest.raises(RuntimeError, match="graphed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step(lambda: p.square().sum())
