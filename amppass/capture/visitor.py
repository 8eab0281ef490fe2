"""How each kind of value in a slot is guarded, and what stands in for it during the trace."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import enum
import functools
import io
import logging
import math
import numbers
import os
import pathlib
import re
import types
import warnings
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from amppass.capture.formats import as_format
from amppass.capture.frames import PROGRAM, Owner, module_owner, refuse
from amppass.capture.guards import Source
from amppass.capture.history import Restart
from amppass.capture.names import fields_in
from amppass.capture.places import DictPlace, Place, SequencePlace
from amppass.capture.scalars import is_plain_number
from amppass.capture.standins import StandIn
from amppass.capture.tables import Access, Table

if TYPE_CHECKING:
    from amppass.capture.slots import Slots
    from amppass.capture.tracer import Tracer

# Immutable, and guarded by equality.
CONSTANTS = (
    *(type(None), bool, bytes, complex, range, slice, frozenset, type(...), enum.Enum),
    *(re.Pattern, pathlib.PurePath, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_PRIMITIVES = frozenset({int, float, str, bool, bytes, type(None)})
# A longer container of primitives is data, and is compared as a whole.
_MOST_SEPARATE_ITEMS = 32
# Attributes through which a wrapper leads to other values.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_SCHEDULERS = torch.optim.lr_scheduler.LRScheduler
_RAW_MEMORY = (
    bytearray,
    array.array,
    memoryview,
    ctypes.c_int.__mro__[-2],
)  # the base of all ctypes
_LRU_CACHE = type(functools.cache(print))


def _is_numpy_generator(value: Any) -> bool:
    """Whether this is one of NumPy's generators, or a method of one."""
    is_method = type(value) in (types.MethodType, types.BuiltinFunctionType)
    return str(type(value.__self__ if is_method else value).__module__).startswith("numpy.random")


class Visitor:
    def __init__(self, tracer: Tracer, slots: Slots) -> None:
        self._tracer, self._slots, self._guards = tracer, slots, tracer.guards
        # By id: every object reached, where it was first found, and what the step sees of it.
        self.reached: dict[int, tuple[Any, Source, Any]] = {}
        # Objects written in C, whose state cannot be seen.
        self.sealed: dict[int, Source] = {}
        self.arrays: list[tuple[Any, Any, Source]] = []
        self.modules: list[tuple[torch.nn.Module, Source]] = []
        self.optimizers: list[tuple[torch.optim.Optimizer, Source]] = []
        # Stand-ins for changing values, given on the bet that the step does not read them.
        self.unread: list[StandIn] = []

    def source_of(self, value: Any) -> Source | None:
        if issubclass(type(value), StandIn):
            return value.amppass_source if value.amppass_source.variable else None
        found = self.reached.get(id(value))
        return found[1] if found else None

    def visit(self, value: Any, source: Source) -> Any:
        """Guard a slot, and return what the step should find in it."""
        kind = type(value)
        if value is None:  # a number that takes its place will have changed once already
            self._tracer.history.changes(source.path, None)
        if issubclass(kind, CONSTANTS):
            self._guards.require_equal(source, value)
            return value
        if is_plain_number(value):
            return self._number(value, source)
        if issubclass(kind, str):
            if self._gets_stand_in(source, value):
                return self._stand_in(StandIn, value, source)
            self._guards.require_equal(source, value)
            self._slots.mention_attributes(fields_in(value))
            return as_format(value)
        if issubclass(kind, tuple):
            return self._tuple(value, source)
        if id(value) in self.reached:
            _, first, seen = self.reached[id(value)]
            self._guards.require(f"{source} is {first}", f"{source.path} is no longer {first.path}")
            return seen
        self.reached[id(value)] = value, source, value
        seen = self._object(value, source)
        self.reached[id(value)] = self.reached[id(seen)] = value, source, seen
        return seen

    def _number(self, value: Any, source: Source) -> Any:
        if not self._gets_stand_in(source, repr(value)):
            self._guards.require_equal(source, value)
            return value
        self._guards.require_value(source, value, self._guards.has_type(source, value))
        self._tracer.numbers.changing_slots.add(source.path)
        return self._tracer.numbers.from_slot(value, source, type(value))

    def _learning_rate(self, value: Any, source: Source) -> Any:
        real = self._guards.constant((float, int, numbers.Real))
        self._guards.require_value(source, value, f"isinstance({source}, {real})")
        return self._tracer.numbers.from_slot(value, source, float)

    def _gets_stand_in(self, source: Source, fingerprint: Any) -> bool:
        history = self._tracer.history
        return history.changes(source.path, fingerprint) and source.path not in history.concrete

    def _stand_in(self, kind: type[StandIn], value: Any, source: Source) -> StandIn:
        def lose_bet() -> NoReturn:
            # Siblings go the same way, or a list of n strings would take n attempts.
            parent = source.path.rpartition("[")[0] if source.path[-2:-1].isdigit() else source.path
            paths = (stand_in.amppass_source.path for stand_in in self.unread)
            self._tracer.history.concrete.update(path for path in paths if path.startswith(parent))
            raise Restart

        self._require_type(value, source)
        self.unread.append(kind(value, source, lose_bet))
        return self.unread[-1]

    def _table(self, value: Any, source: Source) -> Table | None:
        """None if an earlier trace has found that the step needs the container itself."""
        if source.path in self._tracer.history.concrete:
            return None
        table: Any = self._stand_in(Table, value, source)
        table.amppass_access = Access(self._tracer, value, source, table.amppass_on_use)
        return table

    def _require_type(self, value: Any, source: Source) -> None:
        reason = f"{source.path} was a {type(value).__name__}"
        self._guards.require(self._guards.has_type(source, value), reason, source)

    def _require_identity(self, value: Any, source: Source) -> None:
        self._guards.require(
            f"{source} is {self._guards.constant(value)}", f"{source.path} changed"
        )

    def _items(self, values: list[Any], source: Source, expression: str, keys: Any) -> list[Source]:
        holder, _, table = source.path.rpartition(".")
        is_member = table in ("_modules", "_parameters", "_buffers")
        paths = [f"{holder}.{key}" if is_member else f"{source.path}[{key!r}]" for key in keys]
        return self._guards.unpack(expression, source.path, paths) if values else []

    def _tuple(self, value: tuple[Any, ...], source: Source) -> Any:
        kind = type(value)
        rebuildable = kind is tuple or hasattr(kind, "_fields")
        if _is_bulk(value) or not value or (not rebuildable and _all_primitive(value)):
            if value and rebuildable and (table := self._table(value, source)) is not None:
                return table
            self._guards.require_equal(source, value)
            return value
        self._require_type(value, source)
        self._slots.add_class(kind)
        sources = self._items(list(value), source, str(source), range(len(value)))
        seen = list(map(self.visit, value, sources))
        if all(new is old for new, old in zip(seen, value, strict=True)):
            return value
        return tuple.__new__(kind, seen) if rebuildable else kind(seen)

    def _object(self, value: Any, source: Source) -> Any:
        kind, slots = type(value), self._slots
        if issubclass(kind, torch.Tensor):
            self._tracer.tensors.reach(value, source)
            slots.add_instance(value, source, fetch=False)
            return self._tracer.sizes.stand_in(value, source)
        elif issubclass(kind, dict):
            is_log = (
                value
                and _all_primitive(value)
                and not source.path.endswith(_NO_LOGS)
                and "params" not in value
            )
            if (
                self._tracer.history.changes(source.path, len(value))
                and is_log
                and (table := self._table(value, source)) is not None
            ):
                return table
            self._dict(value, source)
        elif issubclass(kind, (list, collections.deque, set)):
            return self._sequence(value, source)
        elif kind is types.FunctionType:
            code = self._guards.constant(value.__code__)
            self._guards.require(f"{source}.__code__ is {code}", f"{source.path} changed")
            slots.add_function(value, source)
        elif issubclass(kind, type):
            self._require_identity(value, source)
            slots.add_class(value)
        elif issubclass(kind, types.ModuleType):
            self._require_identity(value, source)
            if module_owner(value.__name__) in PROGRAM or value in (math, os):
                slots.add_module(value)
            if value is warnings:
                return types.SimpleNamespace(
                    **vars(warnings) | {"warn": self._tracer.host_calls.warn}
                )
        elif _is_numpy_generator(value):
            return self._forbidden(value, source, "draws from NumPy's random generator", _DRAW_CURE)
        elif kind is types.BuiltinFunctionType:
            return self._builtin(value, source)
        elif hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
            return self._forbidden(value, source, "advances an iterator", _ITERATOR_CURE)
        elif kind.__module__ == "numpy" and hasattr(kind, "tobytes"):
            return self._array(value, source)
        else:
            return self._instance(value, source)
        return value

    def _instance(self, value: Any, source: Source) -> Any:
        kind = type(value)
        self._require_type(value, source)
        if issubclass(kind, logging.Logger | logging.LoggerAdapter):
            return value
        if issubclass(kind, torch.nn.Module):
            self.modules.append((value, source))
        if issubclass(kind, _RAW_MEMORY):
            self._guards.require_equal(
                self._guards.fetch(f"bytes({source})", source.path), bytes(value)
            )
        if value is os.environ:
            self._dict(vars(value)["_data"], self._guards.fetch(f"{source}._data", source.path))
            return value
        parts = {f".{name}": getattr(value, name) for name in _PARTS.get(kind, ())}
        if issubclass(kind, weakref.ref):
            parts["()"] = value()
        elif kind is contextvars.ContextVar:
            parts[".get(None)"] = value.get(None)
        elif issubclass(kind, torch.jit.ScriptModule):
            parts[".training"] = value.training
        elif kind is types.MappingProxyType:
            parts[".copy()"] = value.copy()
        seen = [
            self.visit(
                part,
                self._guards.fetch(f"{source}{access}", source.path + _PATHS.get(access, access)),
            )
            for access, part in parts.items()
        ]
        if kind is types.MethodType and isinstance(value.__self__, _SCHEDULERS):
            return getattr(value.__self__, value.__name__)  # its step has a stand-in by now
        if any(new is not old for new, old in zip(seen, parts.values(), strict=True)):
            return self._rewrap(value, source, seen)
        if not (self._slots.add_instance(value, source) or parts) or issubclass(kind, io.IOBase):
            self._require_identity(value, source)
            self.sealed[id(value)] = source
        if issubclass(kind, torch.optim.Optimizer):
            self._optimizer(value, source)
        if issubclass(kind, _SCHEDULERS):
            self._tracer.schedulers.reach(value, source)
        if kind is _LRU_CACHE and module_owner(value.__module__) is Owner.USER:
            return value.__wrapped__  # or the cache would keep tensors of the trace
        return value

    def _rewrap(self, value: Any, source: Source, parts: list[Any]) -> Any:
        """A wrapper like `value` around stand-ins."""
        if type(value) is functools.partial:
            return functools.partial(parts[0], *parts[1], **parts[2])
        if type(value) in _PARTS:
            return type(value)(*parts)
        for part in parts:
            self._tracer.numbers.fix(part)
        return value

    def _builtin(self, function: Any, source: Source) -> Any:
        holder = function.__self__
        if isinstance(holder, (list, dict, set, collections.deque)):
            name = function.__name__
            self._guards.require(f"{source}.__name__ == {name!r}", f"{source.path} changed")
            held = self._guards.fetch(f"{source}.__self__", f"{source.path}.__self__")
            seen = self.visit(holder, held)
            return function if seen is holder else lambda *args: getattr(seen, name)(*args)
        self._guards.require(
            f"{source} == {self._guards.constant(function)}", f"{source.path} changed"
        )
        if function is warnings.warn:
            return self._tracer.host_calls.warn
        return self._tracer.shadows.math(function) if holder is math else function

    def _forbidden(self, value: Any, source: Source, action: str, cure: str) -> StandIn:
        self._require_type(value, source)
        return StandIn(value, source, lambda: refuse(f"The step {action} ({source.path}).", cure))

    def _array(self, value: Any, source: Source) -> Any:
        if value.ndim and (table := self._table(value, source)) is not None:
            return table
        content = (value.shape, value.dtype, value.tobytes())
        now = f"({source}.shape, {source}.dtype, {source}.tobytes())"
        reason = f"the NumPy array {source.path} changed (pass it as a tensor)"
        self._guards.require(f"{now} == {self._guards.constant(content)}", reason)
        self.arrays.append((value, value.copy(), source))
        return value

    def _sequence(self, value: Any, source: Source) -> Any:
        items = list(value)
        whole = isinstance(value, set) or _is_bulk(items)
        is_table = self._tracer.history.changes(source.path, len(items)) or _is_bulk(items)
        if is_table and (table := self._table(value, source)) is not None:
            return table
        place = self._slots.add(SequencePlace(value, source))
        if whole or not items:
            self._guards.require_equal(
                source, (set if isinstance(value, set) else type(value))(items)
            )
        else:
            self._require_type(value, source)
            sources = self._items(items, source, str(source), range(len(items)))
            self._fill(place, sources)
        if type(value) not in (list, set, collections.deque):
            self._slots.add_instance(value, source)
        return value

    def _dict(self, value: dict[Any, Any], source: Source) -> None:
        guards = self._guards
        place = self._slots.add(DictPlace(value, source))
        keys, items = list(place.original), list(place.original.values())
        if not keys:
            guards.require(
                f"not {source} and {guards.has_type(source, value)}", f"{source.path} was empty"
            )
        elif "params" in place.original and _all_primitive(keys):
            # Loading an optimizer's state dict changes the order of a group's keys.
            guards.require(f"len({source}) == {len(keys)}", f"the keys of {source.path} changed")
            self._fill(
                place, [guards.fetch(f"{source}[{k!r}]", f"{source.path}[{k!r}]") for k in keys]
            )
        elif _is_bulk(items) and _all_primitive(keys):
            same = f"{guards.constant(dict.__eq__)}({source}, {guards.constant(place.original)})"
            guards.require(f"{same} is True", f"{source.path} changed")
        else:
            self._require_type(value, source)
            base = guards.constant(
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            )
            labels = self._keys(keys, source, f"{base}.keys({source})")
            self._fill(place, self._items(items, source, f"{base}.values({source})", labels))
        if type(value) not in (dict, collections.OrderedDict, collections.defaultdict):
            self._slots.add_instance(value, source)

    def _keys(self, keys: list[Any], source: Source, expression: str) -> list[Any]:
        """Guard the keys of a dict, and return a label for each."""
        if source.path.endswith(_HOOK_TABLES):
            return list(range(len(keys)))  # keyed by handle ids, which mean nothing
        if _all_primitive(keys):
            same = f"[*{expression}] == {self._guards.constant(keys)}"
            self._guards.require(same, f"the keys of {source.path} changed")
            return keys
        paths = [f"{source.path}.keys()[{i}]" for i in range(len(keys))]
        for key, held in zip(
            keys, self._guards.unpack(expression, source.path, paths), strict=True
        ):
            if (
                self.source_of(key)
                or isinstance(key, torch.Tensor)
                or type(key).__hash__ is object.__hash__
            ):
                self.visit(key, held)
            else:
                self._guards.require_equal(held, key)
        return list(range(len(keys)))

    def _fill(self, place: Place, sources: list[Source]) -> None:
        is_param_group = "params" in place.original
        for (key, item), source in zip(place.original.items(), sources, strict=True):
            is_lr = (
                is_param_group and isinstance(key, str) and key == "lr" and is_plain_number(item)
            )
            seen = (self._learning_rate if is_lr else self.visit)(item, source)
            if seen is not item:
                place.install(key, seen)

    def _optimizer(self, optimizer: torch.optim.Optimizer, source: Source) -> None:
        self.optimizers.append((optimizer, source))
        for name in ("param_groups", "state", "defaults"):
            self._slots.mention_on(optimizer, name)
        if any(base.__module__.startswith("torch.optim.") for base in type(optimizer).__mro__[:-2]):
            # One tensor at a time is the form that traces, and Inductor fuses it anyway.
            for group in optimizer.param_groups:
                for key in {"foreach", "fused"}.intersection(group):
                    self._slots.places[id(group)].install(key, False)


_HOOK_TABLES = ("_hooks", "_hooks_with_kwargs")
_NO_LOGS = (*_HOOK_TABLES, "._modules", "._parameters", "._buffers")
_PATHS = {".__func__": "", ".fget": "", ".__self__": ".self"}
_DRAW_CURE = "Draw with torch, or draw before the call and pass the value as an argument."
_ITERATOR_CURE = "Take the item before the call and pass it as an argument."


def _all_primitive(items: Any) -> bool:
    return _PRIMITIVES.issuperset(map(type, items))


def _is_bulk(items: Any) -> bool:
    is_long = len(items) > _MOST_SEPARATE_ITEMS
    return is_long and (_all_primitive(items) or all(map(is_plain_number, items)))
