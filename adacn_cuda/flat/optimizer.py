"""What both optimizers share: keeping flat buffers in step with groups, parameters and state."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from operator import is_
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Size, Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from .. import backends
from ..monitor import SkipMonitor
from . import checkpoint, options
from .buckets import Bucket
from .options import Group
from .sharding import local, local_like
from .slots import Slot, check_no_overlap, describe
from .state import State, watch
from .table import capturing

B = TypeVar("B", bound=Bucket)


class FlatOptimizer(Optimizer, Generic[B]):
    NAME: ClassVar[str]
    SKIP_MESSAGE: ClassVar[str]

    def __init__(self, params: ParamsT, defaults: Group, backend: str, **fixed: Any) -> None:
        backends.check_name(backend)
        self._fixed = {"backend": backend, **fixed}  # options that checkpoints leave alone
        self._monitor = SkipMonitor(self.SKIP_MESSAGE)
        self._start_empty()
        self._check_groups([defaults])
        self._constructed = False
        super().__init__(params, defaults | checkpoint.stamp(self.NAME))
        self._constructed = True
        self._sync()

    # What a subclass provides.

    def _check_groups(self, groups: Sequence[Group]) -> object:
        raise NotImplementedError

    def _common_options(self) -> Iterable[str]:
        """The options that hold for the whole optimizer."""
        raise NotImplementedError

    def _check_slot(self, slot: Slot) -> None:
        raise NotImplementedError

    def _state_shapes(self, param: Tensor) -> dict[str, Size]:
        raise NotImplementedError

    def _make_buckets(self, members: list[list[Slot]]) -> list[B]:
        raise NotImplementedError

    def _skipped(self) -> Tensor:
        raise NotImplementedError

    def _bucket_key(self, slot: Slot) -> Hashable:
        return slot.device, slot.dtype, slot.sharding

    def _shared_state(self, entries: Sequence[dict[str, Any]]) -> dict[str, Tensor]:
        """Adopts, from these entries, the state that every parameter repeats."""
        return {}

    # The public interface.

    @property
    def backend(self) -> str:
        """The backend in use. With parameters on several devices, their backends joined by "+"."""
        self._sync()
        names = dict.fromkeys(bucket.backend.name for bucket in self._buckets)
        return "+".join(names) or self._fixed["backend"]

    @property
    def skipped(self) -> Tensor:
        """How many updates were dropped because of NaN or inf, as a tensor on the device."""
        self._sync()
        return self._skipped().long() if self._buckets else torch.tensor(0)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options.check_keys(param_group, self.defaults.keys(), self.NAME)
            if self._constructed:  # these may have been edited or loaded since
                for name in self._common_options():
                    param_group.setdefault(name, self.param_groups[0][name])
        super().add_param_group(param_group)
        try:
            self._check_groups([self.param_groups[0], param_group])
            if self._constructed:
                self._sync()
        except Exception:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        def export(_: Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = checkpoint.export(saved["state"])

        self._sync()
        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the whole checkpoint, then copies it into the buffers that are already there."""
        entries: dict[Any, Any] = {}
        before = self.param_groups

        def withhold(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            entries.update(self._check_checkpoint(saved))
            return {**saved, "state": {}}  # torch would cast it all to the parameters' dtypes

        def adopt(_: Optimizer) -> None:
            for old, new in zip(before, self.param_groups, strict=True):
                for key, value in old.items():
                    if isinstance(value, Tensor) and key in self.defaults:  # graphs may follow it
                        value.detach().fill_(float(new[key]))
                        new[key] = value
            self.state = defaultdict(dict, entries)
            self._sync()
            self._monitor = self._fresh_monitor()

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(adopt, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._sync()
        state = defaultdict(dict, checkpoint.export(self.state))
        return {
            **super().__getstate__(),
            "state": state,
            "_fixed": self._fixed,
            "_monitor": self._fresh_monitor(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_fixed" in state:  # unpickling, as opposed to load_state_dict
            self._start_empty()
            self._constructed = True

    # Keeping in step.

    def _start_empty(self) -> None:
        self._buckets: list[B] = []
        self._retired: list[B] = []  # replaced, but a CUDA graph may still write to them
        self._layout: object = None
        self._members: list[list[Tensor]] = []
        self._stateless: list[Tensor] = []
        self._watched: State | None = None
        self._generation = 0

    def _drop_buffers(self) -> None:
        for slot in (slot for bucket in self._buckets for slot in bucket.slots):
            for key in self._state_shapes(slot.param):
                del self.state[slot.param][key]
        self._buckets, self._layout = [], None

    def _fresh_monitor(self) -> SkipMonitor:
        return SkipMonitor(self.SKIP_MESSAGE, known=self.skipped.item())

    def _check_checkpoint(self, saved: dict[str, Any]) -> dict[Any, Any]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                "this is not an optimizer's state_dict: it needs state and param_groups"
            )
        checkpoint.check_groups(saved["param_groups"], self.param_groups, self.NAME)
        try:
            self._check_groups(saved["param_groups"])
        except KeyError as missing:
            raise ValueError(f"the checkpoint's groups have no {missing}") from None
        keys = (key for group in saved["param_groups"] for key in group["params"])
        params = (param for group in self.param_groups for param in group["params"])
        owners = dict(zip(keys, params, strict=True))
        entries = {}
        for key, entry in saved["state"].items():
            if key not in owners:  # the user's own
                entries[key] = copy.deepcopy(entry)
            if key not in owners or not entry:
                continue
            shapes = self._state_shapes(owners[key])
            checkpoint.check_entry(entry, shapes, f"the checkpoint of parameter {key}")
            entries[owners[key]] = {
                name: value if name in shapes else copy.deepcopy(value)
                for name, value in entry.items()
            }
        self._describe(entries)
        return entries

    def _sync(self) -> None:
        """Makes the buffers match whatever has happened to groups, parameters or state."""
        if not self._in_sync():
            with torch.inference_mode(False), torch.no_grad():
                self._rebuild()

    def _state_in_sync(self) -> bool:
        same = self.state is self._watched and len(self.param_groups) == len(self._members)
        return same and not self.state.edits.pending  # type: ignore[attr-defined]

    def _in_sync(self) -> bool:
        if not self._state_in_sync():
            return False
        for group, members in zip(self.param_groups, self._members, strict=True):
            if len(group["params"]) != len(members) or not all(map(is_, group["params"], members)):
                return False
        if any(param.requires_grad or param.grad is not None for param in self._stateless):
            return False
        return all(bucket.table.in_place() for bucket in self._buckets)

    def _describe(self, state: dict[Tensor, Any]) -> tuple[list[Slot], list[Tensor]]:
        """A slot for each parameter that trains or has state. Frozen ones cost no memory."""
        slots, stateless, position = [], [], 0
        seen: set[int] = set()
        for index, group in enumerate(self.param_groups):
            for param in group["params"]:
                if id(param) in seen:
                    continue
                if param.requires_grad or param.grad is not None or state.get(param):
                    slots.append(describe(param, index, len(seen), position))
                    self._check_slot(slots[-1])
                    position += param.numel()
                else:
                    stateless.append(param)
                seen.add(id(param))
        check_no_overlap(slots)
        return slots, stateless

    def _rebuild(self) -> None:
        slots, stateless = self._describe(self.state)
        if any(capturing(slot.device) for slot in slots):
            raise RuntimeError("the parameters have changed; take one eager step before capturing")
        for slot in slots:
            if entry := self.state.get(slot.param):
                shapes = {k: s for k, s in self._state_shapes(slot.param).items() if k in entry}
                checkpoint.check_entry(entry, shapes, f"the state of parameter {slot.ordinal}")

        layout = slots, list(map(self._bucket_key, slots)), len(self.param_groups)
        if layout == self._layout:
            for bucket in self._buckets:
                bucket.table.locate()
        else:
            members = defaultdict(list)
            for slot in slots:
                members[self._bucket_key(slot)].append(slot)
            buckets = self._make_buckets(list(members.values()))
            self._retired += [bucket for bucket in self._buckets if bucket.table.captured]
            self._buckets, self._layout = buckets, layout
        self._adopt_state()
        self._members = [list(group["params"]) for group in self.param_groups]
        self._stateless = stateless
        self._generation += 1

    def _adopt_state(self) -> None:
        """Copies `self.state` into the buffers, and replaces it with views of them."""
        entries = dict(self.state)
        shared = self._shared_state([e for key, e in entries.items() if isinstance(key, Tensor)])
        for bucket in self._buckets:
            for i, slot in enumerate(bucket.slots):
                entry, views = entries.get(slot.param, {}), bucket.state(i)
                for key, view in views.items():
                    source = entry.get(key)
                    if source is None or (isinstance(source, Tensor) and source.is_meta):
                        local(view).zero_()
                    else:
                        source = source if isinstance(source, Tensor) else view.new_tensor(source)
                        local(view).copy_(local_like(source, view))
                entries[slot.param] = {**entry, **views, **shared}
        self.state = self._watched = watch(entries)
