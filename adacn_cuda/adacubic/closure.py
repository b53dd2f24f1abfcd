"""Runs AdaCubic's closure twice, so that the second time differs only in the weights."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import internals, recurrent
from .backward import Backwards
from .derivatives import ByParameter, Derivatives, Setting
from .modules import Keeping, Modules, Roots, named_by, owns
from .outside import OutsideResults
from .randomness import Draws, Sharing
from .substitutes import SUBSTITUTES
from .undo import Undo, undoing
from .usage import USAGE, scalar
from .watcher import Handlers, Inspector, Watcher

# Where a module may be about to change its state: it writes in place, or keeps a detached result.
_IN_PLACE = [name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")]
_KEEPING = [*_IN_PLACE, "__setitem__", "__iadd__", "__isub__", "__imul__", "detach"]
STATEFUL = dict.fromkeys(getattr(Tensor, name) for name in _KEEPING)
ATTENTION = F.scaled_dot_product_attention, F.multi_head_attention_forward
_open_grad = internals.opened(torch.autograd.grad)

# Takes a loss, and a function that gives its derivatives for the parameters that it is passed,
# and whether their gradient is final: the closure can neither add to it nor edit it.
Consumer = Callable[[Tensor, Callable[[Sequence[Tensor]], Derivatives], bool], Derivatives]


@dataclass
class Habits:
    """What an optimizer's closures have been seen to do. Watching them takes time."""

    roots: Roots = field(default_factory=Roots)
    takes_backward: dict[object, bool] = field(default_factory=dict)  # by the code of each
    sharing: Sharing = field(default_factory=Sharing)
    bypass: internals.CompilerBypass = field(default_factory=internals.CompilerBypass)
    calls_backward: bool = False
    needs_graph: bool = False  # in the second run too
    drops_in_cudnn: bool = False

    @property
    def compiled(self) -> bool:
        return self.bypass.used


@dataclass
class Part:
    """One closure, and what its second run must repeat."""

    function: Callable[[], Any]
    eager: bool
    watched: bool
    draws: Draws | None
    outside: OutsideResults | None  # only while the closure is new
    backwards: Backwards = field(default_factory=Backwards)
    hooks: list[internals.HookTable] = field(default_factory=list)
    diverted: bool = False  # whether some operation went another way for being watched
    recomputed: bool = False  # and must again, when checkpointing repeats it in the backward pass

    def divert(self) -> None:
        self.diverted = True
        self.recomputed |= internals.may_be_recomputed()


def parts_of(given: Any) -> Sequence[Callable[..., Any]]:
    parts = given if isinstance(given, (list, tuple)) and given else [given]
    if not all(map(callable, parts)):
        raise TypeError(f"AdaCubic.step() needs a closure. {USAGE}")
    return parts


class Closure:
    """The functions whose losses add up to that of one step.

    Each is watched in full the first time that its code is seen. After that, a step that needs
    neither a second derivative nor a second run leaves it alone, unless it calls backward().
    """

    def __init__(
        self, habits: Habits, devices: Iterable[torch.device], second_order: bool, judged: bool
    ) -> None:
        """`devices` are those whose generators to rewind, and `judged` allows `again()`."""
        self._habits, self._devices = habits, devices
        self._second_order, self._judged = second_order, judged
        self._parts: list[Part] = []
        self.modules = self._watch_modules()
        self.seeks_ddp = False

    def first(
        self, function: Callable[..., Any], params: Collection[Tensor], consume: Consumer
    ) -> tuple[Tensor, ByParameter]:
        """Runs one part, and returns its loss and gradient. `consume` may be called many times."""
        habits, code = self._habits, _code_of(function)
        new = code not in habits.takes_backward
        if new:
            takes_backward = _takes_backward(function)
            habits.roots |= {id(m): m for m in named_by(function) if owns(m, params)}
        else:
            takes_backward = habits.takes_backward[code]
        if takes_backward:
            function = partial(function, backward=False)
        # Only an eager run shows the modules. If it bypasses compiled code, which rounds and draws
        # differently, it is taken back: a resumed run must equal one that went straight on.
        rehearses = new and not self._second_order and not self._parts
        if rehearses:
            self.modules = Modules(habits.roots, _call.__code__, Keeping.ALL)
        part = self._plan(function, new)
        result = undoing(partial(self._first, part, params, consume))
        habits.takes_backward[code] = takes_backward
        if rehearses and habits.compiled:
            assert part.draws
            part.draws.rewind([])
            self.modules.reset()
            self.modules, result = self._watch_modules(), None
        while result is None:
            part = self._plan(function, new=False)
            result = undoing(partial(self._first, part, params, consume))
        self._parts.append(part)
        return result

    def _watch_modules(self) -> Modules:
        keeping = Keeping.INPUTS if self._judged else Keeping.NOTHING
        return Modules(self._habits.roots, _call.__code__, keeping)

    def _plan(self, function: Callable[[], Any], new: bool) -> Part:
        habits = self._habits
        replayed = self._judged and (habits.drops_in_cudnn or not habits.compiled)
        watched = new or self._second_order or replayed or habits.calls_backward
        eager = new or self._second_order or (watched and not habits.compiled)
        draws = Draws(self._devices, habits.sharing) if self._judged or new else None
        return Part(function, eager, watched, draws, OutsideResults() if new else None)

    def _first(
        self, part: Part, params: Collection[Tensor], consume: Consumer, undo: Undo
    ) -> tuple[Tensor, ByParameter] | None:
        """Returns None if the closure must be run again, watched."""
        habits, modules = self._habits, self.modules
        backwards, outside = part.backwards, part.outside
        if self._judged or part.eager:
            modules.recall()
        self._enter(part, True, undo)

        def differentiate(
            loss: Tensor, wanted: Any = None, others: Sequence[Tensor] = (), retains: bool = False
        ) -> Derivatives:
            if outside is not None:
                outside.sift(loss, params)
            grad = partial(self._grad, part)
            setting = Setting(grad, part.hooks, outside is not None, self._judged, retains)

            def derive(trained: Sequence[Tensor]) -> Derivatives:
                chosen = trained if wanted is None else wanted
                return Derivatives(loss, chosen, self._second_order, setting, others)

            return consume(loss, derive, wanted is None and outside is None)

        if part.watched:
            handlers = self._diversions(part) | backwards.first(params, differentiate, undo)
            returned = undoing(partial(_call, part, self._watcher(part, handlers)))
        else:
            grads = [param.grad for param in params]
            returned = undoing(partial(_call, part, None))
            if any(p.grad is not grad for p, grad in zip(params, grads, strict=True)):
                habits.calls_backward = True
                for param, grad in zip(params, grads, strict=True):
                    param.grad = grad
                return None

        habits.calls_backward |= bool(backwards.losses)
        habits.needs_graph |= not all(backwards.ours)
        if part.draws:
            part.draws.end()
        if backwards.losses:
            result = reduce(torch.add, backwards.losses), backwards.gradients(params)
            for earlier in self._parts:  # one set will do, and memory stays flat
                earlier.backwards.filled = backwards.filled
        else:
            loss = scalar(returned, with_graph=True)
            result = loss.detach().reshape(()), differentiate(loss).gradients
        if outside is not None:
            scripts = (isinstance(m, torch.jit.ScriptModule) for m in modules.found.values())
            habits.needs_graph |= any(scripts)  # they may differentiate unseen
        return result

    def again(self) -> Tensor:
        """The loss at the moved weights, from the state and the random numbers of the first run."""

        def run(undo: Undo) -> Tensor:
            self.modules.rewind(undo, same_code=not all(part.eager for part in self._parts))
            return reduce(torch.add, [undoing(partial(self._again, p)) for p in self._parts])

        return undoing(run)

    def _again(self, part: Part, undo: Undo) -> Tensor:
        assert part.draws
        part.draws.rewind(undo)
        # Without a graph, compiled code would be compiled again, and might draw differently.
        self._enter(part, self._habits.needs_graph or not part.eager, undo)
        losses: list[Tensor] = []
        handlers, watcher = self._diversions(part), None
        if part.backwards.ours or not part.eager:
            handlers |= part.backwards.again(losses, undo)
        if not part.eager:
            watcher = _around_compiled(handlers) if part.watched else None
        elif part.outside:
            watcher = Inspector(handlers, part.outside.refuse)
        elif part.diverted or part.backwards.ours:
            watcher = Watcher(handlers)
        returned = undoing(partial(_call, part, watcher))
        if part.outside:
            part.outside.refuse(returned)
        return reduce(torch.add, losses or [scalar(returned, False).detach().reshape(())])

    def _enter(self, part: Part, grad: bool, undo: Undo) -> None:
        undo.append(partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        torch.set_grad_enabled(grad)
        if part.eager:
            self._habits.bypass.enter(undo)

    def _watcher(self, part: Part, handlers: Handlers) -> Watcher:
        modules = self.modules
        if not part.eager:
            del handlers[Tensor.zero_]
            return _around_compiled(handlers)

        def stateful(func: Any, *args: Any, **kwargs: Any) -> Any:
            if id(args[0]) not in modules.counters:
                modules.look()
            return func(*args, **kwargs)

        def with_graph(func: Any, *args: Any, **kwargs: Any) -> Any:
            self._habits.needs_graph = True
            return func(*args, **kwargs)

        def register_hook(func: Any, tensor: Tensor, hook: Any) -> Any:
            handle = with_graph(func, tensor, hook)
            part.hooks.append(internals.table_of(handle))
            return handle

        handlers |= {Tensor.retain_grad: with_graph, Tensor.register_hook: register_hook}
        if (outside := part.outside) is not None:

            def inspect(args: Any, kwargs: Any) -> None:
                modules.look()
                outside.take(args, kwargs)

            return Inspector(handlers, inspect, outside.make)
        if self.seeks_ddp:
            return Inspector(handlers, modules.look)
        table: Handlers = dict.fromkeys(STATEFUL, stateful)
        table.update(handlers)
        return Watcher(table)

    def _diversions(self, part: Part) -> Handlers:
        """Keeps to operations with the derivatives needed, and dropout that can be replayed."""
        habits = self._habits

        def substitute(func: Any, *args: Any, **kwargs: Any) -> Any:
            result = SUBSTITUTES[func](func, *args, **kwargs)
            if result is NotImplemented:
                return func(*args, **kwargs)
            part.divert()
            return result

        def attend(func: Any, *args: Any, **kwargs: Any) -> Any:
            if self._second_order:
                return substitute(func, *args, **kwargs)
            # Without a graph, a GPU may choose another kernel, and so draw other masks. Without a
            # mode too, attention modules in eval take a path that rounds and pads differently.
            habits.needs_graph |= not args[0].is_cpu if args else True
            part.diverted |= kwargs.get("training") is False
            return func(*args, **kwargs)

        def recur(func: Any, *args: Any) -> Any:
            call = recurrent.Call.of(args)
            if not recurrent.takes_cudnn(call):
                return func(*args)
            habits.drops_in_cudnn |= call.drops
            if not (self._second_order or (self._judged and call.drops)):
                return func(*args)
            part.divert()
            return recurrent.unrolled(func, call)

        def grad(func: Any, *args: Any, **kwargs: Any) -> Any:
            habits.needs_graph = True
            return self._grad(part, *args, **kwargs)

        handlers: Handlers = dict.fromkeys(recurrent.CELLS, recur)
        if not part.eager:
            return handlers if habits.drops_in_cudnn else {}
        if self._second_order:
            handlers |= dict.fromkeys(SUBSTITUTES, substitute)
        return handlers | dict.fromkeys(ATTENTION, attend) | {torch.autograd.grad: grad}

    def _grad(self, part: Part, *args: Any, **kwargs: Any) -> Any:
        """torch.autograd.grad, with checkpointed code running as it did the first time."""
        bypasses = part.eager and self._habits.compiled
        if not (part.recomputed or bypasses):
            return torch.autograd.grad(*args, **kwargs)

        def run(undo: Undo) -> Any:
            if bypasses:  # which would not reach a GPU's own thread
                threads = torch.autograd.set_multithreading_enabled
                undo.append(partial(threads, torch.autograd.is_multithreading_enabled()))
                threads(False)
            if part.recomputed:
                Watcher(self._diversions(part)).enter(undo)
            return _open_grad(*args, **kwargs)

        return undoing(run)


def _call(part: Part, watcher: Watcher | None, undo: Undo) -> Any:
    torch.clear_autocast_cache()  # an outer autocast holds casts of the weights as they were
    if watcher:
        watcher.enter(undo)
    return part.function()


def _around_compiled(handlers: Handlers) -> Watcher:
    return Watcher({func: torch.compiler.disable(handler) for func, handler in handlers.items()})


def _takes_backward(function: Callable[..., Any]) -> bool:
    try:
        return "backward" in inspect.signature(function).parameters
    except ValueError:  # a built-in, such as a tensor's method
        return False


def _code_of(function: Any) -> object:
    while isinstance(function, partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", type(function))
