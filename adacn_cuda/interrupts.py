"""Keeps Ctrl-C, and a scheduler's notice to stop, from landing in the middle of a change."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
SIGNALS = [number for number in signal.Signals if number.name in NAMES]


def uninterrupted(work: Callable[[], T]) -> T:
    """Runs `work` to its end, and then the Python handlers of the signals that came meanwhile."""
    if threading.current_thread() is not threading.main_thread():  # the only one with handlers
        return work()
    handlers: dict[int, Any] = {n: h for n in SIGNALS if callable(h := signal.getsignal(n))}
    held: list[tuple[int, FrameType | None]] = []
    working = True

    def hold(number: int, frame: FrameType | None) -> None:
        if working:
            held.append((number, frame))
        else:  # another signal has cut the restoring short
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        return work()
    finally:
        try:
            for number, handler in reversed(handlers.items()):
                signal.signal(number, handler)
        finally:
            working = False
        for number, frame in held:
            handlers[number](number, frame)
