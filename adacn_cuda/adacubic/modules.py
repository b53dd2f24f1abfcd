"""Finds the modules that a closure runs, and lets them run again from the state that they had."""

import enum
import sys
from collections.abc import Container, Iterator
from functools import partial
from operator import is_
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import DistributedDataParallel

from .internals import buffers_of, children_of, running_ddp
from .undo import Undo

Roots = WeakValueDictionary[int, nn.Module]
TALLY_SIZE = 2**16  # a larger tensor in a plain attribute is taken for data, and not copied
NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
RECURRENT = nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell
HOLDERS = {nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict, *RECURRENT}
_set = object.__setattr__


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def owns(module: nn.Module, params: Container[Tensor]) -> bool:
    return any(param in params for param in module.parameters())


def named_by(function: Any) -> Iterator[nn.Module]:
    """The modules that a function refers to, itself or by way of the functions around it."""
    pending, seen = [function], {id(function)}
    home: Any = None  # the globals of the first function; libraries are not searched
    for thing in pending:
        near: list[Any] = []
        if isinstance(thing, nn.Module):
            yield thing
        elif isinstance(thing, partial):
            near = [thing.func, *thing.args, *thing.keywords.values()]
        elif isinstance(thing, MethodType):
            near = [thing.__self__]
        elif isinstance(thing, FunctionType) and (home := home or thing.__globals__):
            near = [*(thing.__defaults__ or ()), *_enclosed(thing)]
            if thing.__globals__ is home:
                near += [home[name] for name in thing.__code__.co_names if name in home]
        fresh = {id(other): other for other in near if id(other) not in seen}
        seen.update(fresh)
        pending += fresh.values()


def _enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


class Keeping(enum.Enum):
    NOTHING = enum.auto()
    INPUTS = enum.auto()  # the state that a second run could read, for `rewind`
    ALL = enum.auto()  # for `reset` too


class Modules:
    """The modules of one step, and how each was when it was first seen."""

    def __init__(self, roots: Roots, entry: CodeType, keeping: Keeping) -> None:
        """`roots` lasts from step to step. `entry` is the code that calls the closure."""
        self._roots, self._entry, self._keeping = roots, entry, keeping
        self.found: dict[int, nn.Module] = {}
        self.counters: set[int] = set()  # of the batch norms among them
        self._norms: list[nn.Module] = []
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._copies: dict[int, Tensor] = {}
        self._attributes: list[tuple[nn.Module, dict[str, Any], bool]] = []

    def recall(self) -> None:
        for root in list(self._roots.values()):
            self.add(root)

    def ddp_of(self, params: Container[Tensor]) -> DistributedDataParallel | None:
        wrappers = (m for m in self._roots.values() if isinstance(m, DistributedDataParallel))
        return next((wrapper for wrapper in wrappers if owns(wrapper, params)), None)

    def look(self, *_: object) -> None:
        """Called from within an operation: adds the modules whose methods have led to it."""
        running: dict[int, nn.Module] = {}
        frame: FrameType | None = sys._getframe(2)
        while frame and frame.f_code is not self._entry:
            if isinstance(owner := frame.f_locals.get("self"), nn.Module):
                if id(owner) in self.found and not running:
                    break
                running[id(owner)] = owner
                if frame.f_code.co_name == "__init__":  # it has no state yet, nor have its parts
                    running.clear()
            frame = frame.f_back
        for module in reversed(running.values()):
            self.add(module, running)
        if (wrapper := running_ddp()) is not None:
            self.add(wrapper, running)

    def add(self, root: nn.Module, running: Container[int] = ()) -> None:
        """Those that are `running` may be half way through a change of their attributes."""
        found, keeps = self.found, self._keeping is not Keeping.NOTHING
        pending = [root]
        for module in pending:
            if module is None or id(module) in found:
                continue
            found[id(module)] = module
            pending += children_of(module)
            if module is root or isinstance(module, DistributedDataParallel):
                self._roots[id(module)] = module
            if keeps:
                self._keep(module, id(module) not in running)

    def _keep(self, module: nn.Module, at_rest: bool) -> None:
        stock_norm = isinstance(module, NORMS) and type(module).forward is nn.BatchNorm1d.forward
        if stock_norm and module.track_running_stats and self._keeping is Keeping.INPUTS:
            self._norms.append(module)  # it never reads statistics that it has written
            self.counters.add(id(buffers_of(module).get("num_batches_tracked")))
            return
        if _may_carry_state(type(module)):
            self._attributes.append((module, vars(module).copy(), at_rest))
        if buffers_of(module):
            self._copy_buffers(module)

    def _copy_buffers(self, module: nn.Module) -> None:
        for name, buffer in buffers_of(module).items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                if id(buffer) not in self._copies:
                    self._copies[id(buffer)] = buffer.detach().clone()
                self._buffers.append((module, name, self._copies[id(buffer)]))

    def rewind(self, undo: Undo, same_code: bool) -> None:
        """Puts copies in place of the modules' state. A compiled model needs `same_code`."""
        for norm in self._norms:
            if same_code:
                self._copy_buffers(norm)
            else:
                undo.append(partial(_set, norm, "track_running_stats", True))
                _set(norm, "track_running_stats", False)
        for module, name, copy in self._buffers:
            if name in (buffers := buffers_of(module)):
                undo.append(partial(buffers.__setitem__, name, buffers[name]))
                buffers[name] = copy
        for module, before in self._carrying_state():
            undo.append(partial(_set, module, "__dict__", vars(module)))
            _set(module, "__dict__", {name: _scratch(value) for name, value in before.items()})

    def reset(self) -> None:
        """Takes the modules back for good."""
        for module, name, copy in self._buffers:
            buffer = buffers_of(module)[name]
            if buffer is None or buffer.shape != copy.shape or buffer.requires_grad:
                buffers_of(module)[name] = copy
            elif not buffer.equal(copy):
                buffer.copy_(copy)
        for module, before in self._carrying_state():
            _set(module, "__dict__", before)

    def _carrying_state(self) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
        """Those that have put a new tensor in a plain attribute, as an RNN may its state."""
        for module, before, at_rest in self._attributes:
            now = vars(module)
            if len(now) == len(before) and all(map(is_, now.values(), before.values())):
                continue
            changed = [value for name, value in now.items() if value is not before.get(name)]
            if next(tensors_in(changed), None) is not None:
                yield module, before if at_rest else now


def _may_carry_state(kind: type) -> bool:
    """torch's plain layers keep none in their attributes. Its containers may be given some."""
    if kind.__module__.startswith("torch.nn.modules."):
        return kind in HOLDERS
    return not issubclass(kind, (LazyModuleMixin, DistributedDataParallel))


def _scratch(value: Any) -> Any:
    """A count that is kept in place must stay in step with a sum that is not."""
    tally = isinstance(value, Tensor) and not value.requires_grad and value.numel() <= TALLY_SIZE
    return value.clone() if tally else value
