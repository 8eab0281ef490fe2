"""The record of the Python objects that the step can reach, and of where each was found."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from amppass.capture.base import History
from amppass.capture.guards.builder import Guards, Source
from amppass.capture.guards.proxy import Proxy


class Reachable:
    # Guards a slot, and returns what the step should find in it. `Visitor` registers this.
    visit: Callable[[Any, Source], Any]
    # Holds the trace to the real values of stand-ins that cannot be put into their slots.
    do_without: Callable[[list[Any]], None]

    def __init__(self, guards: Guards, history: History) -> None:
        self._guards, self._history = guards, history
        # By id: every object reached, where it was first found, and what the step sees of it.
        self.reached: dict[int, tuple[Any, Source, Any]] = {}
        # Objects written in C, whose state cannot be seen.
        self.sealed: dict[int, Source] = {}
        self.arrays: list[tuple[Any, Any, Source]] = []
        self.modules: list[tuple[torch.nn.Module, Source]] = []
        self.optimizers: list[tuple[torch.optim.Optimizer, Source]] = []
        self.schedulers: list[Any] = []
        # Stand-ins for changing values, given on the bet that the step does not read them.
        self.unread: list[Proxy] = []
        # The step holds the result of a call that is made after the graph.
        self.has_pending = False

    def source_of(self, value: Any) -> Source | None:
        if issubclass(type(value), Proxy):
            return value.amppass_source if value.amppass_source.variable else None
        found = self.reached.get(id(value))
        return found[1] if found else None

    def stand_in(self, kind: type[Proxy], value: Any, source: Source) -> Proxy:
        def lose_bet() -> NoReturn:
            # Siblings go the same way, or a list of n strings would take n attempts.
            parent = source.path.rpartition("[")[0] if source.path[-2:-1].isdigit() else source.path
            paths = (stand_in.amppass_source.path for stand_in in self.unread)
            self._history.restart_without(*(path for path in paths if path.startswith(parent)))

        self._guards.require_type(source, value)
        self.unread.append(kind(value, source, lose_bet))
        return self.unread[-1]

    def guard_distinct(self) -> None:
        """Slots that share an object have their guards. Those that do not must not come to.

        Empty hook tables are left out. A model has thousands, and they may as well be one.
        """
        found = {
            id(value): source
            for value, source, _ in self.reached.values()
            if source.variable and (isinstance(value, torch.nn.Module) or not callable(value))
            if not (source.holds_hooks and _is_empty_table(value))
            if self._guards.is_kept(source)
        }
        sources = list(found.values())
        values = f"({''.join(f'{source}, ' for source in sources)})"
        reason = functools.partial(_merged, [source.path for source in sources])
        self._guards.require(
            f"len({{*map(id, {values})}}) == {len(found)}", reason, Source(values, "")
        )

    def restore_arrays(self) -> None:
        for array, before, _ in self.arrays:
            if array.tobytes() != before.tobytes():
                array[...] = before


def _is_empty_table(value: Any) -> bool:
    return type(value) is collections.OrderedDict and not value


def _merged(paths: list[str], values: tuple[Any, ...]) -> str:
    first: dict[int, int] = {}
    late = next(i for i, value in enumerate(values) if first.setdefault(id(value), i) != i)
    return f"{paths[late]} is now {paths[first[id(values[late])]]}"
