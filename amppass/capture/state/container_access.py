"""What a step can do with a list, a dict or a set that it holds as a `ContainerProxy`."""

from __future__ import annotations

import collections
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.guards import Known, Source
from amppass.capture.state.container_proxy import Access, ContainerProxy, Reader
from amppass.capture.state.snapshots import MISSING
from amppass.capture.symbolic import Number, is_plain_number, is_scalar

PRIMITIVES = frozenset({int, float, str, bool, bytes, type(None)})
_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


def is_data(value: Any) -> bool:
    """Whether another value like it would do as well. A parameter or a module has a name."""
    kind = type(value)
    if issubclass(kind, (tuple, list, dict)):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    if issubclass(kind, Tensor):
        with _torch.DisableTorchFunction():  # asking is no use of the tensor by the step
            return kind is Tensor and not value.requires_grad
    return kind in PRIMITIVES or kind.__module__ == "numpy"


class Entries(Access):
    """Reads by key, which see the writes that the step has made before them."""

    def __init__(
        self,
        reader: Reader,
        real: Any,
        source: Source,
        give_up: Callable[[], NoReturn],
        grows: bool,
    ) -> None:
        super().__init__(reader, real, source, give_up)
        self._grows = grows
        self._whole = Known(str(source), real, source.path)
        self._written: list[tuple[Any, Any]] = []
        self._read: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return self.length() > 0

    def _record(self, method: str, *args: Any) -> None:
        self.is_changed = True
        self.calls.append((method, args))

    def _write(self, key: Any, value: Any) -> None:
        self.is_overwritten = True
        self._written.append((key, value))
        self._record("__setitem__", key, value)
        self._require_no_state()

    def _require_no_state(self) -> None:
        """A tensor that replaces another may have to be kept through a skip. Only a slot can."""
        reads_objects = not all(is_scalar(x) or isinstance(x, str) for x in self._read.values())
        if self._written and reads_objects:
            self.give_up()
        if not self._grows and any(isinstance(value, Tensor) for _, value in self._written):
            self.give_up()

    def _key(self, key: Any) -> Known:
        if type(key) is Number and self._reader.known(key) is None:
            key = self._reader.numbers.fix(key)
        return self._reader.known(key) or self.give_up()

    def _ask(self, function: Any, *args: Known, path: str = "") -> bool:
        answer, source = self._call(function, list(args), path)
        self._guards.require_equal(source, answer)
        return bool(answer)

    def _is_same_key(self, a: Any, b: Any) -> bool:
        if a is b:
            return True
        a, b = self._key(a), self._key(b)
        return self._ask(operator.eq, a, b) if a.changes or b.changes else a.value == b.value

    def _last_written(self, key: Any) -> Any:
        found = (value for other, value in reversed(self._written) if self._is_same_key(key, other))
        return next(found, MISSING)

    def _distinct_writes(self) -> list[tuple[Any, Any]]:
        last: list[tuple[Any, Any]] = []
        for key, value in reversed(self._written):
            if not any(self._is_same_key(key, other) for other, _ in last):
                last.append((key, value))
        return last

    def _stored(self, key: Known) -> Any:
        """What the call finds under a key."""
        name = key.code if key.changes else repr(key.value)
        if name not in self._read:
            value, source = self._call(operator.getitem, [self._whole, key])
            if key.changes and not is_data(value):
                self._guards.require_equal(Source(key.code, key.path), key.value)
                source = Source(
                    source.variable, f"{self._source.path}[{key.value!r}]", self._source
                )
            # An int under a name may be a size, which is better a constant while it can be.
            is_setting = type(value) is int and isinstance(key.value, str) and not key.changes
            self._read[name] = (self._reader.visit if is_setting else self._reader.input)(
                value, source
            )
            self._require_no_state()
        return self._read[name]

    def _reduced(self, function: Any, items: Any, start: int, appended: list[Any]) -> Any:
        """`sum`, `max` or `min`. The guard code does the part that this call has not changed."""
        writes = self._distinct_writes()
        fresh = [*(value for _, value in writes), *appended]
        if not all(map(is_scalar, (*items, *fresh))):
            self.give_up()
        args = [self._whole, self._key(start), *(self._key(key) for key, _ in writes)]
        call, path = functools.partial(_reduce_without, function), self._source.path
        stored = self._reader.input(*self._call(call, args, f"{function.__name__}({path})"))
        parts = fresh if stored is None else [stored, *fresh]
        if not parts:
            self.give_up()
        numbers = self._reader.numbers
        pair = operator.add if function is sum else functools.partial(numbers.apply, function)
        return numbers.reduce(pair, parts)

    def _stored_length(self) -> Any:
        if "len()" not in self._read:
            measured = self._call(len, [self._whole])
            self._read["len()"] = (self._reader.input if self._grows else self._reader.visit)(
                *measured
            )
        return self._read["len()"]


class SetEntries(Entries):
    METHODS: tuple[str, ...] = ("add",)

    def add(self, item: Any) -> None:
        self._written.append((item, True))
        self._record("add", item)

    def __contains__(self, key: Any) -> bool:
        return self._last_written(key) is not MISSING or self._is_stored(key)

    def _is_stored(self, key: Any) -> bool:
        if type(self._real) not in (set, *_PLAIN_DICTS):
            self.give_up()
        known = self._key(key)
        path = f"{known.path} in {self._source.path}"
        return self._ask(operator.contains, self._whole, known, path=path)

    def length(self) -> Any:
        added = sum(not self._is_stored(key) for key, _ in self._distinct_writes())
        return self._stored_length() + added


class DictEntries(SetEntries):
    METHODS = ("get", "setdefault", "update", "values")

    __setitem__ = Entries._write

    def update(self, *args: Any, **kwargs: Any) -> None:
        if type(self._real) not in _PLAIN_DICTS or type(self._real) is collections.Counter:
            self.give_up()
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def values(self) -> ContainerProxy:
        if type(self._real) not in _PLAIN_DICTS:
            self.give_up()
        return _Values(self).proxy()

    def get(self, key: Any, default: Any = None) -> Any:
        if (value := self._last_written(key)) is not MISSING:
            return value
        return self._stored(self._key(key)) if self._is_stored(key) else default

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if (value := self.get(key, MISSING)) is MISSING:
            value = self._create(key, default)
        return value

    def __getitem__(self, key: Any) -> Any:
        if (value := self.get(key, MISSING)) is not MISSING:
            return value
        if type(self._real) is collections.Counter:
            return 0
        if getattr(self._real, "default_factory", None) not in (int, float):
            self.give_up()
        factory = self._guards.attribute(self._source, "default_factory")
        return self._create(key, self._reader.visit(self._real.default_factory, factory)())

    def _create(self, key: Any, value: Any) -> Any:
        if not is_scalar(value):  # the step would go on to change it
            self.give_up()
        self[key] = value
        return value


class _Values(Access):
    """`values()` of a dict, on its way to `sum`, `max` or `min`."""

    def __init__(self, of: DictEntries) -> None:
        super().__init__(of._reader, of._real.values(), Source("", of._source.path), of.give_up)
        self._of = of

    def whole(self) -> None:
        return None

    def reduced(self, function: Any) -> Any:
        return self._of._reduced(function, self._real, 0, [])


class Logs(Access):
    """A `defaultdict(list)` that is only added to, whichever keys it has at the moment."""

    def __getitem__(self, key: Any) -> ContainerProxy:
        self._record(key, "__len__")  # to look a key up is to create it
        return _Log(self, key).proxy()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.is_changed = self.is_overwritten = True
        self.calls.append(("__setitem__", (key, value)))

    def _record(self, key: Any, method: str, *args: Any) -> None:
        self.is_changed = True
        self.calls.append((functools.partial(_call_on_entry, method), (key, *args)))


def _call_on_entry(method: str, logs: Any, key: Any, *args: Any) -> None:
    getattr(logs[key], method)(*args)


class _Log(Access):
    METHODS = ("append", "extend")

    def __init__(self, of: Logs, key: Any) -> None:
        super().__init__(of._reader, [], Source("", of._source.path), of.give_up)
        self._of, self._key = of, key

    def whole(self) -> None:
        return None

    def append(self, item: Any) -> None:
        self._of._record(self._key, "append", item)

    def extend(self, items: Iterable[Any]) -> None:
        self._of._record(self._key, "extend", list(items))


class SequenceEntries(Entries):
    """In one call, a sequence either has items assigned, or grows and loses its oldest."""

    METHODS = ("append", "extend", "pop", "popleft")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._appended: list[Any] = []
        self._dropped = 0

    def append(self, item: Any) -> None:
        if self._written:
            self.give_up()
        self._appended.append(item)
        self._record("append", item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def pop(self, *index: Any) -> Any:
        if not (isinstance(self._real, list) and index == (0,)):
            self.give_up()
        return self._drop("pop", 0)

    def popleft(self) -> Any:
        return self._drop("popleft")

    def _drop(self, method: str, *args: Any) -> Any:
        if self._written or self._room() is not None or self._stored_length() <= self._dropped:
            self.give_up()
        self._dropped += 1
        self._record(method, *args)
        return self._stored(self._key(self._dropped - 1))

    def _room(self) -> int | None:
        room = getattr(self._real, "maxlen", None)
        if isinstance(self._real, collections.deque):
            self._guards.require_equal(self._guards.attribute(self._source, "maxlen"), room)
        if room is not None and room <= len(self._appended):
            self.give_up()
        return room

    def length(self) -> Any:
        length = self._stored_length()
        if self._appended or self._dropped:
            length, room = length + (len(self._appended) - self._dropped), self._room()
            if room is not None:
                return self._reader.numbers.apply(min, length, room)
        return length

    def reduced(self, function: Any) -> Any:
        room = self._room()
        start = self._dropped if room is None else len(self._appended) - room
        return self._reduced(function, self._real, start, self._appended)

    def operate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`+=`, and NumPy's reductions of the whole sequence."""
        if function is operator.iadd and not isinstance(self._real, tuple):
            self.extend(args[1])
            return args[0]
        name, numpy = function.__name__, sys.modules.get("numpy")
        reduction = {"mean": sum, "sum": sum, "max": max, "min": min}.get(name)
        if not (reduction and numpy) or len(args) > 1 or kwargs or not self:
            self.give_up()
        result = self.reduced(reduction)
        return numpy.divide(result, self.length()) if name == "mean" else numpy.positive(result)

    def __contains__(self, item: Any) -> bool:
        whole, known = self.whole() or self.give_up(), self._key(item)
        return self._ask(operator.contains, whole, known, path=f"{known.path} in {whole.path}")

    def _index(self, index: Any) -> Any:
        """A plain or changing int. The guard code has shown it to be in range, if it knows it."""
        if isinstance(index, Tensor) and not index.ndim:
            index = self._reader.numbers.from_tensor(index)
        index = self._reader.numbers.of_size(index)
        if not isinstance(index, numbers.Integral) or self._appended or self._dropped:
            self.give_up()
        if known := self._reader.known(index):
            self._call(operator.getitem, [self._whole, known])
        return index

    def _is_same_key(self, a: Any, b: Any) -> bool:
        return a is b or bool((a - b) % self._stored_length() == 0)

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(self._real) not in (list, collections.deque):
            self.give_up()
        self._write(self._index(index), value)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._slice(index)
        if type(index) is int and index < 0 and (self._appended or self._dropped):
            return self._from_end(-index)
        index = self._index(index)
        if (value := self._last_written(index)) is not MISSING:
            return value
        if self._reader.known(index) is None and (dtype := _exact_dtype(self._real)):
            is_changed, self.is_changed = self.is_changed, False  # but not at this index
            table, self.is_changed = self.tensor(dtype), is_changed
            self._ask(_holds_only, self._whole, self._key(type(self._real[0])))
            return table[index].item()
        return self._stored(self._key(index))

    def _slice(self, part: slice) -> Any:
        if (
            not self.is_changed
            and (known := self._reader.known(part))
            and is_data(self._real[known.value])
        ):
            return self._reader.visit(*self._call(operator.getitem, [self._whole, known]))
        is_tail = type(part.start) is int and part.start < 0 and part.stop is part.step is None
        if self._written or not (is_tail and isinstance(self._real, list)):
            self.give_up()
        present = operator.index(self._reader.numbers.apply(min, self.length(), -part.start))
        return [self._from_end(distance) for distance in range(present, 0, -1)]

    def _from_end(self, distance: int) -> Any:
        if (self._dropped or self._room() is not None) and self.length() < distance:
            self.give_up()
        if distance <= len(self._appended):
            return self._appended[-distance]
        return self._stored(self._key(len(self._appended) - distance))


def _reduce_without(function: Any, container: Any, start: int, *left_out: Any) -> Any:
    """Of the items from earlier calls that this call leaves in place."""
    if isinstance(container, dict):
        items = [item for key, item in container.items() if key not in left_out]
    else:
        items = list(container)
        for index in sorted({index % len(items) for index in left_out}, reverse=True):
            del items[index]
    return function(items[start:]) if items[start:] or function is sum else None


def _holds_only(items: Any, kind: type) -> bool:
    return {kind}.issuperset(map(type, items))


def _exact_dtype(items: Any) -> torch.dtype | None:
    """The dtype from which `.item()` gives these numbers back as they are."""
    kind = type(items[0]) if items and is_plain_number(items[0]) else object
    dtypes: dict[type, torch.dtype] = {int: torch.int64, float: torch.float64}
    return dtypes.get(kind) if _holds_only(items, kind) else None
