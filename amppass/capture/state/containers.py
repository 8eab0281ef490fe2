"""How tuples, lists, dicts and arrays are guarded: item by item, as a whole, or behind a proxy."""

from __future__ import annotations

import collections
import functools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import Owner, module_owner
from amppass.capture.guards import Source, change_of_array, change_of_members
from amppass.capture.recording import TraceContext, tensors_in
from amppass.capture.state.array_access import Array
from amppass.capture.state.container_access import (
    PRIMITIVES,
    DictEntries,
    Logs,
    SequenceEntries,
    SetEntries,
    is_data,
)
from amppass.capture.state.container_proxy import ContainerProxy, Reader
from amppass.capture.state.snapshots import DictSnapshot, SequenceSnapshot, Snapshot
from amppass.capture.state.walker import Walker
from amppass.capture.symbolic import Number, Numbers, is_plain_number

# A longer container of primitives is data, and is compared as a whole.
_MOST_SEPARATE_ITEMS = 32
# A longer list of numbers is data once it has changed.
_MOST_SETTINGS = 8
# Beyond this, guarding the items would cost more than a small step does.
_MOST_GUARDED_ITEMS = 1024


class Containers:
    """Each `visit_` method returns what the step should find in the container's slot."""

    def __init__(
        self, context: TraceContext, numbers: Numbers, walker: Walker, reader: Reader
    ) -> None:
        self._context, self._reachable, self._numbers = context, context.reachable, numbers
        self._walker, self._reader, self._guards = walker, reader, context.guards

    def visit_tuple(self, value: tuple[Any, ...], source: Source) -> Any:
        kind = type(value)
        rebuildable = kind is tuple or hasattr(kind, "_fields")
        is_long = kind is tuple and self._is_long(value, source)
        if (is_long or (rebuildable and _is_bulk(value))) and (
            proxy := self._proxy(SequenceEntries, value, source, False)
        ) is not None:
            return proxy
        moves = rebuildable and self._moves(value, source)
        if not moves and (
            _is_bulk(value) or not value or (not rebuildable and _all_primitive(value))
        ):
            self._guards.require_equal(source, value)
            return value
        self._guards.require_type(source, value)
        self._walker.add_class(kind)
        sources = self._items(list(value), source, str(source), range(len(value)))
        seen = list(map(self._moving_item if moves else self._reachable.visit, value, sources))
        if all(new is old for new, old in zip(seen, value, strict=True)):
            return value
        return tuple.__new__(kind, seen) if rebuildable else kind(seen)

    def visit_sequence(self, value: Any, source: Source) -> Any:
        items, is_set = list(value), isinstance(value, set)
        grows = self._context.history.changes(source.path, len(items))
        moves = not is_set and self._moves(items, source)
        if grows or moves or _is_bulk(items) or self._is_long(items, source):
            access = SetEntries if is_set else SequenceEntries
            if (proxy := self._proxy(access, value, source, grows)) is not None:
                return proxy
        snapshot = self._walker.add(SequenceSnapshot(value, source))
        if is_set or not items or (_is_bulk(items) and not moves):
            self._guards.require_equal(source, value)
            self.visit_members(items if is_set else (), source)
        else:
            self._guards.require_type(source, value)
            self._fill(snapshot, self._items(items, source, str(source), range(len(items))), moves)
        if isinstance(value, collections.deque):
            self._visit_attribute(value, source, "maxlen")
        if type(value) not in (list, set, collections.deque):
            self._walker.add_instance(value, source)
        return value

    def visit_members(self, members: Iterable[Any], source: Source) -> None:
        """Follow the user's objects in a set. The set's own guard holds each in its place."""
        for each in members:
            kind = type(each)
            if kind.__hash__ is object.__hash__ and module_owner(kind.__module__) is Owner.USER:
                path = f"{source.path}{{{kind.__name__}}}"
                self._reachable.visit(each, self._walker.pinned(each, path))

    def visit_mapping(self, value: dict[Any, Any], source: Source) -> Any:
        items = tuple(dict.values(value))
        grows = self._context.history.changes(source.path, len(items))
        moves = self._moves(items, source)
        if (logs := self._logs(value, source)) is not None:
            return logs
        is_of_torch = (
            source.holds_hooks or source.name in _torch.MEMBER_TABLES or _is_param_group(value)
        )
        is_lazy = grows or moves or len(items) > _MOST_GUARDED_ITEMS or self._is_long(items, source)
        is_lazy = is_lazy and bool(items) and not is_of_torch and _are_plain_keys(dict.keys(value))
        if is_lazy and (proxy := self._proxy(DictEntries, value, source, grows)) is not None:
            return proxy
        self.visit_dict(value, source, moves)
        return value

    def _logs(self, value: Any, source: Source) -> ContainerProxy | None:
        """A logger empties them now and then, so they are never guarded if that can be helped."""
        history, bet = self._context.history, f"{source.path} as logs"
        if type(value) is not collections.defaultdict or value.default_factory is not list:
            return None
        if bet in history.concrete or (proxy := self._proxy(Logs, value, source)) is None:
            return None
        self._guards.require_equal(self._guards.attribute(source, "default_factory"), list)
        give_up = functools.partial(history.restart_without, bet)
        proxy.amppass_on_use = proxy.amppass_access.give_up = give_up
        return proxy

    def _moves(self, items: Sequence[Any], source: Source) -> bool:
        """Whether it is data that has been seen to change, and can be taken apart."""
        are_numbers = len(items) > _MOST_SETTINGS and all(map(is_plain_number, items))
        are_flags = bool in map(type, items) and _all_primitive(items)
        is_row = type(items) is list and (are_numbers or are_flags)
        if len(items) > _MOST_GUARDED_ITEMS or not (is_row or _is_bulk(items)):
            return False
        return self._context.history.changes(f"{source.path}[:]", hash(tuple(items)))

    def _is_long(self, items: Sequence[Any], source: Source) -> bool:
        """Whether it may be a data set, of which a changing index or a draw picks a few items."""
        if source.path in self._context.history.data_sets:
            return True
        if len(items) <= _MOST_SEPARATE_ITEMS or not is_data(items[0]) or _is_bulk(items):
            return False
        has_index = self._numbers.changing_slots or self._reachable.unread
        if has_index or len(items) > _MOST_GUARDED_ITEMS:
            return True
        # A full replay buffer keeps its length, and has its records replaced.
        are_records = not issubclass(type(items[0]), torch.Tensor)
        return are_records and self._context.history.changes(
            f"{source.path}[*]", hash(tuple(map(id, items)))
        )

    def _moving_item(self, value: Any, source: Source) -> Any:
        """Its neighbours have changed, and waiting for each would take a trace apiece."""
        if not is_plain_number(value) or source.path in self._context.history.concrete:
            return self._reachable.visit(value, source)
        self._numbers.changing_slots.add(source.path)
        return self._numbers.changing(value, source)

    def visit_dict(self, value: dict[Any, Any], source: Source, moves: bool = False) -> None:
        guards = self._guards
        snapshot = self._walker.add(DictSnapshot(value, source))
        keys, items = list(snapshot.original), list(snapshot.original.values())
        if not keys:
            is_empty = f"not {source} and {guards.has_type(source, value)}"
            guards.require(is_empty, f"{source.path} was empty", source)
        elif _is_param_group(snapshot.original):
            # Loading an optimizer's state dict changes the order of a group's keys.
            reason = functools.partial(change_of_members, source.path, "key", keys)
            guards.require(f"len({source}) == {len(keys)}", reason, source)
            held = [guards.fetch(f"{source}[{k!r}]", f"{source.path}[{k!r}]", source) for k in keys]
            self._fill(snapshot, held)
        elif _is_bulk(items) and _are_plain_keys(keys) and not moves:
            guards.require_equal(source, value)
        else:
            self._guards.require_type(source, value)
            base = guards.constant(
                collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            )
            labels = self._keys(keys, source, f"{base}.keys({source})")
            self._fill(
                snapshot, self._items(items, source, f"{base}.values({source})", labels), moves
            )
        if isinstance(value, collections.defaultdict):
            self._visit_attribute(value, source, "default_factory")
        if type(value) not in (dict, collections.OrderedDict, collections.defaultdict):
            self._walker.add_instance(value, source)

    def _visit_attribute(self, value: Any, source: Source, name: str) -> None:
        held = self._guards.attribute(source, name)
        self._numbers.fix(self._reachable.visit(getattr(value, name), held))

    def visit_array(self, value: Any, source: Source) -> Any:
        if value.ndim and (proxy := self._proxy(Array, value, source)) is not None:
            return proxy
        if not value.ndim and is_plain_number(value[()]):
            number = self._guards.converted(source, f"{source}[()]")
            if type(seen := self._reachable.visit(value[()], number)) is Number:
                return seen
        content = (value.shape, value.dtype, value.tobytes())
        now = f"({source}.shape, {source}.dtype, {source}.tobytes())"
        reason = functools.partial(change_of_array, source.path, value.copy())
        self._guards.require(f"{now} == {self._guards.constant(content)}", reason, source)
        self._reachable.arrays.append((value, value.copy(), source))
        return value

    def _proxy(
        self, access: Any, value: Any, source: Source, *grows: bool
    ) -> ContainerProxy | None:
        """None if an earlier trace has found that the step needs the container itself."""
        if source.path in self._context.history.concrete:
            return None
        proxy: Any = self._reachable.stand_in(ContainerProxy, value, source)
        proxy.amppass_access = access(self._reader, value, source, proxy.amppass_on_use, *grows)
        return proxy

    def finish(self) -> None:
        """A skipped call must leave an optimizer's state alone, which takes ordinary slots."""
        owners = self._context.update_owners()
        for proxy in self._reachable.unread:
            is_written = type(proxy) is ContainerProxy and proxy.amppass_access.is_overwritten
            if is_written and proxy.amppass_source.is_inside(owners):
                proxy.amppass_on_use()

    def _items(self, values: list[Any], source: Source, expression: str, keys: Any) -> list[Source]:
        if source.name in _torch.MEMBER_TABLES:  # a module's members are spelled as attributes
            module = source.path.rpartition(".")[0]
            places = [Source("", f"{module}.{key}", source, str(key)) for key in keys]
        else:
            places = [Source("", f"{source.path}[{key!r}]", source) for key in keys]
        return self._guards.unpack(expression, source.path, places) if values else []

    def _keys(self, keys: list[Any], source: Source, expression: str) -> list[Any]:
        """Guard the keys of a dict, and return a label for each."""
        if source.holds_hooks:
            return list(range(len(keys)))  # keyed by handle ids, which mean nothing
        if _all_primitive(keys):
            self._guards.require_keys(Source(expression, source.path), keys)
            return keys
        places = [
            Source("", f"{source.path}.keys()[{i}]", source, "keys") for i in range(len(keys))
        ]
        sources = self._guards.unpack(expression, source.path, places)
        for key, held in zip(keys, sources, strict=True):
            if (
                self._reachable.source_of(key)
                or isinstance(key, torch.Tensor)
                or type(key).__hash__ is object.__hash__
            ):
                self._reachable.visit(key, held)
            else:
                self._guards.require_equal(held, key)
        return list(range(len(keys)))

    def _fill(self, snapshot: Snapshot, sources: list[Source], moves: bool = False) -> None:
        visit = self._moving_item if moves else self._reachable.visit
        is_param_group = "params" in snapshot.original
        for (key, item), source in zip(snapshot.original.items(), sources, strict=True):
            is_lr = (
                is_param_group and isinstance(key, str) and key == "lr" and is_plain_number(item)
            )
            seen = (self._learning_rate if is_lr else visit)(item, source)
            if seen is not item:
                snapshot.install(key, seen)

    def _learning_rate(self, value: Any, source: Source) -> Any:
        real = self._guards.constant((float, int, numbers.Real))
        self._guards.require_value(source, value, f"isinstance({source}, {real})")
        return self._numbers.from_slot(value, source, float)


def _all_primitive(items: Any) -> bool:
    return PRIMITIVES.issuperset(map(type, items))


def _are_plain_keys(keys: Any) -> bool:
    return _all_primitive(keys) or (all(map(is_data, keys)) and not tensors_in(keys))


def _is_param_group(mapping: dict[Any, Any]) -> bool:
    params = dict.get(mapping, "params")
    is_list = isinstance(params, list) and all(isinstance(each, torch.Tensor) for each in params)
    return is_list and _all_primitive(mapping)


def _is_bulk(items: Any) -> bool:
    is_long = len(items) > _MOST_SEPARATE_ITEMS
    return is_long and (_all_primitive(items) or all(map(is_plain_number, items)))
