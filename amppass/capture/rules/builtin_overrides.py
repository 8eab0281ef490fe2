"""Versions of builtins and `math` functions that can take what the trace hands them.

A builtin is shadowed in the globals of the code that is running, for as long as it runs. For
ordinary values, and in other threads, every shadow acts as the original.
"""

from __future__ import annotations

import builtins
import math
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from amppass.capture.base import PROGRAM, Names, Rules, cannot_follow, owner
from amppass.capture.opaque import Opaque, holds_opaque
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import tensors_in
from amppass.capture.rules.legacy_constructors import LegacyConstructors
from amppass.capture.rules.output import Output
from amppass.capture.rules.plain_types import SHADOWS
from amppass.capture.rules.type_override import type_override
from amppass.capture.state import (
    CONVERSIONS,
    MISSING,
    ContainerProxy,
    DictSnapshot,
    converting,
)
from amppass.capture.symbolic import AS_A_FORMAT, TOKEN, Number, is_scalar


class BuiltinOverrides(Rule):
    def __init__(self, parts: Parts, output: Output) -> None:
        super().__init__(parts)
        self._all: dict[str, Any] = {
            "float": type_override(float, self._math(float)),
            "int": type_override(int, self._math(int)),
            "range": type_override(range, _range),
            "max": self._extreme(max),
            "min": self._extreme(min),
            "len": self._in_trace(len, _length),
            "sorted": self._in_trace(sorted, self._sorted),
            "sum": self._in_trace(sum, self._total),
            "getattr": self._by_name(getattr),
            "hasattr": self._by_name(hasattr),
            "setattr": self._by_name(setattr),
            "vars": self._by_name(vars),
            "print": self._in_trace(print, output.print),
        }
        self._constructors = LegacyConstructors(parts.context)
        # The globals that are shadowed now, and what they held.
        self._scope: dict[str, Any] = {}
        self._hidden: dict[str, Any] = {}

    def register(self, rules: Rules) -> None:
        rules.substitutes |= {f"math.{name}": self._math for name in vars(math)}
        rules.substitutes |= {f"numpy.{name}": self._conversion for name in CONVERSIONS}
        rules.patches[torch, "from_numpy"] = self._from_numpy
        self._constructors.register(rules)

    def wanted(self, frame: FrameType, names: Names, numeric: bool) -> dict[str, Any]:
        """By name, the shadows to install while the code of a frame runs."""
        used = names.globals.intersection(self._all if numeric else ("getattr", "hasattr", "vars"))
        # `type(x) is float` needs the real type.
        used -= {"float", "int", "range"} - (set() if "type" in names.globals else names.called)
        shadows = {name: self._all[name] for name in used if name not in frame.f_globals}
        asked = names.called.intersection(SHADOWS) if owner(frame) in PROGRAM else ()
        shadows |= {name: SHADOWS[name] for name in asked if name not in frame.f_globals}
        return shadows | self._constructors.shadows(frame, names)

    def install(self, scope: dict[str, Any], shadows: dict[str, Any]) -> None:
        """Put these shadows into this scope, and leave no others anywhere."""
        for name, value in self._hidden.items():
            DictSnapshot.store(self._scope, name, value)
        self._scope, self._hidden = scope, {name: scope.get(name, MISSING) for name in shadows}
        scope.update(shadows)

    def _in_trace(self, original: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
        def shadow(*args: Any, **kwargs: Any) -> Any:
            if original is not print and Opaque in map(type, args):
                return self._context.rules.opaque.compute(original, args, kwargs)
            return traced(*args, **kwargs)

        return self._context.while_tracing(original, shadow)

    def _math(self, function: Any) -> Callable[..., Any]:
        numbers = self._numbers

        def traced(*args: Any, **kwargs: Any) -> Any:
            if args and isinstance(args[0], str) and TOKEN.search(args[0]):
                cannot_follow(
                    "The step parses a string that holds a value from the graph.",
                    "Use round() on the number.",
                )
            if function is int and type(args[0] if args else None) is torch.SymInt:
                return args[0]
            read = [arg.item() if isinstance(arg, Tensor) else numbers.of_size(arg) for arg in args]
            if kwargs or not all(map(is_scalar, read)) or Number not in map(type, read):
                return function(*read, **kwargs)
            return numbers.apply(function, *read)

        return self._in_trace(function, traced)

    def _conversion(self, function: Any) -> Callable[..., Any]:
        of_arrays = converting(self._parts.reader, function)

        def traced(*args: Any, **kwargs: Any) -> Any:
            if holds_opaque(args) or tensors_in(args):
                return self._context.rules.opaque.compute(function, args, kwargs)
            return of_arrays(*args, **kwargs)

        return self._in_trace(function, traced)

    def _from_numpy(self, original: Callable[[Any], Tensor], array: Any) -> Tensor:
        if type(array) is Opaque:
            return self._context.rules.opaque.compute(original, (array,), {})
        return array.amppass_access.tensor() if type(array) is ContainerProxy else original(array)

    def _extreme(self, function: Any) -> Callable[..., Any]:
        """`max` and `min` of numbers are ops, not branches."""

        def pair(a: Any, b: Any) -> Any:
            is_symbolic = Number in (type(a), type(b)) or torch.SymFloat in (type(a), type(b))
            if not is_symbolic and torch.SymInt in (type(a), type(b)):
                return (torch.sym_max if function is max else torch.sym_min)(a, b)
            return self._numbers.apply(function, a, b) if is_symbolic else function(a, b)

        def traced(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and type(args[0]) is ContainerProxy and not kwargs:
                return args[0].amppass_access.reduced(function)
            items = list(args[0]) if len(args) == 1 else args
            if items and not kwargs and all(map(is_scalar, items)):
                return self._numbers.reduce(pair, items)
            return function(items, **kwargs)

        return self._in_trace(function, traced)

    def _total(self, items: Any, /, start: Any = 0) -> Any:
        if type(items) is ContainerProxy:
            return start + items.amppass_access.reduced(sum)
        items = [start, *items]
        if Number in map(type, items) and all(map(is_scalar, items)):
            return self._numbers.reduce(operator.add, items)
        return sum(items[1:], start)

    def _sorted(self, items: Any, /, **kwargs: Any) -> Any:
        """Sorting values of the graph would be a branch for each comparison."""
        items = list(items)
        is_of_graph = any(type(item) is Number and not item.expr.source for item in items)
        if is_of_graph and len(items) > 2 and kwargs.get("key") is None:
            return self._context.rules.opaque.compute(sorted, (items,), kwargs)
        return sorted(items, **kwargs)

    def _by_name(self, function: Any) -> Callable[..., Any]:
        """An attribute whose name is computed is reached at that moment."""

        def shadow(*args: Any) -> Any:
            if not args:
                return sys._getframe(1).f_locals if function is builtins.vars else function()
            if self._context.is_tracing():
                self._walker.reach_attribute(args[0], args[1] if args[1:] else None)
            return function(*args)

        return shadow


def _range(*args: Any) -> range:
    """A loop over chunks holds the trace to their number, and not to the size that they cover."""
    if tuple(map(type, args)) != (int, torch.SymInt, int) or args[2] < 2:
        return range(*args)
    start, size, step = args
    end = start + step * int((size - start + step - 1) // step)
    # Always true. Asking lets torch simplify the last chunk's `min(start + step, size)`.
    return range(start, end, step) if size <= end and size > end - step else range(*args)


def _length(sized: Any) -> Any:
    """Python's own `len` insists on a plain int."""
    if type(sized) is ContainerProxy:
        return sized.amppass_access.length()
    if type(sized) is str and TOKEN.search(sized):
        cannot_follow("The step measures a string that holds a value from the graph.", AS_A_FORMAT)
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)
