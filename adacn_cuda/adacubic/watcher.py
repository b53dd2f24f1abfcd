"""Stands between one thread's code and the torch operations that it calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .undo import Undo

# A handler takes the operation and then its arguments.
Handlers = dict[Any, Callable[..., Any]]
_KNOCK = torch.empty(0, device="cpu")


class Watcher(TorchFunctionMode):
    """Gives the operations in `handlers` to those. torch.compile can trace through it."""

    def __init__(self, handlers: Handlers) -> None:
        self.handlers = handlers  # it keeps them, and empties them when it leaves
        handlers[Tensor.is_signed] = self._answer
        self._answered = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.handlers:
            return self.handlers[func](func, *args, **kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def enter(self, undo: Undo) -> None:
        undo += self.handlers.clear, self._leave  # the handlers lead back to this object
        self.__enter__()

    def _leave(self) -> None:
        """torch takes a mode off its stack around each operation, so an interrupt may have too."""
        while self._is_on():
            self.__exit__(None, None, None)

    def _is_on(self) -> bool:
        self._answered = False
        _KNOCK.is_signed()
        return self._answered

    def _answer(self, func: Any, tensor: Tensor) -> bool:
        self._answered = True
        return func(tensor)


class Inspector(Watcher):
    """Also shows every operation to `before`, and its result to `after`."""

    def __init__(
        self,
        handlers: Handlers,
        before: Callable[[Any, Any], None],
        after: Callable[[Any], None] | None = None,
    ) -> None:
        super().__init__(handlers)
        self._before, self._after = before, after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.is_signed:  # which may be this object's own knock
            self._before(args, kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if self._after:
            self._after(result)
        return result
