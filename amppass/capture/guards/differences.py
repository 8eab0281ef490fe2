"""Whether a value is what it was, and how to tell the user what has changed."""

from __future__ import annotations

import collections
import itertools
import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any

import torch

CONTAINERS = (tuple, list, collections.deque, set, frozenset, dict)
# How much of two long strings is shown on either side of their first difference.
_CONTEXT = 12


def is_same(before: Any, now: Any) -> bool:
    """Of hashable values. `==` would take 1 for 1.0 and 0.0 for -0.0, but no NaN for another."""
    if before is now or type(before) is not type(now):
        return before is now
    if isinstance(before, numbers.Number):
        return (before == now and before != 0) or repr(before) == repr(now)
    if isinstance(before, (tuple, frozenset)):
        return _are_same(list(before), list(now))
    return hash(before) == hash(now) and before == now


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and (
        all(map(operator.is_, before, now)) or all(map(is_same, before, now))
    )


def _keys_and_items(container: Any) -> tuple[list[Any], list[Any]]:
    if not isinstance(container, dict):
        return [], list(container)
    base: Any = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
    return list(base.keys(container)), list(base.values(container))


class Contents:
    """What a container of plain values held, in its order."""

    def __init__(self, container: Any, path: str) -> None:
        self._kind, self._path, self._shown = type(container), path, show(container)
        self._keys, self._items = _keys_and_items(container)

    def is_in(self, now: Any) -> bool:
        if type(now) is not self._kind:
            return False
        keys, items = _keys_and_items(now)
        return _are_same(self._keys, keys) and _are_same(self._items, items)

    def change(self, now: Any) -> str:
        if type(now) is not self._kind:
            return f"{self._path} was {self._shown}, and is now {show(now)}"
        keys, items = _keys_and_items(now)
        if not _are_same(self._keys, keys):
            return change_of_members(self._path, "key", self._keys, keys)
        if isinstance(now, (set, frozenset)):
            return change_of_members(self._path, "item", self._items, items)
        if len(items) != len(self._items):
            return change_of_value(f"len({self._path})", len(self._items), len(items))
        index = _first_difference(self._items, items)
        path = f"{self._path}[{keys[index] if keys else index!r}]"
        return change_of_value(path, self._items[index], items[index])


def _first_difference(before: Iterable[Any], now: Iterable[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(is_same, before, now)))


def change_of_members(path: str, noun: str, before: list[Any], now: Iterable[Any]) -> str:
    """For the keys of a dict, the items of a set, or the attributes of an object."""
    now = list(now)
    for verb, members, others in (("gained", now, set(before)), ("lost", before, set(now))):
        if changed := [member for member in members if member not in others]:
            return f"{path} has {verb} the {noun} {show(changed[0])}"
    index = min(_first_difference(before, now), len(now) - 1)
    old, new = before[index], now[index]
    if hash(old) == hash(new) and old == new:
        return f"the {noun} {show(old)} of {path} is now {show(new)}"
    return f"{path} has another order, with {show(new)} where {show(old)} was"


def change_of_value(path: str, before: Any, now: Any) -> str:
    old, new = show(before), show(now)
    if old == new and isinstance(before, (str, bytes)):  # they differ in the part that is left out
        start = max(_first_difference(before, now) - _CONTEXT, 0)
        end = start + 2 * _CONTEXT
        return f"{path}[{start}:{end}] was {before[start:end]!r}, and is now {now[start:end]!r}"
    if old == new:
        old, new = (f"{value!r} of type {type(value).__name__}" for value in (before, now))
    return f"{path} was {old}, and is now {new}"


def change_of_array(path: str, before: Any, now: Any) -> str:
    if show(before) != show(now) or not before.ndim:
        return change_of_value(path, before, now)
    pairs = enumerate(zip(before.flat, now.flat, strict=True))
    index, old, new = next(
        ((i, a, b) for i, (a, b) in pairs if a is not b and repr(a) != repr(b)), (0, None, None)
    )
    if old is None:
        return f"the NumPy array {path} changed"
    where: list[str] = []
    for size in reversed(before.shape):
        index, rest = divmod(index, size)
        where.insert(0, str(rest))
    return f"{path}[{', '.join(where)}] was {old}, and is now {new}"


def show(value: Any) -> str:
    kind = type(value)
    if torch.nn.parameter.is_lazy(value):
        return f"an {kind.__name__}"
    if isinstance(value, torch.Tensor):
        name = "" if kind is torch.Tensor else f"{kind.__name__} "
        shown = [f"{name}{value.dtype}{list(value.shape)} on {value.device}"]
        if value.layout != torch.strided:
            shown.append(str(value.layout))
        elif not value.is_contiguous() or 1 in value.shape:
            shown.append(f"strides {value.stride()}")
        if value.requires_grad:
            shown.append("requires grad" if value.is_leaf else "has a grad_fn")
        return ", ".join(shown)
    if isinstance(value, CONTAINERS) and (len(value) > 6 or not isinstance(value, tuple)):
        return f"a {kind.__name__} of {len(value)}"
    if kind.__module__ == "numpy" and hasattr(value, "flat") and value.ndim:
        return f"a NumPy array of {value.dtype}{list(value.shape)}"
    if isinstance(value, torch.nn.Module) or kind.__repr__ is object.__repr__:
        return f"a {kind.__name__}"
    return (callable(value) and getattr(value, "__qualname__", "")) or reprlib.repr(value)
