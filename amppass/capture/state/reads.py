"""Finds out which attributes the step really reads.

The walk goes by names, so it also reaches a trainer's count of epochs or its flag for saving, which
some code names and none reads. Their guards would retrace the step for nothing. So the class of
each of the program's objects gets hooks on its attributes for the time of the trace.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from amppass.capture.base import PROGRAM, Names, Owner, names_in, owner
from amppass.capture.recording import TraceContext
from amppass.capture.state.snapshots import MISSING, Snapshot

_HOOK = "__getattribute__"
_read = object.__getattribute__
# These lead to all attributes of an object.
_WHOLE = {"__dict__", "__reduce_ex__", "__reduce__", "__getstate__"}
# With these, a module's own code goes through its `__dict__`, as for `dir` or a replica.
_OF_A_WHOLE_DICT = {"copy", "keys"}
# These go around the hooks.
_BYPASSES = {_HOOK, "getattr_static", "__setattr__"}


def _method(classes: Sequence[type], name: str) -> Any:
    """The first that these classes define, as if none had a hook."""
    members = (vars(each).get(name) for each in classes)
    return next(filter(None, (getattr(each, "amppass_method", each) for each in members)))


def _next_method(kind: type, name: str) -> Callable[[type], Any]:
    """By an object's type, what a hook on `kind` stands for. A subclass may bring a mixin."""
    return functools.cache(lambda own: _method(own.__mro__[own.__mro__.index(kind) :], name))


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
        lookup = kind and _method(kind.owner.__mro__, _HOOK)
        if kind and (lookup is _read or type(lookup) is types.FunctionType):
            if kind not in self._hooked:
                self._hooked.add(kind)
                for name, make in ((_HOOK, self._read_hook), ("__setattr__", self._write_hook)):
                    hook: Any = make(_next_method(kind.owner, name))
                    hook.amppass_method = vars(kind.owner).get(name)
                    kind.install(name, hook)
            self._watched[id(attributes.owner)] = attributes
        else:
            self._whole.add(id(attributes.owner))

    def _read_hook(self, method_for: Callable[[type], Any]) -> Callable[..., Any]:
        def hook(instance: Any, name: str) -> Any:
            lookup = method_for(type(instance))
            if not self._is_listening or threading.get_ident() != self._thread:
                return lookup(instance, name)
            self._note(attributes := _read(instance, "__dict__"), name)
            found = lookup(instance, name)
            if lookup is not _read and attributes.get(name, MISSING) is not found:
                self._note_aliases(instance, attributes, name, found)
            return found

        return hook

    def _write_hook(self, method_for: Callable[[type], Any]) -> Callable[..., Any]:
        def hook(instance: Any, name: str, value: Any) -> None:
            self._written.add((id(_read(instance, "__dict__")), name))
            method_for(type(instance))(instance, name, value)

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
            caller = owner(frame := sys._getframe(2))
            named = names_in(frame.f_code).attributes
            if caller is Owner.TORCH and name == "__dict__" and _OF_A_WHOLE_DICT.isdisjoint(named):
                self._names[key] |= named - _WHOLE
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
