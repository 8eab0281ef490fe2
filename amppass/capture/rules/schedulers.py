"""An LR scheduler that is stepped inside the step.

Its `step` runs in plain Python after the graph, and only if the update was applied. What the step
reads from it afterwards is read at that time. If such a value is needed in the graph, as by a
second optimizer step, the trace starts over and goes through the scheduler's code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from amppass.capture.base.history import Restart
from amppass.capture.guards.builder import Source
from amppass.capture.replay.reconstruction import Call, Template, once
from amppass.capture.replay.side_effects import When
from amppass.capture.state.snapshots import Snapshot
from amppass.capture.symbolic.scalars import Expr, Number, is_scalar

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


def _step(scheduler: Any, args: Any, kwargs: Any) -> None:
    scheduler.step(*args, **kwargs)


class Schedulers:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.reached: list[Any] = []

    def reach(self, scheduler: Any, source: Source) -> None:
        self.reached.append(scheduler)
        if source.path not in self._tracer.history.concrete:
            snapshot = self._tracer.walker.snapshots[id(vars(scheduler))]
            self._tracer.walker.override(
                snapshot, "step", functools.partial(self._record, scheduler, source)
            )

    def _record(self, scheduler: Any, source: Source, *args: Any, **kwargs: Any) -> None:
        tracer = self._tracer

        def trace_through() -> NoReturn:
            tracer.history.concrete.add(source.path)
            raise Restart

        tracer.host_calls.record(_step, scheduler, args, kwargs, when=When.APPLIED)
        with tracer.paused():
            reads: list[Template] = []
            for snapshot in self._snapshots(scheduler):
                if isinstance(snapshot.initial.get("lr"), Tensor):
                    trace_through()
                for key, value in list(snapshot.initial.items()):
                    late = self._read_later(snapshot, (key,), value, reads, trace_through)
                    if late is not value:
                        tracer.walker.override(snapshot, key, late)
            # Now, before a later assignment or a later scheduler changes them again.
            tracer.effects.add(lambda _: None, lambda call: [read(call) for read in reads])

    def _snapshots(self, scheduler: Any) -> list[Snapshot]:
        walker = self._tracer.walker
        for name in ("optimizer", "_schedulers"):
            walker.mention_on(scheduler, name)
        holders = [vars(scheduler), *scheduler.optimizer.param_groups]
        holders += [vars(inner) for inner in getattr(scheduler, "_schedulers", ())]
        return [walker.snapshots[id(holder)] for holder in holders]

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
            holder = self._tracer.templates.source(snapshot.source)

            def read(call: Call) -> Any:
                return functools.reduce(lambda found, key: found[key], keys, holder(call))

            reads.append(once(read))
            return reads[-1]

        return Number(self._tracer, Expr(value.__class__, later=(plan, needed)))
