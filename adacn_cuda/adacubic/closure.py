"""Evaluates AdaCubic's closure twice, so that the second time differs only in the weights."""

import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

USAGE = (
    "Call it as `loss = optimizer.step(lambda: criterion(model(x), y))`: the closure returns the "
    "loss and does not call backward(). In Lightning use adacn_cuda.adapters.lightning, and in "
    "Hugging Face Trainer use adacn_cuda.adapters.transformers."
)


class RandomState:
    """Every global generator that a model might draw from, as it is now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = devices
        self._setters: list[Callable[[], None]] = [
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(random.setstate, random.getstate()),
        ]
        if numpy := sys.modules.get("numpy.random"):
            self._setters.append(partial(numpy.set_state, numpy.get_state()))
        for device in devices:
            if device.type != "cpu":
                module = torch.get_device_module(device)
                state = module.get_rng_state(device)
                self._setters.append(partial(module.set_rng_state, state, device))

    def restore(self) -> None:
        for setter in self._setters:
            setter()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = RandomState(self._devices)
        try:
            self.restore()
            yield
        finally:
            now.restore()


def _without_backward(function: Any) -> Callable[[], Any]:
    if not callable(function):
        raise TypeError(f"AdaCubic.step() needs a closure. {USAGE}")
    takes_backward = "backward" in inspect.signature(function).parameters
    return partial(function, backward=False) if takes_backward else function


class Closure:
    """A function that returns the loss, or several whose losses add up to it."""

    def __init__(self, given: Any, second_order: bool) -> None:
        parts = given if isinstance(given, (list, tuple)) and given else [given]
        self.parts = list(map(_without_backward, parts))
        self._second_order = second_order
        self.modules: dict[nn.Module, None] = {}  # those that it runs, in order
        self._norms: list[_BatchNorm] = []
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._copies: dict[int, Tensor] = {}

    @contextmanager
    def paths(self, grad: bool = True) -> Iterator[None]:
        """Keeps to code that has a second derivative, and whose dropout can be replayed."""
        cudnn = torch.backends.cudnn.enabled

        def enter(module: nn.Module, args: object) -> None:
            if module not in self.modules:
                self._discover(module)
            if isinstance(module, nn.RNNBase):
                torch._C._set_cudnn_enabled(False)

        def leave(module: nn.Module, args: object, result: object) -> None:
            if isinstance(module, nn.RNNBase):
                torch._C._set_cudnn_enabled(cudnn)
            # Under replicate(), or a direct call of forward(), no hook sees the DDP module itself.
            if (wrapper := DistributedDataParallel._active_ddp_module) is not None:
                self.modules.setdefault(wrapper)

        with ExitStack() as stack:
            stack.callback(torch._C._set_cudnn_enabled, cudnn)
            stack.enter_context(register_module_forward_pre_hook(enter))
            stack.enter_context(register_module_forward_hook(leave))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.set_grad_enabled(grad))
            # Without a graph, attention would take a path that rounds and pads differently.
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if self._second_order:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            yield

    def _discover(self, root: nn.Module) -> None:
        """Notes the modules under `root`, and copies their buffers before they can change."""
        pending = [root]
        for module in pending:
            if module in self.modules:
                continue
            self.modules[module] = None
            pending += [child for child in module._modules.values() if child is not None]
            stock = isinstance(module, _BatchNorm) and type(module).forward is _BatchNorm.forward
            if stock and module.track_running_stats:
                self._norms.append(module)  # type: ignore[arg-type]
                continue
            for name, buffer in module._buffers.items():
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    if id(buffer) not in self._copies:
                        self._copies[id(buffer)] = buffer.detach().clone()
                    self._buffers.append((module, name, self._copies[id(buffer)]))

    def first(self, part: Callable[[], Any], params: Iterable[Tensor]) -> Tensor:
        """One part of the loss, with its graph. Call it under `paths()`."""
        grads = [(p, p.grad, p.grad._version if p.grad is not None else 0) for p in params]
        loss = _call(part)
        for param, grad, version in grads:
            if (now := param.grad) is not None and (now is not grad or now._version != version):
                raise RuntimeError(f"AdaCubic's closure called backward() itself. {USAGE}")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"AdaCubic's closure must return a scalar tensor, not {got}. {USAGE}")
        if not loss.requires_grad:
            raise RuntimeError(
                f"AdaCubic's closure returned a loss with no graph; remove detach(), item() and "
                f"no_grad(). {USAGE}"
            )
        return loss

    def again(self, grad: bool) -> Tensor:
        """The loss at the moved weights. It runs on the copies of the buffers."""
        with ExitStack() as stack:
            stack.enter_context(self.paths(grad))
            for norm in self._norms:  # in training, it then leaves its statistics alone
                stack.callback(norm.__dict__.__setitem__, "track_running_stats", True)
                norm.__dict__["track_running_stats"] = False
            for module, name, copy in self._buffers:
                stack.callback(module._buffers.__setitem__, name, module._buffers[name])
                module._buffers[name] = copy
            return reduce(torch.add, (_call(part).detach().reshape(()) for part in self.parts))


def _call(part: Callable[[], Any]) -> Any:
    torch.clear_autocast_cache()  # an outer autocast holds casts of the weights as they were
    return part()
