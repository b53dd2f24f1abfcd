"""Which code a step runs: fast paths where it can, and equal ones where it must."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from adacn_cuda.adacubic import recurrent, substitutes
from adacn_cuda.adacubic.closure import Closure, Habits
from adacn_cuda.adacubic.derivatives import graph_of
from tests.support.helpers import CPU, assert_same, snapshot
from tests.support.models import cnn, data, mlp, regression

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Counting:
    """A compiler whose code can be told from eager code by its random numbers."""

    def __init__(self):
        torch.compiler.reset()
        self.compilations = self.calls = 0

    def __call__(self, graph, examples):
        self.compilations += 1

        def run(*inputs):
            self.calls += 1
            torch.rand(1)
            return graph(*inputs)

        return run


@pytest.mark.parametrize("calls_backward", [False, True])
def test_a_step_without_a_probe_stays_compiled_and_compiles_once(calls_backward):
    model, (x, y), compiler, losses = cnn(), data("cpu"), Counting(), []
    compiled = torch.compile(model[1:], backend=compiler, fullgraph=True)
    optimizer = CPU.adacubic(model.parameters(), hessian_every=3, xi0=1e-36, xi_min=1e-36)

    def closure():
        losses.append(F.cross_entropy(compiled(x[:, None]), y))
        return losses[-1].backward() if calls_backward else losses[-1]

    calls = [(optimizer.step(closure), compiler.calls)[1] for _ in range(6)]
    assert calls == [0, 2, 4, 4, 6, 8] and compiler.compilations == 1
    assert model[2].num_batches_tracked == 6
    torch.testing.assert_close(losses[0::2], losses[1::2])


@pytest.mark.integration
@pytest.mark.parametrize("calls_backward", [False, True])
def test_inductors_dropout_is_replayed(fast, calls_backward):
    torch.compiler.reset()
    model, (x, y), losses = mlp(fast.device).append(nn.Dropout()), regression(fast.device), []
    compiled = torch.compile(model)
    optimizer = fast.adacubic(model.parameters(), hessian_every=3, xi0=1e-36, xi_min=1e-36)

    def closure():
        losses.append(F.mse_loss(compiled(x), y))
        return losses[-1].backward() if calls_backward else losses[-1]

    for _ in range(3):
        optimizer.step(closure)
    torch.testing.assert_close(losses[0::2], losses[1::2])
    assert losses[2] != losses[4]
    assert any("Compiled" in node.name() for node in graph_of(losses[4]))


def test_a_compiled_run_resumes_between_probes():
    (x, y), compiler = data("cpu"), Counting()

    def train(model, optimizer, steps):
        loss = torch.compile(lambda: F.cross_entropy(model(x), y), backend=compiler)
        for _ in range(steps):
            optimizer.step(loss)
        return snapshot(optimizer), model.state_dict()

    model = cnn().append(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    optimizer = CPU.adacubic(model.parameters(), hessian_every=4)
    train(model, optimizer, 1)
    twin, state = copy.deepcopy((model, optimizer)), torch.get_rng_state()
    straight = train(model, optimizer, 2)
    torch.set_rng_state(state)
    assert_same(train(*twin, 2), straight)


def test_compiled_blocks_inside_a_checkpoint(fast):
    model, (x, y) = mlp(fast.device), regression(fast.device)
    block = torch.compile(model, backend="aot_eager")
    optimizer = fast.adacubic(model.parameters(), hessian_every=2)
    loss = lambda: F.mse_loss(checkpoint(block, x, use_reentrant=False), y)  # noqa: E731
    losses = [optimizer.step(loss) for _ in range(6)]
    assert losses[-1] < losses[0]


def plain_step(habits, function, params):
    """The gradient of a step that has neither a probe nor a trial."""
    closure = Closure(habits, (), second_order=False, judged=False)
    return closure.first(function, dict.fromkeys(params), lambda _, derive, __: derive(params))[1]


def test_a_step_with_neither_probe_nor_trial_is_not_watched_unless_it_calls_backward():
    model, (x, y), habits, modes = mlp("cpu"), regression("cpu"), Habits(), []
    params = list(model.parameters())

    def closure(calls_backward):
        modes.append(torch._C._len_torch_function_stack())
        loss = F.mse_loss(model(x), y)
        return loss.backward() if calls_backward else loss

    expected = torch.autograd.grad(F.mse_loss(model(x), y), params)
    for calls_backward in (False, False, True, True):
        gradients = plain_step(habits, partial(closure, calls_backward), params)
        assert_same(list(gradients.values()), list(expected))
    assert modes == [1, 0, 0, 1, 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_dropout_and_attention_draw_the_same_masks_in_both_runs(device, dtype, rate):
    """The values are an identity matrix, so attention's result shows its mask."""
    p = torch.randn(2, 2, 64, 64, device=device).mul(0.1).requires_grad_()
    values, masks, fused = torch.eye(64, device=device).expand_as(p).contiguous(), [], []

    def closure():
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
            weights = F.scaled_dot_product_attention(p, p, values, dropout_p=rate)
            kept = F.dropout(p, 0.5)
        masks.append([weights == 0, kept == 0])
        fused.append(any("ScaledDotProduct" in node.name() for node in graph_of(weights)))
        return weights.float().square().sum() + kept.square().sum()

    optimizer = CPU._replace(backend="auto").adacubic([p], hessian_every=2)
    for _ in range(4):
        optimizer.step(closure)
    assert_same(masks[0::2], masks[1::2])
    assert masks[2][0].float().mean().item() == pytest.approx(rate, abs=0.02)
    assert not torch.equal(masks[2][1], masks[6][1])
    assert not rate or not torch.equal(masks[2][0], masks[6][0])
    assert fused[0::2] == [False, device == "cuda" or not rate] * 2  # the CPU's cannot drop


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_attention_equals_torchs_math_backend(device, mixed, mask):
    q, k, v = (torch.randn(2, heads, 5, 8, device=device) for heads in (4, 2, 2))
    bias = torch.randn(5, 5, device=device).index_fill(0, torch.tensor(0, device=device), -1)
    masks = {"bool": bias > 0, "float": bias}  # the first row of the former is all masked
    arguments, results = (q, k, v, masks.get(mask), 0.2, mask == "causal"), []
    for function in (F.scaled_dot_product_attention, partial(substitutes.attention, None)):
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, torch.bfloat16, enabled=mixed):
            results.append(function(*arguments, scale=0.3, enable_gqa=True))
    assert_same(*results)


RNNS = {
    "lstm": partial(nn.LSTM, batch_first=True, bidirectional=True),
    "projected": partial(nn.LSTM, proj_size=2, bidirectional=True),
    "projected, no bias": partial(nn.LSTM, proj_size=2, bias=False),
    "gru": partial(nn.GRU, bidirectional=True, bias=False),
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


@pytest.fixture
def unrollings(monkeypatch):
    """Takes the CPU's recurrent layers for cuDNN's, and lists the times that one is unrolled."""
    calls, unrolled = [], recurrent.unrolled
    monkeypatch.setattr(recurrent, "takes_cudnn", lambda call: True)
    monkeypatch.setattr(recurrent, "unrolled", lambda *a: calls.append(1) or unrolled(*a))
    return calls


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", RNNS)
def test_an_unrolled_rnn_equals_torchs(name, packed, unrollings):
    rnn, x, seen = RNNS[name](3, 4, 2, dropout=0.3).double(), torch.randn(5, 5, 3).double(), []
    x = pack_padded_sequence(x, [3, 5, 1, 5, 2], enforce_sorted=False) if packed else x

    def closure():
        seen.append([t for t in tree_leaves(rnn(x)) if t.is_floating_point()])
        return sum(t.sin().sum() for t in seen[-1])

    for run in (closure, partial(CPU.adacubic(rnn.parameters()).step, closure)):
        torch.manual_seed(1)
        run()
    assert len(unrollings) == 2
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_cudnn_is_kept_unless_a_probe_or_a_replay_rules_it_out(rate, unrollings):
    rnn, x, counts = nn.GRU(3, 4, 2, dropout=rate), torch.randn(5, 2, 3), []
    optimizer, loss = CPU.adacubic(rnn.parameters(), hessian_every=2), lambda: rnn(x)[0].sum()
    plain = partial(plain_step, Habits(), loss, list(rnn.parameters()))
    for run in (partial(optimizer.step, loss), partial(optimizer.step, loss), plain):
        unrollings.clear()
        run()
        counts.append(len(unrollings))
    assert counts == [2, 2 if rate else 0, 0]
