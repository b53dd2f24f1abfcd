"""The gradient of a loss and its Hessian-vector products, from autograd."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .shortcuts import SHORTCUTS, Gradients

ByParameter = dict[Tensor, Tensor | None]
NO_SECOND_DERIVATIVE = (
    "AdaCubic needs second derivatives, and {} has none. Write that part of the model with "
    "ordinary torch operations, or use AdaCN"
)
# The loss averages the rounding errors of many narrow operations, so it is steadier than any one.
AVERAGING = 1 / 16
TF32_EPS = 2.0**-10
MATMULS = ("AddmmBackward0", "MmBackward0", "BmmBackward0")


def _nodes(loss: Tensor) -> list[Any]:
    nodes, seen = [loss.grad_fn] if loss.grad_fn else [], set()
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def _uses_tf32(names: set[str]) -> bool:
    convolves = "ConvolutionBackward0" in names
    return (convolves and torch.backends.cudnn.conv.fp32_precision == "tf32") or (  # type: ignore[attr-defined]
        not names.isdisjoint(MATMULS) and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


def _require_graph(name: str, inputs: Gradients, outputs: Gradients) -> None:
    """A backward that cannot be differentiated drops the graph, or ends it in an Error node."""
    results = [grad for grad in inputs if grad is not None]
    fed = any(grad is not None and grad.requires_grad for grad in outputs)
    cut = not any(grad.requires_grad for grad in results)
    if results and fed and (cut or any(type(g.grad_fn).__name__ == "Error" for g in results)):
        raise RuntimeError(NO_SECOND_DERIVATIVE.format(name))


@contextmanager
def _differentiating(loss: Tensor) -> Iterator[None]:
    try:
        with torch.autocast(loss.device.type, enabled=False):
            yield
    except RuntimeError as error:
        if "derivative for" in str(error) or "double backward" in str(error):
            raise RuntimeError(NO_SECOND_DERIVATIVE.format(f"an operation ({error})")) from error
        raise


def add_into(totals: ByParameter, gradients: ByParameter) -> None:
    """Not in place, since autograd may return one tensor for several parameters."""
    for param, gradient in gradients.items():
        total = totals.get(param)
        if gradient is not None:
            total = gradient.detach() if total is None else total + gradient.detach()
        totals[param] = total


class Derivatives:
    def __init__(self, loss: Tensor, params: Sequence[Tensor], second_order: bool) -> None:
        self._loss, self._params = loss, params
        nodes = _nodes(loss)
        names = [type(node).__name__ for node in nodes]
        self.noise = self._noise(nodes, names)
        with ExitStack() as hooks, _differentiating(loss):
            for node, name in zip(nodes, names, strict=True) if second_order else ():
                if isinstance(node, BackwardCFunction):
                    hook = partial(_require_graph, name.removesuffix("Backward"))
                    hooks.enter_context(node.register_hook(hook))
                elif name in SHORTCUTS:
                    hooks.enter_context(node.register_hook(partial(SHORTCUTS[name], node)))
            # With a seed that requires grad, every differentiable backward leaves a graph.
            seed = torch.ones_like(loss, requires_grad=second_order)
            self.gradients = self._grad([loss], [seed], create_graph=second_order)

    def _noise(self, nodes: Sequence[Any], names: Sequence[str]) -> float:
        """The loss's relative rounding error, going by the narrowest types that made it."""
        eps = max(torch.finfo(t).eps for t in {self._loss.dtype, *(p.dtype for p in self._params)})
        casts = (node for node, name in zip(nodes, names, strict=True) if name == "ToCopyBackward0")
        for dtype in {cast._input_metadata[0].dtype for cast in casts}:
            eps = max(eps, torch.finfo(dtype).eps * (AVERAGING if dtype.itemsize <= 2 else 1))
        if self._loss.is_cuda and self._loss.dtype == torch.float32 and _uses_tf32(set(names)):
            eps = max(eps, TF32_EPS * AVERAGING)
        return 2 * eps

    def product(self, probes: Sequence[Tensor], last: bool) -> ByParameter:
        """The Hessian times a vector, which has one part for each parameter."""
        grads = self.gradients.values()
        pairs = [
            (g, z) for g, z in zip(grads, probes, strict=True) if g is not None and g.requires_grad
        ]
        if not pairs:
            return {}
        with _differentiating(self._loss):
            return self._grad(*zip(*pairs, strict=True), retain_graph=not last)

    def _grad(self, outputs: Any, seeds: Any, **options: bool) -> ByParameter:
        grads = torch.autograd.grad(outputs, self._params, seeds, allow_unused=True, **options)
        return dict(zip(self._params, grads, strict=True))
