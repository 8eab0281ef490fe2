"""Slots that take no stand-in: the fields of a type written in C, and the parts of torch or Python.

There are thousands, so one is guarded only once the user's own code names it.
"""

from __future__ import annotations

import collections
import functools
import logging
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from amppass.capture.base import Owner, file_owner, module_owner
from amppass.capture.guards import Source
from amppass.capture.recording import TraceContext
from amppass.capture.state.snapshots import MISSING, read_field

PLAIN = (bool, int, float, str, type(None))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType)
# The walk has its own ways into these, or they lead into the interpreter.
_NOT_FIELDS = {
    *("__dict__", "__weakref__", "__class__", "__builtins__", "__traceback__", "__mro__"),
    *("__code__", "__closure__", "__globals__", "__defaults__", "__kwdefaults__", "cell_contents"),
}


class FixedSlots:
    def __init__(self, context: TraceContext) -> None:
        self._context, self._guards = context, context.guards
        # Torch calls a module's `forward` on the user's behalf.
        self._named = {"forward"}
        self._waiting: dict[str, list[Callable[[str], None]]] = collections.defaultdict(list)
        self._namespaces: set[int] = set()
        # Each with its namespace and its name there, any value that was followed, and its path.
        self._routines: list[tuple[Mapping[str, Any], str, str]] = []
        self._followed: list[tuple[Mapping[str, Any], str, Any, str]] = []

    def mention(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._named):
            self._named.add(name)
            for follow in self._waiting.pop(name, ()):
                follow(name)

    def when_named(self, names: Iterable[str], follow: Callable[[str], None]) -> None:
        for name in names:
            if name in self._named:
                follow(name)
            else:
                self._waiting[name].append(follow)

    def add_fields(self, value: Any, source: Source) -> None:
        """Such as a function's `__doc__`, an error's `errno`, or a decimal context's `prec`."""
        kind: Any = type(value)
        self.when_named(_fields(kind), functools.partial(self._field, value, source))

    def _field(self, holder: Any, source: Source, name: str) -> None:
        value = read_field(holder, name) if not isinstance(holder, type) else getattr(holder, name)
        # A field that makes a new object for each reader would never match its guard.
        if value is not MISSING and (type(value) in PLAIN or value is getattr(holder, name)):
            self._follow(value, self._guards.attribute(source, name))

    def add_members(self, holder: type | types.ModuleType, source: Source) -> None:
        """The user may replace a function of torch's, or give one of its classes an attribute."""
        if id(holder) not in self._namespaces:
            self._namespaces.add(id(holder))
            self.when_named(list(vars(holder)), functools.partial(self._member, holder, source))

    def _member(self, holder: Any, source: Source, name: str) -> None:
        members, path = vars(holder), f"{source.path}.{name}"
        if name.startswith("_") or name not in members:
            return
        value = members[name]
        if type(value) in _ROUTINES and not _is_users(value):
            self._routines.append((members, name, path))
        elif _leads_on(holder, value) and path not in self._context.history.concrete:
            self._followed.append((members, name, value, path))
            self._follow(value, self._guards.fetch(self._slot(members, name), path, source, name))

    def finish(self) -> None:
        """The step may have replaced a part for a while, so the guards go by what it has left."""
        for members, name, value, path in self._followed:
            if members.get(name) is not value:
                self._context.history.restart_without(path)
        for members, name, path in self._routines:
            if name in members:
                is_same = f"{self._slot(members, name)} is {self._guards.constant(members[name])}"
                self._guards.require(is_same, f"{path} has been replaced")

    def _slot(self, members: Mapping[str, Any], name: str) -> str:
        return f"{self._guards.constant(members)}[{name!r}]"

    def _follow(self, value: Any, source: Source) -> None:
        reachable = self._context.reachable
        reachable.do_without([reachable.visit(value, source)])


def _is_users(value: Any) -> bool:
    """Whether it is a function or an object of the user's own code."""
    if type(value) is types.FunctionType:
        return file_owner(value.__code__.co_filename) is Owner.USER
    return module_owner(type(value).__module__) is Owner.USER


def _leads_on(holder: Any, value: Any) -> bool:
    if isinstance(holder, type):
        return type(value) in PLAIN or _is_users(value)
    if issubclass(type(value), types.ModuleType):
        return value.__name__.startswith(f"{holder.__name__}.")
    is_function = type(value) is types.FunctionType
    return is_function or issubclass(type(value), (type, logging.Logger))


@functools.lru_cache(maxsize=4096)
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(
        {
            name: None
            for base in kind.__mro__
            if "__slots__" not in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, _DESCRIPTORS) and name not in _NOT_FIELDS
        }
    )
