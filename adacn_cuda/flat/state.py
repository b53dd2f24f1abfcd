"""`optimizer.state`, and who owns its memory.

The buckets own it, and never let it move. Users get loans: tensors that show a part of a buffer
under a storage of their own, so that nothing done to one can free what the kernels write to.

- A loan in `optimizer.state` is live. If it is replaced or moved, its values are taken back in.
- Before anything but a step overwrites a buffer, the other loans of it get copies of their own.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from .reader import reader_of, signature
from .sharding import is_dtensor, local, local_like, placed_like

Views = Mapping[Tensor, Mapping[str, Tensor]]  # of the buffers, by parameter and name


class Loan(NamedTuple):
    """A place in `optimizer.state`."""

    entry: dict[str, Any]
    name: str
    tensor: Tensor


def _alias(view: Tensor) -> Tensor:
    """The same memory, under a storage that ends where the view does, as pickle needs too."""
    if not view.numel() or view.device.type not in ("cpu", "cuda"):
        return view.detach() if view.numel() else view.clone()
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def _shows(value: Any, view: Tensor) -> bool:
    if not isinstance(value, Tensor) or is_dtensor(value) != is_dtensor(view):
        return False
    return signature(local(value)) == signature(local(view)) and not value.is_meta


def _references(things: list[Any]) -> int:
    """How many references there are to these, beside this list's."""
    (alone,) = map(sys.getrefcount, [object()])
    return sum(map(sys.getrefcount, things)) - alone * len(things)


class State:
    def __init__(self) -> None:
        self._entries: dict[Any, Any] = defaultdict(dict)
        self._out: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._open: bool
        self.replace(self._entries)

    def open(self) -> dict[Any, Any]:
        """The dictionary that users see. From now until they let go of it, `edited` looks."""
        if not self._open and not self._reader.unchanged(self._parts()):
            # Someone moved a loan through an alias, and steps may have been taken since.
            for loan, view in zip(self._parts(), self._views, strict=True):
                loan.data = _alias(local(view))
        self._open = True
        return self._entries

    def replace(self, entries: dict[Any, Any]) -> None:
        self._entries = entries if isinstance(entries, defaultdict) else defaultdict(dict, entries)
        self._watch({}, [])
        self._replaced = True

    def edited(self) -> bool:
        """Whether `adopt` is due. It costs nothing unless someone could have made an edit."""
        if not self._open:
            return False
        places, names, tensors = self._places, self._names, self._tensors
        if (
            self._replaced
            or not all(map(is_, map(self._entries.get, self._params), self._owned))
            or not all(map(is_, map(dict.get, places, names), tensors))
            or not self._reader.unchanged(self._parts())
        ):
            return True
        self._open = _references(self._lent) != self._own_references
        return False

    def adopt(self, views: Views, initial: Mapping[str, float]) -> None:
        """Copies what the entries hold into the buffers, and puts loans of those in its place."""
        fills = self._fills(views, initial)
        # A loan that is still in its place stays the same object, wherever it has been moved to.
        places = zip(self._places, self._names, self._tensors, strict=True)
        kept = {(id(entry), name): t for entry, name, t in places if entry.get(name) is t}
        self._watch({}, [])
        self._replaced = True  # until the end
        overwritten = {local(view).data_ptr() for view, _ in fills}
        self._detach(lambda part: part.data_ptr() in overwritten)
        for view, source in fills:
            if isinstance(source, Tensor):
                local(view).copy_(local_like(source, view))
            else:
                local(view).fill_(source)

        loans: list[Loan] = []
        lent: dict[int, Tensor] = {}
        seen: set[int] = set()
        for param, named in views.items():
            entry = self._entries[param]
            if id(entry) in seen or not isinstance(entry, dict):
                entry = self._entries[param] = dict(entry)
            seen.add(id(entry))
            for name, view in named.items():
                if id(view) not in lent:
                    lent[id(view)] = self._lend(view, kept.get((id(entry), name)))
                entry[name] = lent[id(view)]
                loans.append(Loan(entry, name, entry[name]))
        self._watch(views, loans)

    def export(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        """Plain dictionaries, with new loans. What users have put there comes through as it is."""
        views = dict(zip(map(id, self._tensors), self._views, strict=True))

        def exported(value: Any) -> Any:
            return self._lend(views[id(value)]) if id(value) in views else value

        return {
            key: {k: exported(v) for k, v in entry.items()} if isinstance(entry, dict) else entry
            for key, entry in entries.items()
        }

    def detach_exports(self) -> None:
        live = set(map(id, self._parts()))
        self._detach(lambda part: id(part) not in live)

    def _fills(self, views: Views, initial: Mapping[str, float]) -> list[tuple[Tensor, Any]]:
        """What each view must be set to. Of several entries that share one, an edited one wins."""
        found: dict[int, tuple[str, Tensor, list[Any]]] = {}
        for param, named in views.items():
            entry = self._entries[param]
            for name, view in named.items():
                values = found.setdefault(id(view), (name, view, []))[2]
                if (value := entry.get(name)) is not None and not getattr(value, "is_meta", False):
                    values.append(value)
        fills = []
        for name, view, values in found.values():
            edits = (value for value in values if not _shows(value, view))
            if (source := next(edits, None if values else initial.get(name, 0))) is not None:
                fills.append((view, source))
        return fills

    def _lend(self, view: Tensor, reused: Tensor | None = None) -> Tensor:
        if reused is not None and _shows(reused, view):
            return reused
        part = _alias(local(view))
        if (
            reused is not None
            and type(reused) is type(view) is Tensor
            and reused.is_meta == view.is_meta
        ):
            reused.data = part
            part = reused
        self._out[id(part)] = part
        return placed_like(part, view, view.shape)

    def _detach(self, chosen: Callable[[Tensor], bool]) -> None:
        for key, part in list(self._out.items()):
            if chosen(part):
                part.data = part.clone()
                del self._out[key]

    def _parts(self) -> list[Tensor]:
        return list(map(local, self._tensors)) if self._sharded else self._tensors

    def _watch(self, views: Views, loans: list[Loan]) -> None:
        self._params = list(views)
        self._owned = [self._entries[param] for param in views]
        self._views = [view for named in views.values() for view in named.values()]
        self._places = [loan.entry for loan in loans]
        self._names = [loan.name for loan in loans]
        self._tensors = [loan.tensor for loan in loans]
        self._sharded = any(map(is_dtensor, self._tensors))
        self._reader = reader_of(self._parts())
        self._open, self._replaced = True, False

        distinct = {id(tensor): tensor for tensor in self._tensors}.values()
        shards = [local(tensor) for tensor in distinct if is_dtensor(tensor)]
        self._lent = [self._entries, *self._owned, *distinct, *shards]
        # An entry is in `_entries` and `_owned`. A loan is in its entry, `_places` and `_tensors`.
        self._own_references = 1 + 2 * len(self._owned) + 3 * len(loans) + len(shards)
