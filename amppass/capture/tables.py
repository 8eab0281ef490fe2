"""A container whose contents cannot be guarded: a growing log, a long schedule, a NumPy array.

The step can add to it, index it for a number, ask for its length or sum, take its last few items,
or make a tensor of it. Any other use makes it an ordinary container again, guarded item by item.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from amppass.capture.frames import running_tracer
from amppass.capture.guards import Source
from amppass.capture.scalars import Number, is_plain_number, is_scalar
from amppass.capture.standins import StandIn

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


class Table(StandIn):
    """What the step holds in place of such a container."""

    __slots__ = ("amppass_access",)

    def _amppass_target(self) -> Any:
        return self.amppass_access if running_tracer() else self.amppass_value

    def __getattr__(self, name: str) -> Any:
        if name in ("append", "extend", "add") and hasattr(self.amppass_value, name):
            return getattr(self._amppass_target(), name)
        return super().__getattr__(name)

    def __bool__(self) -> bool:
        return bool(self._amppass_target())

    def __getitem__(self, index: Any) -> Any:
        return self._amppass_target()[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._amppass_target()[key] = value


class Access:
    """The uses of one table in one trace."""

    def __init__(
        self, tracer: Tracer, real: Any, source: Source, give_up: Callable[[], None]
    ) -> None:
        self._tracer, self._real, self._source, self._give_up = tracer, real, source, give_up
        self._appended: list[Any] = []
        # The method calls that have not been made effects yet.
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        self._last: dict[int, Any] = {}

    def append(self, item: Any) -> None:
        self._appended.append(item)
        self.calls.append(("append", (item,)))

    def extend(self, items: Iterable[Any]) -> None:
        for item in items:
            self.append(item)

    def add(self, item: Any) -> None:
        self.calls.append(("add", (item,)))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(self._real, dict):
            self._give_up()
        self.calls.append(("__setitem__", (key, value)))

    def _fetch(self, expression: str, path: str, value: Any) -> Number:
        """A number that the guard code takes from the real container on every call."""
        guards = self._tracer.guards
        if not is_plain_number(value):
            self._give_up()
        held = guards.fetch(expression, path)
        guards.require_value(held, value, guards.has_type(held, value))
        return self._tracer.numbers.from_slot(value, held, type(value))

    def _measure(self, function: Callable[[Any], Any]) -> Number:
        """Of the items from earlier calls that are still there after this call's appends."""
        if isinstance(self._real, (dict, set)):
            self._give_up()
        room = getattr(self._real, "maxlen", None)
        if room is not None and room <= len(self._appended):
            self._give_up()
        start = None if room is None else len(self._appended) - room

        def measure(items: Any) -> Any:
            return function(items if start is None else list(items)[start:])

        guards = self._tracer.guards
        guards.require(
            f"getattr({self._source}, 'maxlen', None) == {room}", f"{self._source.path} changed"
        )
        expression = f"{guards.constant(measure)}({self._source})"
        return self._fetch(
            expression, f"{function.__name__}({self._source.path})", measure(self._real)
        )

    def length(self) -> Any:
        return operator.add(self._measure(len), len(self._appended))

    def __bool__(self) -> bool:
        return self.length() > 0

    def total(self) -> Any:
        if not all(map(is_scalar, self._real)):
            self._give_up()
        return sum(self._appended, self._measure(sum))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self._real, dict) or (
            isinstance(self._real, collections.deque) and index != -1
        ):
            self._give_up()
        if type(index) is int and index < 0:
            return self._from_end(-index)
        if type(index) is slice and type(index.start) is int and index.start < 0:
            if index.stop is not None or index.step is not None or not isinstance(self._real, list):
                self._give_up()
            present = operator.index(self._tracer.numbers.apply(min, self.length(), -index.start))
            return [self._from_end(distance) for distance in range(present, 0, -1)]
        code, position = (
            (index.expr.source, index.expr.hint) if type(index) is Number else (index, index)
        )
        if type(position) is not int or self._appended:
            self._give_up()
        return self._fetch(
            f"{self._source}[{code}]", f"{self._source.path}[...]", self._real[position]
        )

    def _from_end(self, distance: int) -> Any:
        if distance <= len(self._appended):
            return self._appended[-distance]
        index, tracer = len(self._appended) - distance, self._tracer
        if index not in self._last:
            item, code, path = (
                self._real[index],
                f"{self._source}[{index}]",
                f"{self._source.path}[{index}]",
            )
            with tracer.paused():
                self._last[index] = (
                    self._fetch(code, path, item)
                    if is_plain_number(item)
                    else tracer.slots.visitor.visit(item, tracer.guards.fetch(code, path))
                )
        return self._last[index]

    def tensor(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An input of the graph, which the guard code makes from the real container."""
        tracer, guards = self._tracer, self._tracer.guards
        if self._appended:
            self._give_up()
        with tracer.paused():
            convert = functools.partial(torch.as_tensor, dtype=dtype, device="cpu")
            call = f"{guards.constant(convert)}({self._source})"
            held = guards.fetch(call, f"tensor({self._source.path})")
            return tracer.slots.visitor.visit(convert(self._real), held)


def call_method(container: Any, name: str, args: tuple[Any, ...]) -> None:
    getattr(container, name)(*args)
