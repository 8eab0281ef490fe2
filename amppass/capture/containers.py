"""How tuples, lists, dicts and arrays are guarded: item by item, as a whole, or as a `Table`."""

from __future__ import annotations

import collections
import functools
import numbers
from typing import TYPE_CHECKING, Any

import torch

from amppass.capture.differences import change_of_array, change_of_members
from amppass.capture.guards import Source
from amppass.capture.places import DictPlace, Place, SequencePlace
from amppass.capture.scalars import is_plain_number
from amppass.capture.tables import Access, Table

if TYPE_CHECKING:
    from amppass.capture.slots import Slots
    from amppass.capture.tracer import Tracer
    from amppass.capture.visitor import Visitor

_PRIMITIVES = frozenset({int, float, str, bool, bytes, type(None)})
# A longer container of primitives is data, and is compared as a whole.
_MOST_SEPARATE_ITEMS = 32
_HOOK_TABLES = ("_hooks", "_hooks_with_kwargs")
_NO_LOGS = (*_HOOK_TABLES, "._modules", "._parameters", "._buffers")


class Containers:
    """Each `visit_` method returns what the step should find in the container's slot."""

    def __init__(self, tracer: Tracer, slots: Slots, visitor: Visitor) -> None:
        self._tracer, self._slots, self._visitor = tracer, slots, visitor
        self._guards = tracer.guards

    def visit_tuple(self, value: tuple[Any, ...], source: Source) -> Any:
        kind = type(value)
        rebuildable = kind is tuple or hasattr(kind, "_fields")
        if _is_bulk(value) or not value or (not rebuildable and _all_primitive(value)):
            if value and rebuildable and (table := self._table(value, source)) is not None:
                return table
            self._guards.require_equal(source, value)
            return value
        self._visitor.require_type(value, source)
        self._slots.add_class(kind)
        sources = self._items(list(value), source, str(source), range(len(value)))
        seen = list(map(self._visitor.visit, value, sources))
        if all(new is old for new, old in zip(seen, value, strict=True)):
            return value
        return tuple.__new__(kind, seen) if rebuildable else kind(seen)

    def visit_sequence(self, value: Any, source: Source) -> Any:
        items = list(value)
        whole = isinstance(value, set) or _is_bulk(items)
        is_table = self._tracer.history.changes(source.path, len(items)) or _is_bulk(items)
        if is_table and (table := self._table(value, source)) is not None:
            return table
        place = self._slots.add(SequencePlace(value, source))
        if whole or not items:
            self._guards.require_equal(source, value)
        else:
            self._visitor.require_type(value, source)
            sources = self._items(items, source, str(source), range(len(items)))
            self._fill(place, sources)
        if isinstance(value, collections.deque):
            self._visit_attribute(value, source, "maxlen")
        if type(value) not in (list, set, collections.deque):
            self._slots.add_instance(value, source)
        return value

    def visit_mapping(self, value: dict[Any, Any], source: Source) -> Any:
        grows = self._tracer.history.changes(source.path, len(value))
        is_of_torch = source.path.endswith(_NO_LOGS) or "params" in value
        is_log = grows and value and _all_primitive(value) and not is_of_torch
        if is_log and (table := self._table(value, source)) is not None:
            return table
        self.visit_dict(value, source)
        return value

    def visit_dict(self, value: dict[Any, Any], source: Source) -> None:
        guards = self._guards
        place = self._slots.add(DictPlace(value, source))
        keys, items = list(place.original), list(place.original.values())
        if not keys:
            is_empty = f"not {source} and {guards.has_type(source, value)}"
            guards.require(is_empty, f"{source.path} was empty", source)
        elif _is_param_group(place.original):
            # Loading an optimizer's state dict changes the order of a group's keys.
            reason = functools.partial(change_of_members, source.path, "key", keys)
            guards.require(f"len({source}) == {len(keys)}", reason, source)
            self._fill(
                place, [guards.fetch(f"{source}[{k!r}]", f"{source.path}[{k!r}]") for k in keys]
            )
        elif _is_bulk(items) and _all_primitive(keys):
            guards.require_equal(source, value)
        else:
            self._visitor.require_type(value, source)
            base = guards.constant(
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            )
            labels = self._keys(keys, source, f"{base}.keys({source})")
            self._fill(place, self._items(items, source, f"{base}.values({source})", labels))
        if isinstance(value, collections.defaultdict):
            self._visit_attribute(value, source, "default_factory")
        if type(value) not in (dict, collections.OrderedDict, collections.defaultdict):
            self._slots.add_instance(value, source)

    def _visit_attribute(self, value: Any, source: Source, name: str) -> None:
        held = self._guards.fetch(f"{source}.{name}", f"{source.path}.{name}")
        self._tracer.numbers.fix(self._visitor.visit(getattr(value, name), held))

    def visit_array(self, value: Any, source: Source) -> Any:
        if value.ndim and (table := self._table(value, source)) is not None:
            return table
        content = (value.shape, value.dtype, value.tobytes())
        now = f"({source}.shape, {source}.dtype, {source}.tobytes())"
        reason = functools.partial(change_of_array, source.path, value.copy())
        self._guards.require(f"{now} == {self._guards.constant(content)}", reason, source)
        self._visitor.arrays.append((value, value.copy(), source))
        return value

    def _table(self, value: Any, source: Source) -> Table | None:
        """None if an earlier trace has found that the step needs the container itself."""
        if source.path in self._tracer.history.concrete:
            return None
        table: Any = self._visitor.stand_in(Table, value, source)
        table.amppass_access = Access(self._tracer, value, source, table.amppass_on_use)
        return table

    def _items(self, values: list[Any], source: Source, expression: str, keys: Any) -> list[Source]:
        holder, _, table = source.path.rpartition(".")
        is_member = table in ("_modules", "_parameters", "_buffers")
        paths = [f"{holder}.{key}" if is_member else f"{source.path}[{key!r}]" for key in keys]
        return self._guards.unpack(expression, source.path, paths) if values else []

    def _keys(self, keys: list[Any], source: Source, expression: str) -> list[Any]:
        """Guard the keys of a dict, and return a label for each."""
        if source.path.endswith(_HOOK_TABLES):
            return list(range(len(keys)))  # keyed by handle ids, which mean nothing
        if _all_primitive(keys):
            self._guards.require_keys(Source(expression, source.path), keys)
            return keys
        paths = [f"{source.path}.keys()[{i}]" for i in range(len(keys))]
        for key, held in zip(
            keys, self._guards.unpack(expression, source.path, paths), strict=True
        ):
            if (
                self._visitor.source_of(key)
                or isinstance(key, torch.Tensor)
                or type(key).__hash__ is object.__hash__
            ):
                self._visitor.visit(key, held)
            else:
                self._guards.require_equal(held, key)
        return list(range(len(keys)))

    def _fill(self, place: Place, sources: list[Source]) -> None:
        is_param_group = "params" in place.original
        for (key, item), source in zip(place.original.items(), sources, strict=True):
            is_lr = (
                is_param_group and isinstance(key, str) and key == "lr" and is_plain_number(item)
            )
            seen = (self._learning_rate if is_lr else self._visitor.visit)(item, source)
            if seen is not item:
                place.install(key, seen)

    def _learning_rate(self, value: Any, source: Source) -> Any:
        real = self._guards.constant((float, int, numbers.Real))
        self._guards.require_value(source, value, f"isinstance({source}, {real})")
        return self._tracer.numbers.from_slot(value, source, float)


def _all_primitive(items: Any) -> bool:
    return _PRIMITIVES.issuperset(map(type, items))


def _is_param_group(mapping: dict[Any, Any]) -> bool:
    params = dict.get(mapping, "params")
    is_list = isinstance(params, list) and all(isinstance(each, torch.Tensor) for each in params)
    return is_list and _all_primitive(mapping)


def _is_bulk(items: Any) -> bool:
    is_long = len(items) > _MOST_SEPARATE_ITEMS
    return is_long and (_all_primitive(items) or all(map(is_plain_number, items)))
