"""Finds out which attributes the step really reads.

The walk goes by names, so it also reaches a trainer's count of epochs or its flag for saving, which
some code names and none reads. Their guards would retrace the step for nothing. So the class of
each of the program's objects gets a `__getattribute__` for the time of the trace.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from amppass.capture.base import PROGRAM, Names, Owner, names_in, owner
from amppass.capture.recording import TraceContext
from amppass.capture.state.snapshots import MISSING, Snapshot

_HOOK = "__getattribute__"
_read = object.__getattribute__
# These lead to all attributes of an object.
_WHOLE = {"__dict__", "__reduce_ex__", "__reduce__", "__getstate__"}
# These go around the hook, or assign a value that may be there already.
_BYPASSES = {_HOOK, "getattr_static", "setattr", "__setattr__", "delattr", "__delattr__"}


def _own_lookup(kind: type) -> Any:
    """The class's `__getattribute__`, behind any hook that it has inherited."""
    return getattr(kind.__getattribute__, "amppass_lookup", kind.__getattribute__)


class Reads:
    def __init__(self, context: TraceContext) -> None:
        self._context, self._thread = context, threading.get_ident()
        # All by the id of a `__dict__`, which several objects may share.
        self._watched: dict[int, Snapshot] = {}
        self._names: dict[int, set[str]] = collections.defaultdict(set)
        self._whole: set[int] = set()
        # The names that count as read on any object.
        self._anywhere: set[str] = set()
        self._is_listening, self._is_blind = True, False
        self._hooked: set[Snapshot] = set()

    def watch(self, attributes: Snapshot, kind: Snapshot | None) -> None:
        """`kind` is the snapshot of the object's class, if that can be changed."""
        lookup = kind and _own_lookup(kind.owner)
        if kind and (lookup is _read or type(lookup) is types.FunctionType):
            if kind not in self._hooked:
                self._hooked.add(kind)
                kind.install(_HOOK, self._hook_for(lookup))
            self._watched[id(attributes.owner)] = attributes
        else:
            self._whole.add(id(attributes.owner))

    def _hook_for(self, lookup: Any) -> Callable[[Any, str], Any]:
        def hook(instance: Any, name: str) -> Any:
            if not self._is_listening or threading.get_ident() != self._thread:
                return lookup(instance, name)
            self._note(attributes := _read(instance, "__dict__"), name)
            found = lookup(instance, name)
            if lookup is not _read and attributes.get(name, MISSING) is not found:
                self._note_aliases(instance, attributes, name, found)
            return found

        hook.amppass_lookup = lookup  # type: ignore[attr-defined]
        return hook

    def _note_aliases(self, instance: Any, attributes: Any, name: str, found: Any) -> None:
        """A class's own hook may answer for one name with the value of another."""
        if getattr(type(instance), name, MISSING) is not found:
            self._names[id(attributes)].update(k for k, x in attributes.items() if x is found)

    def mention(self, names: Names, code_owner: Owner) -> None:
        """Code with these names is about to run."""
        used = names.attributes | names.globals
        if code_owner in PROGRAM and not _BYPASSES.isdisjoint(used):
            self._anywhere |= names.attributes
            self._is_blind |= code_owner is Owner.USER and _HOOK in used

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """What the walk itself reads does not count."""
        was_listening, self._is_listening = self._is_listening, False
        try:
            yield
        finally:
            self._is_listening = was_listening

    def stop(self) -> None:
        self._is_listening = False

    def _note(self, attributes: dict[str, Any], name: str) -> None:
        key = id(attributes)
        if name in self._names[key]:
            return
        if name in _WHOLE:
            # Torch's modules pick their tables out by name. Our own code takes no value from it.
            if (caller := owner(frame := sys._getframe(2))) is Owner.TORCH and name == "__dict__":
                self._names[key] |= names_in(frame.f_code).attributes - _WHOLE
            elif caller is not Owner.AMPPASS:
                self._whole.add(key)
        elif not self._is_own_write(self._watched.get(key), name, attributes.get(name, MISSING)):
            self._names[key].add(name)

    @staticmethod
    def _is_own_write(snapshot: Snapshot | None, name: str, value: Any) -> bool:
        tables = (snapshot.original, snapshot.initial) if snapshot else ()
        return bool(tables) and all(table.get(name, MISSING) is not value for table in tables)

    def count(self, snapshot: Snapshot, name: str) -> None:
        """The trace depends on the slot, however that is read."""
        self._names[id(snapshot.owner)].add(name)

    def names_read(self, snapshot: Snapshot) -> set[str] | None:
        """None if any may have been read."""
        key = id(snapshot.owner)
        is_known = key in self._watched and key not in self._whole and not self._is_blind
        # The step may hold the dict itself.
        if not is_known or key in self._context.reachable.reached:
            return None
        return self._names[key]

    def is_unread(self, snapshot: Snapshot, name: str) -> bool:
        names = self.names_read(snapshot)
        return names is not None and name not in names and name not in self._anywhere

    def may_be_read(self, snapshot: Snapshot) -> set[str] | None:
        """With the names of the attributes that the object lacks."""
        names = self.names_read(snapshot)
        return None if names is None else names | self._anywhere
