"""Keeps the user's gradient hooks out of the curvature."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor

from .internals import HookTable
from .undo import Undo


class Hooks:
    """Those that are now in some tensors' and nodes' tables."""

    def __init__(self) -> None:
        self._hooks: dict[int, tuple[HookTable, Callable[..., Any]]] = {}
        self.edited = False  # whether any has changed a gradient

    def add(self, tables: Iterable[HookTable], but: int | None = None) -> None:
        for table in tables:
            self._hooks |= {key: (table, hook) for key, hook in table.items() if key != but}

    def gate(self, undo: Undo, muted: bool) -> None:
        for key, (table, hook) in self._hooks.items():
            undo.append(partial(_replace, table, key, hook))
            _replace(table, key, _ignore if muted else partial(self._observe, hook))

    def _observe(self, hook: Callable[..., Any], given: Any, *rest: Any) -> Any:
        if isinstance(given, Tensor):
            given = given.detach()  # as after an ordinary backward()
        result = hook(given, *rest)
        if result is None or result is given:
            return None
        self.edited |= isinstance(result, Tensor) or not all(map(is_, result, given))
        return result


def _replace(table: HookTable, key: int, hook: Callable[..., Any]) -> None:
    if key in table:  # a hook may remove itself
        table[key] = hook


def _ignore(*gradients: object) -> None:
    pass
