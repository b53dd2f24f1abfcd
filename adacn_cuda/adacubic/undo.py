"""Temporary changes that are taken back wherever Ctrl-C lands."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ..interrupts import uninterrupted

T = TypeVar("T")
# Each entry is added before its change is made, and may run twice, or without the change.
Undo = list[Callable[[], object]]


def undoing(work: Callable[[Undo], T]) -> T:
    """Runs `work`, and then what it has listed, last first.

    A `with` block cannot promise that: an interrupt may land inside its entry or its exit.
    """
    undo: Undo = []
    try:
        result = work(undo)
        _unwind(undo)
    except BaseException as error:
        uninterrupted(partial(_recover, error, undo))
        raise
    return result


def _unwind(undo: Undo) -> None:
    while undo:
        undo[-1]()
        undo.pop()


def _recover(error: BaseException, undo: Undo) -> None:
    # A generator's context manager that was cut short runs its exit whenever it is collected,
    # which for torch's would put a mode back on the stack. Let that happen before the cleaning.
    trace = error.__traceback__
    while trace:
        frame, trace = trace.tb_frame, trace.tb_next
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator is not None:
                generator.close()
    _unwind(undo)
