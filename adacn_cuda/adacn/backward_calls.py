"""What a gradient hook cannot see: where its backward pass starts, and when it ends.

torch has no hook on `torch.autograd.backward` or on `GradScaler.scale`. So both are wrapped, for as
long as some optimizer steps in the backward pass. The wrappers only take notes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

SCALED = "adacn_cuda.scaled"  # in the metadata of a scaled loss's node


class Graph(NamedTuple):
    leaves: set[int]  # the identities of the tensors that it reaches
    scaled: bool
    reenters: bool  # reentrant checkpoints, which give gradients in parts and read weights again


def _nodes_of(tensors: Any) -> list[Any]:
    if isinstance(tensors, Tensor):
        return (
            [torch.autograd.graph.get_gradient_edge(tensors).node] if tensors.requires_grad else []
        )
    if isinstance(tensors, torch.autograd.graph.GradientEdge):
        return [tensors.node]
    return [n for t in tensors for n in _nodes_of(t)] if isinstance(tensors, (list, tuple)) else []


class Call:
    """One call of `backward()`, not counting those that its own nodes make."""

    def __init__(self, roots: Any) -> None:
        self._roots = roots
        self.afterwards: dict[object, Callable[[], None]] = {}

    @functools.cached_property
    def graph(self) -> Graph:
        nodes = _nodes_of(self._roots)
        seen, leaves, scaled, reenters = set(nodes), set(), False, False
        for node in nodes:
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                leaves.add(id(node.variable))
            scaled = scaled or (kind == "MulBackward0" and SCALED in node.metadata)
            reenters = reenters or ("Checkpoint" in kind and isinstance(node, BackwardCFunction))
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    nodes.append(child)
        return Graph(leaves, scaled, reenters)


_running: list[Call] = []  # in any thread
_watchers: set[object] = set()


def call_that_reached(param: Tensor) -> Call | None:
    calls = list(_running)
    if len(calls) == 1:
        return calls[0]
    return next((call for call in calls if id(param) in call.graph.leaves), None)


def _noting_calls(ordinary: Any) -> Any:
    @functools.wraps(ordinary)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._current_graph_task_id() != -1:
            return ordinary(tensors, *args, **kwargs)
        call = Call(tensors)
        try:
            _running.append(call)
            ordinary(tensors, *args, **kwargs)
        finally:
            _running.remove(call)
        for work in call.afterwards.values():
            work()
        return None

    return backward


def _noting_scaled(ordinary: Any) -> Any:
    @functools.wraps(ordinary)
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = ordinary(scaler, outputs)
        for node in _nodes_of(scaled) if scaler.is_enabled() else ():
            node.metadata[SCALED] = True
        return scaled

    return scale


WRAPPED = ((torch.autograd, "backward", _noting_calls), (GradScaler, "scale", _noting_scaled))


def watch(watcher: object) -> None:
    for owner, name, wrap in () if _watchers else WRAPPED:
        setattr(owner, name, wrap(getattr(owner, name)))
    _watchers.add(watcher)


def unwatch(watcher: object) -> None:
    _watchers.remove(watcher)
    for owner, name, _ in () if _watchers else WRAPPED:
        setattr(owner, name, getattr(owner, name).__wrapped__)
