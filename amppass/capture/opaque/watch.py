"""Finds what an opaque function changes by itself in the state that the trace holds.

That is looked for in every call, since a function may assign in some calls only.

1. A slot that the step reads gets its old value back, and the new one is a result of the call.
2. A container or an array is put back too. From then on each use of it is an opaque call, so the
   step and the function share the real one, and the change is made again at its place.
3. So it is with a tensor that the step reads later. If it has read it already, that is refused.
4. It must not read what the step has written by then. If it does, the step is traced again.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from amppass import _torch
from amppass.capture.base import Owner, file_owner, names_in
from amppass.capture.guards import Source
from amppass.capture.opaque.tripwire import Tripwire, address_of
from amppass.capture.recording import RealTensors, TraceContext, Values
from amppass.capture.replay import CallValues, Template, Templates
from amppass.capture.state import (
    MISSING,
    ContainerProxy,
    SequenceSnapshot,
    Snapshot,
    Walker,
    is_array,
)

# A longer container is too costly to copy in every call. It is shared if the function names it.
_MOST_ITEMS = 4096


class Slot(NamedTuple):
    kind: type[Snapshot]
    owner: Any
    key: Any

    def load(self) -> Any:
        return self.kind.load(self.owner, self.key)

    def store(self, value: Any) -> None:
        self.kind.store(self.owner, self.key, value)


class Table(NamedTuple):
    kind: type[Snapshot]
    find: Template
    # The keys that the step may read, or None for all. It may read new ones by these names.
    keys: frozenset[Any] | None
    names: frozenset[str]


class Change(NamedTuple):
    """A change in place, to the object at this path."""

    path: str
    redo: Callable[[], None]
    # It is a tensor that the step has read before the call, and its old values are lost.
    is_too_late: bool = False


@dataclasses.dataclass
class Watched:
    tables: list[Table] = dataclasses.field(default_factory=list)
    # By path.
    containers: dict[str, Template] = dataclasses.field(default_factory=dict)
    tensors: dict[str, Template] = dataclasses.field(default_factory=dict)
    read_before: frozenset[str] = frozenset()
    # The tensors that the step has written by then, and those whose `.grad` it has used.
    written: list[Template] = dataclasses.field(default_factory=list)
    with_grads: list[Template] = dataclasses.field(default_factory=list)


class Watch:
    """The state as one call finds it."""

    def __init__(self, watched: Watched, call: CallValues) -> None:
        self._watched, self._call = watched, call
        owners = ((table, table.find(call)) for table in watched.tables)
        self._tables = [(table, owner, _slots(table, owner)) for table, owner in owners]
        held = ((path, find(call)) for path, find in watched.containers.items())
        self._containers = [(path, each, copy.copy(each)) for path, each in held]
        held = ((path, find(call)) for path, find in watched.tensors.items())
        self._tensors = [(path, x, _torch.version(x)) for path, x in held if not x.is_inference()]

    def tripwire(self) -> contextlib.AbstractContextManager[Any]:
        written = {address_of(find(self._call)): True for find in self._watched.written}
        with_grads = {id(find(self._call)) for find in self._watched.with_grads}
        return Tripwire(written, with_grads) if written or with_grads else contextlib.nullcontext()

    def assigned(self) -> list[tuple[Slot, Any]]:
        """Each slot that has been assigned since, with its old value."""
        found = []
        for table, owner, before in self._tables:
            if not differs(now := _slots(table, owner), before):
                continue
            for key in before | now:
                is_new = key not in before and key in table.names
                is_read = table.keys is None or key in table.keys or is_new
                if is_read and now.get(key, MISSING) is not before.get(key, MISSING):
                    found.append((Slot(table.kind, owner, key), before.get(key, MISSING)))
        return found

    def take_back_changes(self) -> list[Change]:
        changes = [
            Change(path, lambda: None, path in self._watched.read_before)
            for path, tensor, version in self._tensors
            if _torch.version(tensor) != version
        ]
        for path, container, before in self._containers:
            if differs(container, before):
                redo = functools.partial(_refill, container, copy.copy(container))
                changes.append(Change(path, redo))
                _refill(container, before)
        return changes


def _slots(table: Table, owner: Any) -> dict[Any, Any]:
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    return {key: table.kind.load(owner, key) for key in table.keys or ()}


def differs(now: Any, before: Any) -> bool:
    """Whether a container holds other objects than a copy of it, or an array other values."""
    if is_array(type(now)):
        return now.tobytes() != before.tobytes()
    if isinstance(now, set):
        return now != before
    if isinstance(now, dict) and differs(now.values(), before.values()):
        return True
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _refill(container: Any, contents: Any) -> None:
    if is_array(type(container)):
        container[...] = contents
    elif isinstance(container, dict):
        container.clear()
        container.update(contents)
    else:
        SequenceSnapshot.refill(container, contents)


class WatchPlanner:
    def __init__(
        self,
        context: TraceContext,
        walker: Walker,
        tensors: RealTensors,
        values: Values,
        templates: Templates,
    ) -> None:
        self._context, self._walker, self._tensors = context, walker, tensors
        self._values, self._templates = values, templates

    def plan(self, earlier: Watched | None = None) -> Watched:
        """All that the step has reached so far. `earlier` is what it had reached at the call."""
        find, names = self._templates.source, self._walker.program_names
        watched, owners = Watched(), {at for _, at in self._context.reachable.optimizers}
        for snapshot in self._walker.snapshots.values():
            source, keys = snapshot.source, self._walker.reached_keys(snapshot)
            is_torchs = source.name.endswith(_torch.HOOK_TABLE_SUFFIXES) or (
                source.is_inside(owners) and "params" not in snapshot.original
            )
            is_unused = keys == frozenset() and not source.variable.isidentifier()
            if not (isinstance(snapshot, SequenceSnapshot) or is_torchs or is_unused):
                watched.tables.append(Table(type(snapshot), find(source), keys, names))
        for container, source, _ in self._containers():
            if _size(container) <= _MOST_ITEMS and not source.is_inside(owners):
                watched.containers[source.path] = find(source)
        for buffer in self._values.inputs:
            if buffer.source and self._context.reachable.source_of(buffer.real):
                watched.tensors[buffer.source.path] = find(buffer.source)
                watched.written += [find(buffer.source)] * buffer.is_written
        watched.with_grads = [find(x.source) for x in self._tensors.touched.values() if x.grad]
        at_call = earlier or watched
        watched.written, watched.with_grads = at_call.written, at_call.with_grads
        watched.read_before = frozenset(at_call.tensors)
        return watched

    def share_with(self, function: Any, is_past: bool = False) -> None:
        """Start over if a function of the user's names a container that no watch would do for.

        That is a long one, or one that the step has changed, since that is put off until its end.
        With `is_past`, the call lies behind, so only the length counts.
        """
        names = _names_from(function, self._walker)
        for container, source, is_changed in self._containers():
            name = next((each.name for each in source.lineage() if each.name), "").strip("<>")
            if name in names and ((is_changed and not is_past) or _size(container) > _MOST_ITEMS):
                self._context.history.make_opaque(source.path, has_effect=True)

    def _containers(self) -> Iterator[tuple[Any, Source, bool]]:
        """Each with whether the step has changed it."""
        reachable = self._context.reachable
        for each in self._walker.snapshots.values():
            if isinstance(each, SequenceSnapshot):
                yield each.owner, each.source, bool(each.assigned or each.changes(each.initial))
        for proxy in reachable.unread:
            if type(proxy) is ContainerProxy and not isinstance(proxy.amppass_value, tuple):
                yield proxy.amppass_value, proxy.amppass_source, proxy.amppass_access.is_changed
        for array, _, source in reachable.arrays:
            yield array, source, False


def _size(container: Any) -> int:
    return container.size if is_array(type(container)) else len(container)


def _names_from(function: Any, walker: Walker) -> set[str]:
    """What a function names, and the user's functions and methods that go by one of those names."""
    known = collections.defaultdict(list)
    for snapshot in walker.snapshots.values():
        for name, value in snapshot.original.items():
            if type(value) is types.FunctionType:
                known[value.__name__ if name == "cell_contents" else name].append(value.__code__)
    found, pending = set[str](), [getattr(function, "__code__", None)]
    while pending:
        if (code := pending.pop()) and file_owner(code.co_filename) is Owner.USER:
            fresh = {*names_in(code).attributes, *names_in(code).globals, *code.co_freevars} - found
            found |= fresh
            pending += [each for name in fresh for each in known[name]]
            pending += [each for each in code.co_consts if type(each) is types.CodeType]
    return found
