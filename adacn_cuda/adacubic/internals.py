"""All that AdaCubic's step takes from torch beyond its public interface.

tests/adacubic/test_internals.py checks each item against the installed torch.
"""

import sys
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import _TLS, TracingContext
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel

from .undo import Undo

HookTable = MutableMapping[int, Callable[..., Any]]

math_attention = torch._scaled_dot_product_attention_math
weight_norm = torch._weight_norm

# The class names of autograd nodes.
CAST = "ToCopyBackward0"
CONVOLUTION = "ConvolutionBackward0"
BATCH_NORMS = ("NativeBatchNormBackward0", "CudnnBatchNormBackward0")
MATMULS = ("AddmmBackward0", "MmBackward0", "BmmBackward0")
ONCE_DIFFERENTIATED = "Error"
REENTRANT_CHECKPOINT = "CheckpointFunctionBackward"


def saved(node: Any, *names: str) -> list[Any]:
    """The arguments and results that a node has kept for its backward pass."""
    return [getattr(node, f"_saved_{name}") for name in names]


def unpacks_once(node: Any) -> bool:
    """Whether its input is under a hook, as in activation checkpointing."""
    return node._raw_saved_input.unpack_hook is not None


def may_be_recomputed() -> bool:
    """Whether what is saved now goes under a hook, as in activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def result_dtype(node: Any) -> torch.dtype:
    return node._input_metadata[0].dtype


def hooks_of(tensor: Tensor) -> HookTable | None:
    return tensor._backward_hooks


def table_of(handle: Any) -> HookTable:
    """The table that a hook was put in, with those beside it."""
    return handle.hooks_dict_ref()


def children_of(module: nn.Module) -> Iterable[Any]:
    """Some may be None. `children()` hashes each, which for a metric reads all of its state."""
    return module._modules.values()


def buffers_of(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    return module._buffers


def running_ddp() -> DistributedDataParallel | None:
    """Under `replicate()`, nothing else leads to it."""
    return DistributedDataParallel._active_ddp_module


def opened(function: Any, **names: Any) -> Any:
    """A copy of one of torch's Python functions that does not report to a mode.

    A mode is off inside the functions that do. In the copy it stays on. `names` replace globals.
    """
    scope = function.__globals__ | {"has_torch_function": lambda _: False} | names
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _InKernel(FakeTensorMode):
    """Only to be looked at. From torch 2.16 on, its class is too."""

    in_kernel_invocation = True

    def __init__(self) -> None:
        pass


class CompilerBypass(TracingContext):
    """Makes compiled functions run eagerly, on this thread alone. A stance would hold for all.

    A compiled function steps aside when its thread's context says that a kernel is running.
    """

    def __init__(self) -> None:
        super().__init__(None)
        self.used = False  # whether any compiled function has stepped aside

    @property  # type: ignore[override]
    def fake_mode(self) -> Any:
        asked = sys._getframe(1).f_code.co_name == "compile_wrapper"
        self.used |= asked
        return _InKernel() if asked else None

    @fake_mode.setter
    def fake_mode(self, mode: object) -> None:
        pass

    def enter(self, undo: Undo) -> None:
        undo.append(partial(setattr, _TLS, "tracing_context", self.try_get()))
        _TLS.tracing_context = self
