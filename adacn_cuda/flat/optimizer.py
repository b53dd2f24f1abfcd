"""What both optimizers share: keeping flat buffers in step with groups, parameters and state."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import backends
from ..devices import capturing
from ..monitor import SkipMonitor
from . import checkpoint, options, rates
from .bucket import Bucket
from .options import Group
from .schema import Schema
from .slots import Slot, check_no_overlap, describe
from .state import State

B = TypeVar("B", bound=Bucket[Any])
F = TypeVar("F", bound=Callable[..., Any])


def eager(method: F) -> F:
    """Keeps torch.compile out of a method, and keeps its type."""
    return torch.compiler.disable(method)


class FlatOptimizer(Optimizer, Generic[B]):
    FORMAT: ClassVar[checkpoint.Format]
    SKIP_MESSAGE: ClassVar[str]
    _known: set[int]  # the identities of the parameters
    _group: "dist.ProcessGroup | None" = None
    _group_known = False  # whether it was named, or found not to be needed

    def __init__(self, params: ParamsT, defaults: Group, backend: str, **fixed: Any) -> None:
        backends.check_name(backend)
        self._fixed = {"backend": backend, **fixed}  # options that checkpoints leave alone
        self._start_empty()
        self._check_groups([defaults])
        self._constructed = False
        super().__init__(params, defaults | self.FORMAT.stamp())
        self._constructed = True
        self._sync()
        if trainer := rates.calling_trainer():
            rates.warn_if_dropped(trainer.args, self.param_groups)

    # What a subclass provides.

    def _schema(self) -> Schema:
        raise NotImplementedError

    def _check_groups(self, groups: Sequence[Group]) -> object:
        raise NotImplementedError

    def _common_options(self) -> Iterable[str]:
        """The options that hold for the whole optimizer."""
        raise NotImplementedError

    def _check_slot(self, slot: Slot) -> None:
        raise NotImplementedError

    def _make_buckets(self, members: list[list[Slot]]) -> list[B]:
        raise NotImplementedError

    def _skipped(self) -> Tensor:
        raise NotImplementedError

    def _started(self) -> bool:
        """Whether any step has been counted. It waits for the device."""
        raise NotImplementedError

    def _schema_of(self, groups: Sequence[Group]) -> Schema:
        """That of an optimizer with these groups, which a checkpoint brings."""
        return self._schema()

    def _bucket_key(self, slot: Slot) -> Hashable:
        return slot.device, slot.dtype, slot.sharding

    def _initial_state(self) -> Mapping[str, float]:
        """The buffers that do not start at 0."""
        return {}

    # The public interface.

    @property
    def state(self) -> Any:
        return self._state.open()

    @state.setter
    def state(self, entries: dict[Any, Any]) -> None:
        self._state.replace(entries)

    @property
    def backend(self) -> str:
        """The backend in use. With parameters on several devices, their backends joined by "+"."""
        self._sync()
        return self._backend_names()

    def _backend_names(self) -> str:
        names = dict.fromkeys(bucket.backend.name for bucket in self._buckets)
        return "+".join(names) or self._fixed["backend"]

    @property
    def skipped(self) -> Tensor:
        """How many updates were dropped because of NaN or inf, as a tensor on the device."""
        self._sync()
        return self._skipped().long() if self._buckets else torch.tensor(0)

    def set_process_group(self, group: "dist.ProcessGroup | None") -> None:
        """Names the ranks that take each step together, or with None says that this one is alone.

        For AdaCN they hold the other parts of the model, and for AdaCubic the rest of the batch.
        """
        if not (group is None or isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                f"group must be a ProcessGroup with this rank in it, or None: {group!r}"
            )
        self._group, self._group_known = group, True

    def add_param_group(self, param_group: Group) -> None:
        """Takes time for this group alone. The buffers grow when they are next needed."""
        groups = self.param_groups
        if isinstance(param_group, dict):
            options.check_keys(param_group, self.defaults.keys(), self.FORMAT.optimizer)
            if self._constructed:  # these may have been edited or loaded since
                for name in self._common_options():
                    param_group.setdefault(name, groups[0][name])
        self.param_groups = [group | {"params": []} for group in groups[:1]]
        try:
            super().add_param_group(param_group)  # which would look through every parameter
        finally:
            self.param_groups = groups
        self._check_groups([*groups[:1], param_group])
        added = set(map(id, param_group["params"]))
        if not added.isdisjoint(self._known) and not added.isdisjoint(map(id, self._params())):
            raise ValueError("some parameters appear in more than one parameter group")
        if self._constructed:
            self._describe([param_group], {}, len(self._known))
        self._known |= added
        groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        def export(_: Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = self._state.export(saved["state"])

        self._sync()
        self._fresh = not self._started()
        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the whole checkpoint, then copies it into the buffers that are already there."""
        entries: dict[Any, Any] = {}
        before = self.param_groups

        def withhold(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            saved = self.FORMAT.read(saved)
            try:
                self._check_groups(saved["param_groups"])
            except KeyError as missing:
                raise ValueError(f"the checkpoint's groups have no {missing}") from None
            schema = self._schema_of(saved["param_groups"])
            entries.update(checkpoint.entries_of(saved, self.param_groups, schema))
            self._describe(self.param_groups, entries)
            return {**saved, "state": {}}  # torch would cast it all to the parameters' dtypes

        def adopt(_: Optimizer) -> None:
            for old, new in zip(before, self.param_groups, strict=True):
                for key, value in old.items():
                    if isinstance(value, Tensor) and key in self.defaults:  # graphs may follow it
                        value.detach().fill_(float(new[key]))
                        new[key] = value
            self.state = entries
            self._sync()
            self._fresh = not self._started()
            self._monitor = SkipMonitor(self.SKIP_MESSAGE, known=self.skipped.item())

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(adopt, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __repr__(self) -> str:
        return super().__repr__().replace("(", f"(\nbackend: {self._backend_names()}", 1)

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        return {
            **super().__getstate__(),
            "state": defaultdict(dict, self._state.export(self.state)),
            "_fixed": self._fixed,
            "_monitor": SkipMonitor(self.SKIP_MESSAGE, known=self.skipped.item()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fixed" in state:  # unpickling, as opposed to load_state_dict
            self._start_empty()
            self._constructed, self._known = (
                True,
                {id(p) for g in state["param_groups"] for p in g["params"]},
            )
            self.FORMAT.upgrade([state["defaults"], *state["param_groups"]], state["state"])
        super().__setstate__({key: value for key, value in state.items() if key != "state"})
        self.state = state["state"]

    # Keeping in step.

    def _start_empty(self) -> None:
        self._state = State()
        self._monitor = SkipMonitor(self.SKIP_MESSAGE)
        self._buckets: list[B] = []
        self._retired: list[B] = []  # replaced, but a CUDA graph may still write to them
        self._layout: object = None
        self._members: list[list[Tensor]] | None = None  # None forces a rebuild
        self._stateless: list[Tensor] = []
        self._known = set()
        self._fresh = False  # whether a state_dict of no steps may be out, which must stay so

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _begin_step(self) -> None:
        self._sync()
        if self._fresh:
            with torch.inference_mode(False):
                self._state.detach_exports()
            self._fresh = False

    def _sync(self) -> None:
        """Makes the buffers match whatever has happened to groups, parameters or state."""
        if not self._in_sync():
            with torch.inference_mode(False), torch.no_grad():
                self._rebuild()

    def _in_sync(self) -> bool:
        if self._members is None or len(self.param_groups) != len(self._members):
            return False
        for group, members in zip(self.param_groups, self._members, strict=True):
            if len(group["params"]) != len(members) or not all(map(is_, group["params"], members)):
                return False
        if any(param.requires_grad or param.grad is not None for param in self._stateless):
            return False
        return all(bucket.table.in_place() for bucket in self._buckets) and not self._state.edited()

    def _describe(
        self, groups: Sequence[Group], state: dict[Any, Any], first: int = 0
    ) -> tuple[list[Slot], list[Tensor]]:
        """A slot for each parameter that trains or has state. Frozen ones cost no memory."""
        slots, stateless, position = [], [], 0
        seen: set[int] = set()
        for index, group in enumerate(groups):
            for param in group["params"]:
                if id(param) in seen:
                    continue
                if param.requires_grad or param.grad is not None or state.get(param):
                    slots.append(describe(param, index, first + len(seen), position))
                    self._check_slot(slots[-1])
                    position += param.numel()
                else:
                    stateless.append(param)
                seen.add(id(param))
        check_no_overlap(slots)
        return slots, stateless

    def _rebuild(self) -> None:
        slots, stateless = self._describe(self.param_groups, self.state)
        if any(capturing(slot.device) for slot in slots):
            raise RuntimeError("the parameters have changed; take one eager step before capturing")
        schema = self._schema()
        for slot in slots:
            if entry := self.state.get(slot.param):
                schema.check_shapes(entry, slot.param, f"the state of parameter {slot.ordinal}")

        self._members = None  # until the end
        layout = slots, list(map(self._bucket_key, slots))
        if layout != self._layout:
            members = defaultdict(list)
            for slot, key in zip(*layout, strict=True):
                members[key].append(slot)
            buckets = self._make_buckets(list(members.values()))
            self._retired += [bucket for bucket in self._buckets if bucket.table.captured]
            self._buckets, self._layout = buckets, layout
        views: dict[Tensor, dict[str, Tensor]] = {}
        for bucket in self._buckets:
            if not bucket.table.in_place():
                bucket.table.locate()
            views |= {slot.param: bucket.state(i) for i, slot in enumerate(bucket.slots)}
        self._state.adopt(views, self._initial_state())
        self._stateless, self._known = stateless, set(map(id, self._params()))
        self._members = [list(group["params"]) for group in self.param_groups]
