"""How each kind of value in a slot is guarded, and what stands in for it during the trace."""

from __future__ import annotations

import array
import collections
import contextvars
import ctypes
import datetime
import enum
import functools
import gc
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import re
import types
import weakref
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import PROGRAM, Owner, fields_in, module_owner, pads
from amppass.capture.base.optimizer_methods import (
    has_half_weights,
    is_stock,
    optimizer_in,
    wrap_methods,
)
from amppass.capture.guards import Proxy, Source, show
from amppass.capture.recording import RealTensors, TraceContext
from amppass.capture.state.containers import Containers
from amppass.capture.state.walker import Walker
from amppass.capture.symbolic import Numbers, SymbolicSizes, as_format, is_plain_number

# Immutable, and guarded by equality.
CONSTANTS = (
    *(type(None), bool, bytes, complex, range, frozenset, type(...), enum.Enum),
    *(re.Pattern, pathlib.PurePath, torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# What a batch carries along unread, such as the names of its files. No code tests these with `is`.
_LABELS = (str, pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta)
# Attributes through which a wrapper leads to other values.
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# Written in C, these show what they hold to the garbage collector alone.
_GETTERS = (operator.attrgetter, operator.methodcaller)
_HOLDERS = (
    *(*_GETTERS, operator.itemgetter, types.MethodWrapperType, types.MappingProxyType),
    *(types.CellType, contextvars.ContextVar, *map(type, ({}.keys(), {}.values(), {}.items()))),
)
_OF_THE_INTERPRETER = (types.FrameType, types.TracebackType, types.CodeType)
_SCHEDULERS = torch.optim.lr_scheduler.LRScheduler
_CTYPES = ctypes.c_int.__mro__[-2]  # the base of them all
_RAW_MEMORY = (bytearray, array.array, memoryview, _CTYPES)
# The containers written in C whose contents are guarded, apart from NumPy's.
OPEN_CONTAINERS = (dict, list, collections.deque, torch.Tensor, *_RAW_MEMORY)
_SLICE = ("start", "stop", "step")
LRU_CACHE = type(functools.cache(print))
_PATHS = {".__func__": "", ".fget": "", ".__self__": ".self"}


def is_followed(module: types.ModuleType) -> bool:
    """Whether the walk enters this module's attributes."""
    return module_owner(module.__name__) in PROGRAM or module in (math, os, random, datetime)


def is_array(kind: type) -> bool:
    return kind.__module__ == "numpy" and hasattr(kind, "tobytes")


def _shows_what_it_holds(value: Any) -> bool:
    """Whether the collector can lead on from this object of Python's own, as from a `super`."""
    kind = type(value)
    is_pythons = module_owner(kind.__module__) is Owner.STDLIB and kind not in _OF_THE_INTERPRETER
    return is_pythons and not callable(value) and bool(gc.get_referents(value))


def _in_script(module: torch.nn.Module) -> tuple[Any, ...]:
    """TorchScript keeps these in C++, and reads them there."""
    return *module.parameters(), *module.buffers(), *(each.training for each in module.modules())


def _replaced(path: str, now: Any) -> str:
    return f"{path} has been replaced by {show(now)}"


class Visitor:
    def __init__(
        self,
        context: TraceContext,
        tensors: RealTensors,
        sizes: SymbolicSizes,
        numbers: Numbers,
        walker: Walker,
        containers: Containers,
    ) -> None:
        self._context, self._reachable, self._tensors = context, context.reachable, tensors
        self._sizes, self._numbers, self._walker = sizes, numbers, walker
        self._containers, self._rules, self._guards = containers, context.rules, context.guards
        context.reachable.visit, context.reachable.do_without = self.visit, self._do_without
        self._counters: set[str] = set()

    def visit(self, value: Any, source: Source) -> Any:
        """Guard a slot, and return what the step should find in it."""
        kind = type(value)
        if value is None:  # a number that takes its place will have changed once already
            self._context.history.changes(source.path, None)
        if kind is slice:
            self._guards.require_type(source, value)
            ends = (self._guards.attribute(source, name) for name in _SLICE)
            return slice(*map(self.visit, (value.start, value.stop, value.step), ends))
        is_label = issubclass(kind, _LABELS) and not issubclass(kind, enum.Enum)
        if is_label and self._gets_stand_in(source, value):
            return self._reachable.stand_in(Proxy, value, source)
        if issubclass(kind, CONSTANTS):
            self._guards.require_equal(source, value)
            self._containers.visit_members(value if kind is frozenset else (), source)
            self._own_attributes(value, source)
            return value
        if is_plain_number(value):
            return self._number(value, source)
        if issubclass(kind, str):
            self._guards.require_equal(source, value)
            self._walker.mention_attributes(fields_in(value))
            self._walker.may_pad |= pads(value)
            self._walker.blind_reads.note_text(value)
            self._own_attributes(value, source)
            return as_format(value)
        if issubclass(kind, tuple):
            self._own_attributes(value, source)
            return self._containers.visit_tuple(value, source)
        if kind in weakref.ProxyTypes:
            return self._behind_proxy(value, source)
        reached = self._reachable.reached
        if id(value) in reached:
            _, first, seen = reached[id(value)]
            self._guards.require(f"{source} is {first}", f"{source.path} is no longer {first.path}")
            self._note_shared(first, source)
            return seen
        reached[id(value)] = value, source, value
        seen = self._rules.opaque.stand_in(value, source, lambda: self._object(value, source))
        reached[id(value)] = reached[id(seen)] = value, source, seen
        return seen

    def _note_shared(self, *places: Source) -> None:
        """A batch may also lie in the list of all batches, and elsewhere there in the next call."""
        for slot, other in itertools.permutations(places):
            for item in other.lineage():
                if item.parent and not item.name:
                    self._context.history.note_picked(slot.path, item.parent.path, item.path)

    def _behind_proxy(self, proxy: Any, source: Source) -> Any:
        self._guards.require_type(source, proxy)
        try:
            target = proxy.__getattribute__.__self__
        except ReferenceError:  # a dead one stays dead
            return proxy
        held = self._guards.converted(source, f"{source}.__getattribute__.__self__")
        return self.visit(target, held)

    def _own_attributes(self, value: Any, source: Source) -> None:
        """The program's subclass of an immutable type, such as an enum, can have some."""
        if type(value).__dictoffset__ and module_owner(type(value).__module__) in PROGRAM:
            self._walker.add_instance(value, source)

    def _number(self, value: Any, source: Source) -> Any:
        if not self._gets_stand_in(source, repr(value)):
            self._guards.require_equal(source, value)
            return value
        self._numbers.changing_slots.add(source.path)
        return self._numbers.changing(value, source)

    def _gets_stand_in(self, source: Source, fingerprint: Any) -> bool:
        history = self._context.history
        counts = source.parent is not None and source.parent.path in self._counters
        changes = history.changes(source.path, fingerprint) or counts
        return changes and source.path not in history.concrete

    def _require_identity(self, value: Any, source: Source) -> None:
        is_same = f"{source} is {self._guards.constant(value)}"
        self._guards.require(is_same, functools.partial(_replaced, source.path), source)

    def _object(self, value: Any, source: Source) -> Any:
        kind, walker = type(value), self._walker
        if issubclass(kind, torch.Tensor):
            self._tensors.reach(value, source)
            walker.add_instance(value, source, fetch=False)
            return self._sizes.stand_in(value, source)
        elif issubclass(kind, dict):
            if self._is_state_outside(source):
                return self._reachable.stand_in(Proxy, value, source)
            return self._containers.visit_mapping(value, source)
        elif issubclass(kind, (list, collections.deque, set)):
            return self._containers.visit_sequence(value, source)
        elif kind is types.FunctionType:
            code = self._guards.constant(value.__code__)
            reason = functools.partial(_replaced, source.path)
            self._guards.require(f"{source}.__code__ is {code}", reason, source)
            walker.add_function(value, source)
            return self._substitute(f"{value.__module__}.{value.__qualname__}", value)
        elif issubclass(kind, type):
            self._require_identity(value, source)
            walker.add_class(value)
            return self._substitute(f"{value.__module__}.{value.__qualname__}", value)
        elif issubclass(kind, types.ModuleType):
            self._require_identity(value, source)
            if is_followed(value):
                walker.add_module(value)
            else:
                walker.add_settings(value, source)
                walker.fixed_slots.add_members(value, source)
            return self._substitute(value.__name__, value)
        elif issubclass(kind, _torch.OPERATORS):  # all that they hold is a cache of torch's
            self._require_identity(value, source)
        elif kind is types.BuiltinFunctionType:
            return self._builtin(value, source)
        elif is_array(kind):
            return self._containers.visit_array(value, source)
        else:
            return self._instance(value, source)
        return value

    def _is_state_outside(self, source: Source) -> bool:
        """What an optimizer keeps is no concern of the trace, if it runs after the graph."""
        history, holder = self._context.history, source.path.removesuffix(".state")
        is_state = holder != source.path and holder in history.outside
        return is_state and source.path not in history.concrete

    def _instance(self, value: Any, source: Source) -> Any:
        kind = type(value)
        for base, rule in self._rules.sealed.items():
            if issubclass(kind, base):
                self._require_identity(value, source)
                return rule(value, source) or value
        self._guards.require_type(source, value)
        if issubclass(kind, logging.Logger | logging.LoggerAdapter):
            self._walker.add_settings(value, source)
            return value
        if issubclass(kind, self._rules.counters):
            self._counters.add(source.path)
        if issubclass(kind, torch.nn.Module):
            self._reachable.modules.append((value, source))
        if issubclass(kind, torch.optim.Optimizer):  # it is no log, however many groups it gets
            self._context.history.concrete.add(f"{source.path}.param_groups")
        if (optimizer := optimizer_in(value)) and has_half_weights(optimizer):
            wrap_methods(value)
            wrapped = f"{self._guards.constant(wrap_methods)}({source})"
            self._guards.require(wrapped, f"{source.path} is no longer an optimizer")
        if issubclass(kind, _RAW_MEMORY):
            content = self._guards.converted(source, f"bytes({source})")
            self._guards.require_equal(content, bytes(value))
        if value is os.environ:  # what is read of it is guarded as it is read
            self._require_identity(value, source)
            return value
        parts = {f".{name}": getattr(value, name) for name in _PARTS.get(kind, ())}
        if issubclass(kind, weakref.ref):
            parts["()"] = value()
        elif kind is contextvars.ContextVar:
            parts[".get(None)"] = value.get(None)
        elif issubclass(kind, torch.jit.ScriptModule):
            held = self._guards.converted(source, f"{self._guards.constant(_in_script)}({source})")
            self._do_without([self.visit(_in_script(value), held)])
        elif issubclass(kind, BaseException):  # `str` reads these without naming them
            parts[".args"] = value.args
        if kind in _HOLDERS:
            self._held_by(value, source)
        seen = []
        for access, part in parts.items():
            step = _PATHS.get(access, access)
            held = self._guards.fetch(
                f"{source}{access}", source.path + step, source, step.lstrip(".")
            )
            seen.append(self.visit(part, held))
        if kind is types.MethodType and isinstance(value.__self__, _SCHEDULERS):
            return getattr(value.__self__, value.__name__)  # its step has a stand-in by now
        if any(new is not old for new, old in zip(seen, parts.values(), strict=True)):
            return self._rewrap(value, source, seen)
        if not (self._walker.add_instance(value, source) or parts or kind in _HOLDERS):
            self._require_identity(value, source)
            self._reachable.sealed[id(value)] = source
            if _shows_what_it_holds(value):
                self._held_by(value, source)
        if kind not in _PARTS:
            self._walker.fixed_slots.add_fields(value, source)
        # A wrapper, such as Lightning's, has no groups of its own, and is an object like any other.
        if issubclass(kind, torch.optim.Optimizer) and "param_groups" in vars(value):
            self._optimizer(value, source)
        if issubclass(kind, _SCHEDULERS):
            self._reachable.schedulers.append(value)
        for base, rule in self._rules.objects.items():
            if issubclass(kind, base) and (stand_in := rule(value, source)) is not None:
                return stand_in
        return value

    def _rewrap(self, value: Any, source: Source, parts: list[Any]) -> Any:
        """A wrapper like `value` around stand-ins."""
        if type(value) is functools.partial:
            return functools.partial(parts[0], *parts[1], **parts[2])
        if type(value) in _PARTS:
            return type(value)(*parts)
        self._do_without(parts)
        return value

    def _held_by(self, holder: Any, source: Source) -> None:
        if isinstance(holder, _GETTERS):
            self._walker.blind_reads.take_texts_for_names()
        held = gc.get_referents(holder)
        places = [Source("", source.path + f"<{i}>" * bool(i), source) for i in range(len(held))]
        expression = f"{self._guards.constant(gc.get_referents)}({source})"
        sources = self._guards.unpack(expression, source.path, places)
        self._do_without(list(map(self.visit, held, sources)))

    def _cached_results(self, cached: Any, source: Source) -> None:
        """For an `lru_cache` function that the step calls behind our back."""
        misses = self._guards.converted(source, f"{source}.cache_info().misses")
        self._guards.require_equal(misses, cached.cache_info().misses)
        for held in gc.get_referents(cached):
            self._containers.visit_members(held.values() if type(held) is dict else [held], source)

    def _do_without(self, stand_ins: list[Any]) -> None:
        """These cannot be put into their slots, so the step will see the real values."""
        for each in stand_ins:
            if type(each) is tuple:
                self._do_without(list(each))
            elif any(each is proxy for proxy in self._reachable.unread):
                each.amppass_on_use()
            elif (found := self._reachable.reached.get(id(each))) and type(found[0]) is LRU_CACHE:
                self._cached_results(*found[:2])
            self._numbers.fix(each)

    def _builtin(self, function: Any, source: Source) -> Any:
        holder = function.__self__
        is_container = isinstance(holder, (list, dict, set, collections.deque, *_RAW_MEMORY))
        if is_container or is_array(type(holder)):
            name = function.__name__
            self._guards.require_value(source, function, f"{source}.__name__ == {name!r}")
            seen = self.visit(holder, self._guards.attribute(source, "__self__"))
            if seen is holder:
                return function
            return lambda *args, **kwargs: getattr(seen, name)(*args, **kwargs)
        is_same = f"{source} == {self._guards.constant(function)}"
        self._guards.require_value(source, function, is_same)
        if isinstance(holder, _HOLDERS):
            self.visit(holder, self._guards.attribute(source, "__self__"))
        if function is getattr:
            self._walker.blind_reads.take_texts_for_names()
        return self._substitute(f"{function.__module__}.{function.__name__}", function)

    def _substitute(self, name: str, original: Any) -> Any:
        rule = self._rules.substitutes.get(name)
        return rule(original) if rule else original

    def _optimizer(self, optimizer: torch.optim.Optimizer, source: Source) -> None:
        self._reachable.optimizers.append((optimizer, source))
        for name in ("param_groups", "state", "defaults"):
            self._walker.mention_unless_unread(optimizer, name)
        if is_stock(optimizer):
            # One tensor at a time is the form that traces, and Inductor fuses it anyway.
            for group in optimizer.param_groups:
                for key in {"foreach", "fused"}.intersection(group):
                    self._walker.snapshots[id(group)].install(key, False)
