"""An LR scheduler that is stepped inside the step.

Its `step` runs in plain Python after the graph. A skipped call leaves that out, unless the step
calls it only once in many updates. What the step reads from it afterwards is read at that time.
If such a value is needed in the graph, as by a second optimizer step, the trace starts over and
goes through the scheduler's code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Rules
from amppass.capture.guards import Source
from amppass.capture.parts import Rule
from amppass.capture.replay import CallValues, Template, When, once
from amppass.capture.state import Snapshot
from amppass.capture.symbolic import Expr, Number, is_scalar


def _step(scheduler: Any, args: Any, kwargs: Any) -> None:
    scheduler.step(*args, **kwargs)


class Schedulers(Rule):
    def register(self, rules: Rules) -> None:
        rules.objects[torch.optim.lr_scheduler.LRScheduler] = self._reach

    def _reach(self, scheduler: Any, source: Source) -> None:
        if source.path not in self._context.history.concrete:
            snapshot = self._walker.snapshots[id(vars(scheduler))]
            self._walker.override(
                snapshot, "step", functools.partial(self._record, scheduler, source)
            )

    def _record(self, scheduler: Any, source: Source, *args: Any, **kwargs: Any) -> None:
        trace_through = functools.partial(self._context.history.restart_without, source.path)
        self._effects.call(_step, scheduler, args, kwargs, when=When.APPLIED)
        self._effects.note_scheduler(source)
        with self._context.paused():
            reads: list[Template] = []
            for snapshot in self._snapshots(scheduler):
                if isinstance(snapshot.initial.get("lr"), Tensor):
                    trace_through()
                for key, value in list(snapshot.initial.items()):
                    late = self._read_later(snapshot, (key,), value, reads, trace_through)
                    if late is not value:
                        self._walker.override(snapshot, key, late)
            # Now, before a later assignment or a later scheduler changes them again.
            self._effects.add(lambda _: None, lambda call: [read(call) for read in reads])

    def _snapshots(self, scheduler: Any) -> list[Snapshot]:
        walker = self._walker
        for name in ("optimizer", _torch.INNER_SCHEDULERS):
            walker.mention_on(scheduler, name)
        holders = [vars(scheduler), *scheduler.optimizer.param_groups]
        holders += [vars(inner) for inner in getattr(scheduler, _torch.INNER_SCHEDULERS, ())]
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
            holder = self._templates.source(snapshot.source)

            def read(call: CallValues) -> Any:
                return functools.reduce(lambda found, key: found[key], keys, holder(call))

            reads.append(once(read))
            return reads[-1]

        return Number(self._numbers, Expr(value.__class__, later=(plan, needed)))
