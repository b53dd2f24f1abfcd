"""Each thing that adacubic/internals.py assumes of torch. A failure here means that it changed."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from adacn_cuda.adacubic import internals
from adacn_cuda.adacubic.derivatives import is_custom
from adacn_cuda.adacubic.undo import undoing
from adacn_cuda.adacubic.watcher import Watcher

X = torch.randn(2, 3, 5, 5, requires_grad=True)


def kind(tensor):
    return type(tensor.grad_fn).__name__


def operations(work):
    seen = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Recorder():
        work()
    return seen


def test_weight_norm_is_what_torch_calls():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    assert internals.weight_norm in operations(lambda: layer.weight)


def test_math_attention_returns_the_result_first():
    result = internals.math_attention(X, X, X, None, 0.0, True, scale=0.5, enable_gqa=False)[0]
    expected = F.scaled_dot_product_attention(X, X, X, is_causal=True, scale=0.5)
    torch.testing.assert_close(result, expected)


def test_the_names_of_nodes():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(once_differentiable(lambda ctx, grad: grad * 1))

    m = X[0, 0]
    assert (kind(m.addmm(m, m)), kind(m.mm(m)), kind(X[0].bmm(X[0]))) == internals.MATMULS
    assert kind(checkpoint(torch.sin, X, use_reentrant=True)) == internals.REENTRANT_CHECKPOINT
    (slope,) = torch.autograd.grad(Once.apply(X), X, X, create_graph=True)
    assert kind(slope) == internals.ONCE_DIFFERENTIATED
    assert is_custom(Once.apply(X).grad_fn) and not is_custom(m.grad_fn)
    assert all(hasattr(torch._C._functions, name) for name in internals.BATCH_NORMS)


def test_a_cast_tells_its_type():
    cast = X.bfloat16()
    assert kind(cast) == internals.CAST and internals.result_dtype(cast.grad_fn) == torch.bfloat16


def test_what_a_convolution_saves():
    layer = nn.Conv2d(3, 3, 2, 2, 1, groups=3)
    y = layer(X)
    names = [
        "input",
        "weight",
        "stride",
        "padding",
        "dilation",
        "transposed",
        "output_padding",
        "groups",
    ]
    x, weight, *geometry = internals.saved(y.grad_fn, *names)
    assert kind(y) == internals.CONVOLUTION and x is X and weight is layer.weight
    assert geometry == [(2, 2), (1, 1), (1, 1), False, (0, 0), 3]
    assert not internals.unpacks_once(y.grad_fn)
    assert internals.unpacks_once(checkpoint(layer, X, use_reentrant=False).grad_fn)


def test_checkpointing_can_be_seen_from_inside():
    seen = []
    checkpoint(lambda x: seen.append(internals.may_be_recomputed()), X, use_reentrant=False)
    assert seen == [True] and not internals.may_be_recomputed()


def test_what_batch_norm_saves():
    y = nn.BatchNorm2d(3, eps=1e-12)(X)
    training, mean, inverse = internals.saved(y.grad_fn, "training", "result1", "result2")
    assert kind(y) == internals.BATCH_NORMS[0] and training
    torch.testing.assert_close((1 / inverse, mean), torch.std_mean(X, (0, 2, 3), correction=0))


def test_autograd_reads_the_tables_of_hooks_when_it_runs():
    p = torch.ones((), requires_grad=True)
    handle = p.register_hook(lambda grad: grad * 2)
    assert internals.hooks_of(p) is internals.table_of(handle) and not internals.hooks_of(X)
    internals.hooks_of(p)[handle.id] = lambda grad: grad * 3
    y = p * 1
    first, second = (y.grad_fn.register_hook(lambda *_: None) for _ in range(2))
    internals.table_of(second)[first.id] = lambda inputs, outputs: (inputs[0] * 5, None)
    assert torch.autograd.grad(y, p)[0] == 15


def test_a_modules_tables():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert list(internals.children_of(model)) == [model[0]]
    internals.buffers_of(model[0])["running_mean"] = X
    assert model[0].running_mean is X


def test_ddp_says_when_it_runs():
    """tests/distributed has the same for replicate()."""
    wrapper = object.__new__(DistributedDataParallel)
    assert internals.running_ddp() is None
    with wrapper._inside_ddp_forward():
        assert internals.running_ddp() is wrapper


def test_an_opened_function_keeps_the_mode_on():
    modes, y = [], X.sum()
    y.register_hook(lambda _: modes.append(torch._C._len_torch_function_stack()))
    for grad in (torch.autograd.grad, internals.opened(torch.autograd.grad)):
        operations(lambda grad=grad: grad(y, X, retain_graph=True))
    assert modes == [0, 1]


def test_multi_head_attention_looks_its_kernel_up_by_name():
    def kernel(*args, **kwargs):
        raise LookupError

    layer, x = nn.MultiheadAttention(5, 1), X[0]
    forward = internals.opened(F.multi_head_attention_forward, scaled_dot_product_attention=kernel)
    watcher = Watcher({F.multi_head_attention_forward: lambda _, *a, **k: forward(*a, **k)})
    with pytest.raises(LookupError), watcher:
        layer(x, x, x, need_weights=False)


def test_a_mode_keeps_attention_modules_off_their_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    with torch.no_grad():
        assert F.multi_head_attention_forward in operations(lambda: layer(torch.ones(1, 2, 4)))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_bypass_holds_for_one_thread_and_for_a_while(fullgraph):
    torch.compiler.reset()
    function = torch.compile(
        lambda x: x + torch.compiler.is_compiling(), backend="eager", fullgraph=fullgraph
    )
    bypass, zero, results = internals.CompilerBypass(), torch.zeros(()), []

    def call():
        results.append(function(zero).item())

    def bypassed(undo):
        bypass.enter(undo)
        assert torch._guards.detect_fake_mode() is None and not bypass.used
        call()
        thread = threading.Thread(target=call)
        thread.start(), thread.join()
        call()

    undoing(bypassed)
    call()
    assert results == [0, 1, 0, 1] and bypass.used
