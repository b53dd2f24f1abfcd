"""Takes over the calls of backward() in a closure that was written for torch.optim.LBFGS."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .derivatives import (
    ByParameter,
    Derivatives,
    accumulate_grad,
    graph_of,
    leaves_of,
    refuse_filled_grads,
    refuse_reentrant,
    set_aside_grads,
)
from .undo import Undo, undoing
from .usage import misuse, scalar
from .watcher import Handlers

BACKWARDS = Tensor.backward, torch.autograd.backward


class Request(NamedTuple):
    """The arguments of either backward()."""

    tensors: Any
    seeds: Any = None
    retain_graph: bool | None = None
    create_graph: bool = False
    inputs: Any = None

    @classmethod
    def of(cls, tensors: Any, *args: Any, **kwargs: Any) -> "Request":
        renamed = {"seeds" if name.startswith("grad") else name: v for name, v in kwargs.items()}
        return cls(_listed(tensors), *args, **renamed)

    def loss(self, with_graph: bool) -> Tensor:
        if any(seed is not None for seed in _listed(self.seeds)):
            raise misuse("gave backward() a gradient, which leaves no loss to judge a step by")
        return reduce(torch.add, (scalar(t, with_graph).reshape(()) for t in self.tensors))


def _listed(given: Any) -> list[Any]:
    if isinstance(given, dict):
        return list(given.values())
    return [given] if given is None or isinstance(given, Tensor) else list(given)


def _clear(leaves: Iterable[Tensor]) -> None:
    for leaf in leaves:
        leaf.grad = None


def _pass_on(
    backward: Callable[[], None], params: Collection[Tensor], nodes: Any, undo: Undo
) -> None:
    """A backward() for other leaves alone, unless one of its nodes hides parameters."""
    set_aside_grads(params, undo)
    backward()
    refuse_filled_grads(params, nodes)


class Backwards:
    """Those of one closure. The loss is the sum of what they get, and the gradient is what the
    closure leaves in `p.grad`, so its clipping counts.
    """

    def __init__(self) -> None:
        self.ours: list[bool] = []  # for each call, whether it reached the optimizer's parameters
        self.losses: list[Tensor] = []
        self.filled: dict[Tensor, Tensor] = {}  # the parameters' `grad`
        self._others: dict[Tensor, None] = {}  # the other leaves that got one
        self._builds_on_grad = self._zeroed = False

    def first(
        self,
        params: Collection[Tensor],
        differentiate: Callable[[Tensor, Sequence[Tensor], Sequence[Tensor], bool], Derivatives],
        undo: Undo,
    ) -> Handlers:
        """`differentiate` takes a loss, parameters, other leaves, and whether to keep the graph."""

        def backward(func: Any, *args: Any, **kwargs: Any) -> None:
            request = Request.of(*args, **kwargs)
            nodes = graph_of(*request.tensors)
            refuse_reentrant(type(node).__name__ for node in nodes)
            leaves = leaves_of(nodes)
            leaves += [t for t in request.tensors if t.is_leaf and t.requires_grad]
            if request.inputs is not None:
                leaves = _listed(request.inputs)
            reached = [leaf for leaf in leaves if leaf in params]
            others = [leaf for leaf in leaves if leaf not in params]
            if leaves and not reached:
                self.ours.append(False)
                return undoing(partial(_pass_on, partial(func, *args, **kwargs), params, nodes))
            self._check_earlier(params, undo)
            with torch.enable_grad():
                loss = request.loss(with_graph=True)
            wanted = [p for p in params if p.requires_grad] if request.inputs is None else reached
            retains = bool(request.retain_graph or request.create_graph)
            derivatives = differentiate(loss, wanted, others, retains)
            self.ours.append(True)
            self.losses.append(loss.detach())
            self._builds_on_grad = request.create_graph
            self._others |= dict.fromkeys(others)
            accumulate_grad(derivatives.gradients | derivatives.others)
            self.filled = {p: p.grad for p in params if p.grad is not None}

        def zero(func: Any, tensor: Tensor) -> Tensor:
            self._zeroed |= any(tensor is grad for grad in self.filled.values())
            return func(tensor)

        handlers: Handlers = {Tensor.zero_: zero}
        return handlers | dict.fromkeys(BACKWARDS, backward)

    def _check_earlier(self, params: Collection[Tensor], undo: Undo) -> None:
        """The curvature and the trial cover the losses seen here, so the gradient must too."""
        if self._builds_on_grad:
            raise misuse("builds on backward(create_graph=True); use torch.autograd.grad there")
        if self._zeroed or any(param.grad is None for param in self.filled):
            raise misuse("discards the gradient of an earlier backward(); use torch.autograd.grad")
        if not self.losses:
            if any(param.grad is not None and param.grad.any() for param in params):
                raise misuse("adds to a gradient from outside it; call zero_grad() first")
            undo.append(partial(_clear, params))

    def gradients(self, params: Iterable[Tensor]) -> ByParameter:
        """Call it once the closure has returned."""
        self.filled = {p: p.grad for p in params if p.grad is not None}
        return {param: param.grad for param in params}

    def again(self, losses: list[Tensor], undo: Undo) -> Handlers:
        """Collects the losses. Code that reads `grad` finds that of the first run."""
        calls = iter(self.ours)
        grads = self.filled | {t: t.grad.clone() for t in self._others if t.grad is not None}
        set_aside_grads(grads, undo)

        def backward(func: Any, *args: Any, **kwargs: Any) -> None:
            if not next(calls, True):
                return func(*args, **kwargs)
            losses.append(Request.of(*args, **kwargs).loss(with_graph=False).detach())
            for leaf, grad in grads.items():
                leaf.grad = grad

        return dict.fromkeys(BACKWARDS, backward)
