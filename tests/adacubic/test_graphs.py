"""AdaCubic's step as CUDA graphs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from adacn_cuda.adacubic import graphs
from tests.support.helpers import Target, snapshot
from tests.support.models import cnn, data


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


@pytest.mark.gpu
def test_a_plain_capture_of_adacubic_is_refused(gpu):
    (p,) = gpu.params([(3,)])
    optimizer = gpu.adacubic([p])
    with pytest.raises(RuntimeError, match="graphed"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step(lambda: p.square().sum())
