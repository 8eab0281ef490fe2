"""A list that grows from call to call, such as a history of losses.

Its length and its items cannot be guarded, or every call would retrace. The step can add to it, and
ask for its length, its sum and its last few items. Any other use makes it an ordinary list again.
"""

from __future__ import annotations

import collections
import operator
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from amppass.capture.guards import Source
from amppass.capture.scalars import is_plain_number, is_scalar
from amppass.capture.standins import StandIn

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


class Log:
    def __init__(
        self, tracer: Tracer, real: Any, source: Source, give_up: Callable[[], None]
    ) -> None:
        self._tracer, self._real, self._source, self._give_up = tracer, real, source, give_up
        self.added: list[Any] = []
        self._taken = 0
        self._last: dict[int, Any] = {}

    def take_added(self) -> list[Any]:
        """What has been added since this was last asked."""
        fresh, self._taken = self.added[self._taken :], len(self.added)
        return fresh

    def _measure(self, function: Callable[[Any], Any]) -> Any:
        """A number that the guard code works out from the real list on every call."""
        guards, value = self._tracer.guards, function(self._real)
        if isinstance(self._real, collections.deque) or not is_plain_number(value):
            self._give_up()  # a deque drops items as others come
        path = f"{function.__name__}({self._source.path})"
        held = guards.fetch(f"{guards.constant(function)}({self._source})", path)
        guards.require_value(held, value, guards.has_type(held, value))
        return self._tracer.numbers.from_slot(value, held, type(value))

    def length(self) -> Any:
        return self._measure(len) + len(self.added)

    def total(self) -> Any:
        if not all(map(is_scalar, self._real)):
            self._give_up()
        return sum(self.added, self._measure(sum))

    def item(self, index: Any) -> Any:
        if type(index) is int and index < 0:
            return self._from_end(-index)
        is_tail = type(index) is slice and type(index.start) is int and index.start < 0
        if not is_tail or index.stop is not None or index.step is not None:
            self._give_up()
        count = -index.start
        present = operator.index(self._tracer.numbers.apply(min, self.length(), count))
        return [self._from_end(distance) for distance in range(present, 0, -1)]

    def _from_end(self, distance: int) -> Any:
        if distance <= len(self.added):
            return self.added[-distance]
        index, tracer = len(self.added) - distance, self._tracer
        if isinstance(self._real, collections.deque) or -index > len(self._real):
            self._give_up()
        if index not in self._last:
            with tracer.paused():
                held = tracer.guards.fetch(
                    f"{self._source}[{index}]", f"{self._source.path}[{index}]"
                )
                item = self._real[index]
                if is_plain_number(item):  # it is another one on every call
                    tracer.guards.require_value(held, item, tracer.guards.has_type(held, item))
                    self._last[index] = tracer.numbers.from_slot(item, held, type(item))
                else:
                    self._last[index] = tracer.slots.visitor.visit(item, held)
        return self._last[index]


class AppendOnly(StandIn):
    """What the step holds in place of such a list."""

    __slots__ = ("amppass_log",)

    def _is_traced(self) -> bool:
        return threading.get_ident() == self.amppass_thread

    def extend(self, items: Iterable[Any]) -> None:
        (self.amppass_log.added if self._is_traced() else self.amppass_value).extend(items)

    def append(self, item: Any) -> None:
        self.extend([item])

    def __iadd__(self, items: Iterable[Any]) -> AppendOnly:
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        return self.amppass_log.length() > 0 if self._is_traced() else bool(self.amppass_value)

    def __getitem__(self, index: Any) -> Any:
        return self.amppass_log.item(index) if self._is_traced() else self.amppass_value[index]
