"""`optimizer.state`: views of the flat buffers, in dictionaries that notice edits."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class Edits:
    pending: bool = False


def _noticed(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.edits.pending = True
        return getattr(super(Watched, self), name)(*args, **kwargs)

    return method


class Watched:
    """Trainers move state by assigning to it, and users reset it by clearing it."""

    edits: Edits
    __setitem__, __delitem__, __ior__ = map(_noticed, ("__setitem__", "__delitem__", "__ior__"))
    clear, pop, popitem = map(_noticed, ("clear", "pop", "popitem"))
    setdefault, update = map(_noticed, ("setdefault", "update"))


class Entry(Watched, dict):  # type: ignore[misc]
    edits = Edits()  # for copies, which nobody watches

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class State(Watched, defaultdict):  # type: ignore[misc]
    edits = Edits()

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))


def watch(entries: dict[Any, Any]) -> State:
    edits = Edits()

    def watched(entry: dict[str, Any]) -> Entry:
        result = Entry(entry)
        result.edits = edits
        return result

    state = State(
        dict, {key: watched(e) if isinstance(e, dict) else e for key, e in entries.items()}
    )
    state.edits = edits
    return state
