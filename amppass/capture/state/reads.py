"""Finds out which attributes the step really reads.

The walk goes by names, so it also reaches a trainer's count of epochs or its flag for saving, which
some code names and none reads. Their guards would retrace the step for nothing. So the class of
each of the program's objects gets hooks on its attributes for the time of the trace.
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
# These go around the hooks.
_BYPASSES = {_HOOK, "getattr_static", "__setattr__"}


def _own(kind: type, name: str) -> Any:
    """A method of the class, behind any hook that it has inherited."""
    return getattr(getattr(kind, name), "amppass_method", getattr(kind, name))


class Reads:
    def __init__(self, context: TraceContext) -> None:
        self._context, self._thread = context, threading.get_ident()
        # All by the id of a `__dict__`, which several objects may share.
        self._watched: dict[int, Snapshot] = {}
        self._names: dict[int, set[str]] = collections.defaultdict(set)
        self._whole: set[int] = set()
        self._written: set[tuple[int, str]] = set()
        # The names that count as read on any object.
        self._anywhere: set[str] = set()
        self._is_listening, self._is_blind = True, False
        self._hooked: set[Snapshot] = set()

    def watch(self, attributes: Snapshot, kind: Snapshot | None) -> None:
        """`kind` is the snapshot of the object's class, if that can be changed."""
        lookup = kind and _own(kind.owner, _HOOK)
        if kind and (lookup is _read or type(lookup) is types.FunctionType):
            if kind not in self._hooked:
                self._hooked.add(kind)
                kind.install(_HOOK, self._read_hook(lookup))
                kind.install("__setattr__", self._write_hook(_own(kind.owner, "__setattr__")))
            self._watched[id(attributes.owner)] = attributes
        else:
            self._whole.add(id(attributes.owner))

    def _read_hook(self, lookup: Any) -> Callable[[Any, str], Any]:
        def hook(instance: Any, name: str) -> Any:
            if not self._is_listening or threading.get_ident() != self._thread:
                return lookup(instance, name)
            self._note(attributes := _read(instance, "__dict__"), name)
            found = lookup(instance, name)
            if lookup is not _read and attributes.get(name, MISSING) is not found:
                self._note_aliases(instance, attributes, name, found)
            return found

        hook.amppass_method = lookup  # type: ignore[attr-defined]
        return hook

    def _write_hook(self, assign: Any) -> Callable[[Any, str, Any], None]:
        def hook(instance: Any, name: str, value: Any) -> None:
            self._written.add((id(_read(instance, "__dict__")), name))
            assign(instance, name, value)

        hook.amppass_method = assign  # type: ignore[attr-defined]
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

    def names_used(self, snapshot: Snapshot) -> set[str] | None:
        """Those of attributes that the object lacks are among them. None stands for any."""
        return self._names[id(snapshot.owner)] | self._anywhere if self._sees(snapshot) else None

    def is_unread(self, snapshot: Snapshot, name: str) -> bool:
        key = id(snapshot.owner)
        is_read = name in self._names[key] or name in self._anywhere
        # An assignment of the value that was there already leaves no change to be found.
        is_unseen = (key, name) in self._written and name not in snapshot.assigned
        return self._sees(snapshot) and not (is_read or is_unseen)

    def _sees(self, snapshot: Snapshot) -> bool:
        """The step may also hold the dict itself."""
        key = id(snapshot.owner)
        is_open = self._is_blind or key in self._whole or key in self._context.reachable.reached
        return key in self._watched and not is_open
