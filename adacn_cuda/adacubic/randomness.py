"""Lets a second run draw the numbers that the first one drew from the global generators."""

import operator
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from .undo import Undo

LISTENING = 0.02, 0.5  # the least and the most seconds spent on telling whose a generator is


class Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    same: Callable[[Any, Any], bool]

    def has_left(self, state: Any) -> bool:
        return not self.same(self.get(), state)


TORCH = Generator(torch.default_generator.get_state, torch.default_generator.set_state, torch.equal)
PYTHON = Generator(random.getstate, random.setstate, operator.eq)


@cache
def _of_device(device: torch.device) -> Generator:
    module = torch.get_device_module(device)
    get, put = partial(module.get_rng_state, device), partial(module.set_rng_state, device=device)
    return Generator(get, put, torch.equal)


@cache
def _of_numpy(module: Any) -> Generator:
    def same(a: Any, b: Any) -> bool:
        return a[2:] == b[2:] and a[1].tobytes() == b[1].tobytes()

    return Generator(module.get_state, module.set_state, same)


class Sharing:
    """Knows which generators other threads draw from. A rewind would repeat their numbers."""

    def __init__(self) -> None:
        self._threads = 1
        self._shared: dict[Generator, bool] = {}

    def is_shared(self, generator: Generator, seconds: float) -> bool:
        """Nothing records who has drawn. So this thread keeps still, once, and sees who goes on."""
        if (threads := threading.active_count()) == 1:
            return False
        if threads != self._threads:
            self._threads, self._shared = threads, {}
        if generator not in self._shared:
            state = generator.get()
            time.sleep(min(max(2 * seconds, LISTENING[0]), LISTENING[1]))
            self._shared[generator] = generator.has_left(state)
        return self._shared[generator]


class Draws:
    """What is drawn between its making and `end()`."""

    def __init__(self, devices: Iterable[torch.device], sharing: Sharing) -> None:
        generators = [TORCH, PYTHON, *(_of_device(d) for d in devices if d.type != "cpu")]
        if numpy := sys.modules.get("numpy.random"):
            generators.append(_of_numpy(numpy))
        self._starts = [(generator, generator.get()) for generator in generators]
        self._sharing, self._began = sharing, time.perf_counter()

    def end(self) -> None:
        seconds = time.perf_counter() - self._began
        self._starts = [
            (generator, start)
            for generator, start in self._starts
            if generator.has_left(start) and not self._sharing.is_shared(generator, seconds)
        ]

    def rewind(self, undo: Undo) -> None:
        for generator, start in self._starts:
            undo.append(partial(generator.set, generator.get()))
            generator.set(start)
