"""The gradient of a loss and its Hessian-vector products, from autograd."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from . import internals
from .hooks import Hooks
from .internals import HookTable
from .shortcuts import SHORTCUTS, Gradients
from .undo import Undo, undoing

ByParameter = dict[Tensor, Tensor | None]
# The loss averages the rounding errors of many narrow operations, so it is steadier than any one.
AVERAGING = 1 / 16
TF32_EPS = 2.0**-10
REENTRANT = (
    "AdaCubic cannot reach the weights inside a reentrant checkpoint ({}), which runs a backward "
    "pass of its own. Pass use_reentrant=False to torch.utils.checkpoint, or in Hugging Face, "
    "gradient_checkpointing_kwargs={{'use_reentrant': False}}"
)


class NoSecondDerivative(RuntimeError):
    WAYS_OUT = (
        "Pass hessian_every=None, which needs none, or write that part of the model with ordinary "
        "torch operations"
    )

    @classmethod
    def of(cls, operation: str, error: Exception | None = None) -> "NoSecondDerivative":
        fault = "has none" if error is None else f"cannot give one ({error})"
        return cls(f"AdaCubic needs second derivatives, and {operation} {fault}. {cls.WAYS_OUT}")


class Setting(NamedTuple):
    """What the run of the closure means for differentiating its loss."""

    grad: Callable[..., Any] = torch.autograd.grad
    hooks: Iterable[HookTable] = ()  # of the tensors that it made
    thorough: bool = True  # spends time on checks and messages that need not be repeated
    judged: bool = True  # a trial follows, which needs `noise`
    retains: bool = False  # keeps the graph for another loss


def graph_of(*tensors: Tensor) -> list[Any]:
    nodes = list({tensor.grad_fn: None for tensor in tensors if tensor.grad_fn})
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def leaves_of(nodes: Iterable[Any]) -> list[Tensor]:
    return [
        node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")
    ]


def is_custom(node: Any) -> bool:
    return isinstance(node, FunctionCtx)


def add_into(totals: ByParameter, gradients: ByParameter) -> None:
    """Not in place, since autograd may return one tensor for several parameters."""
    new = [g.detach() if g is not None and g.requires_grad else g for g in gradients.values()]
    if totals:
        pairs = zip(map(totals.get, gradients), new, strict=True)
        new = [a if b is None else b if a is None else a + b for a, b in pairs]
    totals.update(zip(gradients, new, strict=True))


def accumulate_grad(gradients: ByParameter) -> None:
    """As backward() does. Each `grad` gets memory of its own, since the closure may edit it."""
    for leaf, gradient in gradients.items():
        if gradient is not None:
            new = gradient.detach()
            leaf.grad = new.clone() if leaf.grad is None else leaf.grad + new


def _name(node: Any) -> str:
    return type(node).__name__.removesuffix("Backward" if is_custom(node) else "")


def _uses_tf32(names: set[str]) -> bool:
    convolves, multiplies = internals.CONVOLUTION in names, not names.isdisjoint(internals.MATMULS)
    return (convolves and torch.backends.cudnn.conv.fp32_precision == "tf32") or (  # type: ignore[attr-defined]
        multiplies and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )


class Derivatives:
    def __init__(
        self,
        loss: Tensor,
        params: Sequence[Tensor],
        second_order: bool,
        setting: Setting = Setting(),  # noqa: B008
        others: Sequence[Tensor] = (),
    ) -> None:
        """`others` are leaves that get a gradient too, in `self.others`, and no curvature."""
        self._loss, self._params, self._setting = loss, params, setting
        self._second_order = second_order
        self._hooks = Hooks()
        self._running: list[str] = []  # the names of the watched nodes that have not finished
        reads = second_order or setting.judged or setting.thorough
        self._nodes = graph_of(loss) if reads else []
        kinds = list(map(type, self._nodes))
        name_of = {kind: kind.__name__ for kind in set(kinds)}
        names = list(map(name_of.__getitem__, kinds))
        self.noise = self._noise(names) if setting.judged else 0.0
        self.gradients = undoing(partial(self._differentiate, names, others))
        if not reads and any(gradient is None for gradient in self.gradients.values()):
            refuse_reentrant(type(node).__name__ for node in graph_of(loss))

    def _differentiate(
        self, names: Sequence[str], others: Sequence[Tensor], undo: Undo
    ) -> ByParameter:
        refuse_reentrant(names)
        any_custom = any(issubclass(kind, FunctionCtx) for kind in set(map(type, self._nodes)))
        custom = list(filter(is_custom, self._nodes)) if any_custom else []
        # autograd skips a node that seems to lead to no parameter, though it may hold some.
        if custom and self._setting.thorough and not others:
            ours = set(self._params)
            others = [leaf for leaf in leaves_of(self._nodes) if leaf not in ours]
        if custom:
            set_aside_grads(self._params, undo)
        if self._second_order:
            self._prepare(names, custom, undo)
        # With a seed that requires grad, every differentiable backward leaves a graph.
        seed = torch.ones_like(self._loss, requires_grad=self._second_order)
        options: dict[str, Any] = {"create_graph": self._second_order}
        options["retain_graph"] = self._second_order or self._setting.retains
        grad: Any = partial(self._grad, [self._loss], [seed], **options)
        self._slopes = gradients = grad([*self._params, *others], muted=False)
        refuse_filled_grads(self._params if custom else (), custom)
        self.others = {leaf: gradients.pop(leaf) for leaf in others}
        if self._hooks.edited:
            self._hooks.edited = False
            self._slopes = grad(self._params, muted=True)
        return gradients

    def _prepare(self, names: Sequence[str], custom: Sequence[Any], undo: Undo) -> None:
        self._hooks.add(filter(None, map(internals.hooks_of, self._params)))
        self._hooks.add(self._setting.hooks)
        for node, shortcut in zip(self._nodes, map(SHORTCUTS.get, names), strict=True):
            if shortcut:
                undo.append(node.register_hook(partial(shortcut, node)).remove)
        for node in custom:
            handle = node.register_hook(partial(self._require_graph, _name(node)))
            undo.append(handle.remove)
            self._hooks.add([internals.table_of(handle)], but=handle.id)  # a module's own
        self._follow(custom, undo)

    def _follow(self, nodes: Iterable[Any], undo: Undo) -> None:
        """Keeps track of which of `nodes` is running, so that an error can be laid at its door."""
        running = self._running
        for node in nodes:
            name = _name(node)
            undo.append(node.register_prehook(lambda _, name=name: running.append(name)).remove)
            undo.append(node.register_hook(lambda *_, name=name: running.remove(name)).remove)

    def _require_graph(self, name: str, inputs: Gradients, outputs: Gradients) -> None:
        """A backward that cannot be differentiated drops the graph, or ends it in an error."""
        results = [grad for grad in inputs if grad is not None]
        fed = any(grad is not None and grad.requires_grad for grad in outputs)
        cut = not any(grad.requires_grad for grad in results)
        ends = any(type(g.grad_fn).__name__ == internals.ONCE_DIFFERENTIATED for g in results)
        if results and fed and (cut or ends) and not self._hooks.edited:
            raise NoSecondDerivative.of(name)

    def _noise(self, names: Sequence[str]) -> float:
        """The loss's relative rounding error, going by the narrowest types that made it."""
        eps = max(torch.finfo(t).eps for t in {self._loss.dtype, *(p.dtype for p in self._params)})
        pairs = zip(self._nodes, names, strict=True) if internals.CAST in names else ()
        casts = (node for node, name in pairs if name == internals.CAST)
        for dtype in set(map(internals.result_dtype, casts)):
            eps = max(eps, torch.finfo(dtype).eps * (AVERAGING if dtype.itemsize <= 2 else 1))
        if self._loss.is_cuda and self._loss.dtype == torch.float32 and _uses_tf32(set(names)):
            eps = max(eps, TF32_EPS * AVERAGING)
        return 2 * eps

    def product(self, probes: Sequence[Tensor], last: bool) -> ByParameter:
        """The Hessian times a vector, which has one part for each parameter."""
        pairs = zip(self._slopes.values(), probes, strict=True)
        curved = [(g, z) for g, z in pairs if g is not None and g.requires_grad]
        if not curved:
            return {}
        slopes, seeds = zip(*curved, strict=True)

        def multiply(undo: Undo) -> ByParameter:
            self._follow(graph_of(*slopes) if self._setting.thorough else (), undo)
            retains = self._setting.retains or not last
            return self._grad(slopes, seeds, self._params, muted=True, retain_graph=retains)

        try:
            return undoing(multiply)
        except (NoSecondDerivative, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise NoSecondDerivative.of("an operation", error) from error

    def _grad(
        self, outputs: Any, seeds: Any, inputs: Sequence[Tensor], muted: bool, **options: Any
    ) -> ByParameter:
        def run(undo: Undo) -> Any:
            self._hooks.gate(undo, muted)
            if torch.is_autocast_enabled(device := self._loss.device.type):
                undo.append(partial(torch.set_autocast_enabled, device, True))
                torch.set_autocast_enabled(device, False)
            return self._setting.grad(outputs, inputs, seeds, allow_unused=True, **options)

        try:
            return dict(zip(inputs, undoing(run), strict=True))
        except (NoSecondDerivative, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            if not self._running:
                raise
            raise NoSecondDerivative.of(self._running[-1], error) from error


def refuse_reentrant(names: Iterable[str]) -> None:
    if internals.REENTRANT_CHECKPOINT in names:
        raise RuntimeError(REENTRANT.format("use_reentrant=True"))


def set_aside_grads(params: Iterable[Tensor], undo: Undo) -> None:
    grads = {param: param.grad for param in params}
    undo.append(partial(_set_grads, grads))
    _set_grads({param: None for param, grad in grads.items() if grad is not None})


def _set_grads(grads: ByParameter) -> None:
    for param, grad in grads.items():
        param.grad = grad


def refuse_filled_grads(params: Iterable[Tensor], nodes: Iterable[Any]) -> None:
    """After `set_aside_grads`, only a backward pass inside one of `nodes` can have filled any."""
    if any(param.grad is not None for param in params):
        names = sorted({_name(node) for node in nodes if is_custom(node)})
        raise RuntimeError(REENTRANT.format(" or ".join(names)))
