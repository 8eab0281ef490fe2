"""The numbers that an effect may change, such as the rates that a scheduler sets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from amppass.capture.parts import Rule
from amppass.capture.replay import CallValues, Template, once
from amppass.capture.state import Snapshot
from amppass.capture.symbolic import Expr, Number, is_scalar


class LateNumbers(Rule):
    def read_after_last_effect(
        self, snapshots: Iterable[Snapshot], needed: Callable[[], NoReturn]
    ) -> None:
        """The step finds stand-ins from now on. `needed` is called if the graph needs one."""
        reads: list[Template] = []
        for snapshot in snapshots:
            for key, value in list(snapshot.initial.items()):
                late = self._read_later(snapshot, (key,), value, reads, needed)
                if late is not value:
                    self._walker.override(snapshot, key, late)
        # Now, before a later assignment or a later effect changes them again.
        self._effects.add(lambda _: None, lambda call: [read(call) for read in reads])

    def _read_later(
        self,
        snapshot: Snapshot,
        keys: tuple[Any, ...],
        value: Any,
        reads: list[Template],
        needed: Callable[[], NoReturn],
    ) -> Any:
        if isinstance(value, (list, tuple)) and value and all(map(is_scalar, value)):
            items = (
                self._read_later(snapshot, (*keys, i), x, reads, needed)
                for i, x in enumerate(value)
            )
            return tuple(items) if isinstance(value, tuple) else list(items)
        if not is_scalar(value) or isinstance(value, bool):
            return value

        @functools.cache
        def plan() -> Template:
            holder = self._templates.source(snapshot.source)

            def read(call: CallValues) -> Any:
                return functools.reduce(lambda found, key: found[key], keys, holder(call))

            reads.append(once(read))
            return reads[-1]

        return Number(self._numbers, Expr(value.__class__, later=(plan, needed)))
