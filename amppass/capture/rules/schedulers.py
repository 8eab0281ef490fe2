"""An LR scheduler that is stepped inside the step.

Its `step` runs in plain Python after the graph. A skipped call leaves that out, unless the step
calls it only once in many updates. What the step reads from it afterwards is read at that time.
If such a value is needed in the graph, as by a second optimizer step, the trace starts over and
goes through the scheduler's code.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Rules
from amppass.capture.guards import Source
from amppass.capture.parts import Rule
from amppass.capture.replay import When
from amppass.capture.rules.late_numbers import LateNumbers
from amppass.capture.state import Snapshot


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
            snapshots = self._snapshots(scheduler)
            if any(isinstance(each.initial.get("lr"), Tensor) for each in snapshots):
                trace_through()
            LateNumbers(self._parts).read_after_last_effect(snapshots, trace_through)

    def _snapshots(self, scheduler: Any) -> list[Snapshot]:
        walker = self._walker
        for name in ("optimizer", _torch.INNER_SCHEDULERS):
            walker.mention_on(scheduler, name)
        holders = [vars(scheduler), *scheduler.optimizer.param_groups]
        holders += [vars(inner) for inner in getattr(scheduler, _torch.INNER_SCHEDULERS, ())]
        return [walker.snapshots[id(holder)] for holder in holders]
