"""Learns why calls were skipped, and widens what overflowed fp16. A clean call never waits."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from amppass import ir
from amppass.ir import SkipCause
from amppass.runtime import nan_search, probes
from amppass.runtime.call_report import CallReport
from amppass.runtime.launch import Launcher
from amppass.runtime.ranks import shared_plan
from amppass.runtime.stalled_training import StallWarning
from amppass.runtime.state import State
from amppass.runtime.warning import warn

logger = logging.getLogger(__name__)

# A GPU's findings are read this many calls later, when it has long moved on. The number is fixed,
# so that all ranks act in the same call and a run can be repeated.
GPU_LAG = 3
# What it takes to run a part of a call again.
Rerun = tuple[Launcher, Sequence[Any]]


class Skips:
    def __init__(self, name: str, state: State) -> None:
        self._name, self._state = name, state
        self._under_way: collections.deque[CallReport] = collections.deque()
        self._count, self._stall = 0, StallWarning()
        self._last: Callable[[], str | None] = lambda: None
        # The parameters that an update has spoiled, and with their calls those not yet warned of.
        self._spoiled: set[str] = set()
        self._unreported: list[tuple[int, str]] = []

    def after_call(self, report: CallReport, fetched: Sequence[Any]) -> None:
        self._under_way.append(report)
        self._catch_up(GPU_LAG if report.sent.is_asynchronous else 0, (report.launcher, fetched))

    def note_retry(self) -> None:
        """The last attempt is about to be repeated, so it is no skipped update."""
        self._catch_up()
        self._count -= 1

    def _catch_up(self, lag: int = 0, newest: Rerun | None = None) -> None:
        """Every rank must call this at the same point."""
        while len(self._under_way) > lag:
            report = self._under_way.popleft()
            first_cause, is_clean, is_at_floor, fits, *_ = report.findings
            decides = not report.launcher.program.defers_skip
            if is_clean:
                if decides and "skipped" in report.launcher.signature.reports:
                    self._stall.note_update()
                self._note_spoiled(report)
                continue
            self._count += decides
            if describe := self._describer(report):
                self._last = describe
            if first_cause >= 0 and (cause := report.launcher.suspects.causes[first_cause]).sites:
                self.repair(report.launcher, report.inputs.fetched(), cause, instead=newest)
            if decides and not fits:
                program = report.launcher.program
                self._state.plan = shared_plan(self._state.plan, program.groups, program.device)
            if decides:
                self._note_skip(report, is_at_floor, fits)

    def _note_spoiled(self, report: CallReport) -> None:
        for name in itertools.compress(report.launcher.suspects.weights, report.spoiled):
            if name not in self._spoiled:
                self._spoiled.add(name)
                self._unreported.append((report.number, name))

    def _note_skip(self, report: CallReport, is_at_floor: bool, fits: bool) -> None:
        if not fits and report.launcher.plan.overflowed != self._state.plan.overflowed:
            return  # the next graph is another
        if report.scaling != "dynamic":
            self._stall.note_skip(report.scaling)
        elif is_at_floor or not fits:
            self._stall.note_skip("floor" if fits else "forward")

    def warn_of_trouble(self) -> None:
        """At the end of a call, since a filter may turn the warning into an error."""
        if self._unreported:
            (number, name), more, self._unreported = self._unreported[0], self._unreported[1:], []
            others = f" So did {', '.join(each for _, each in more)}." if more else ""
            warn(
                f"{name} became not finite in the update of call {number} of {self._name}, though "
                f"every gradient was finite.{others} Look at the optimizer's settings, such as "
                "eps and lr, and go back to an earlier checkpoint."
            )
        self._stall.warn(self._name, self.last_cause)

    def forget(self) -> None:
        self._under_way.clear()
        self._spoiled.clear()
        self._stall.note_update()

    def summary(self) -> tuple[int, str | None]:
        """How many updates were skipped, and why the last was. This waits for the device."""
        count, describe = self._count, self._last
        for report in self._under_way:
            count += not (report.launcher.program.defers_skip or report.findings.is_clean)
            describe = self._describer(report) or describe
        return count, describe()

    def last_cause(self) -> str | None:
        return self.summary()[1]

    def _describer(self, report: CallReport) -> Callable[[], str] | None:
        first_cause, is_clean, *_ = report.findings
        program, start = report.launcher.program, f"call {report.number}: "
        if first_cause < 0:
            is_foreign = not is_clean and program.groups and not report.launcher.sums
            return (
                (lambda: f"{start}another rank found a value that is not finite")
                if is_foreign
                else None
            )
        cause = report.launcher.suspects.causes[first_cause]
        launcher, inputs = report.launcher, report.inputs
        if cause.kind in ("loss", "gradient"):  # these take a rerun, which can wait
            return functools.cache(
                lambda: start + nan_search.describe(cause, launcher, inputs.fetched(), self._state)
            )
        return functools.partial(str, start + nan_search.describe(cause, launcher, (), self._state))

    def repair(
        self,
        launcher: Launcher,
        fetched: Sequence[Any],
        first: SkipCause | None = None,
        branch: int | None = None,
        instead: Rerun | None = None,
    ) -> bool:
        """Widen what overflows in this call, up to a branch. False if there is nothing new.

        The first overflow hides those behind it. A forward in fp32 shows them all. If the batch
        is gone by now, that forward runs on the call that is given `instead`.
        """
        state, found = self._state, [first] if first else []
        watched = launcher.suspects.watched_sites
        if not watched or (first and state.plan.overflowed.issuperset(first.sites)):
            return False
        probe = functools.partial(probes.overflow_probe, sites=watched, branch=branch)
        for each, inputs in filter(None, [(launcher, fetched), instead]):
            # Without a rerun, overflows show themselves one by one.
            with contextlib.suppress(RuntimeError, IndexError, ir.Strayed):
                for op, excess in zip(*each.replay(probe, inputs, state), strict=True):
                    if 0 < excess < math.inf:
                        where, sites = ir.line_of(op), (ir.notes(op).site,)
                        found.append(SkipCause("overflow", ir.module_of(op), where, sites))
                break
        fresh = [cause for cause in found if not state.plan.overflowed.issuperset(cause.sites)]
        for name, where in dict.fromkeys((cause.name, cause.where) for cause in fresh):
            logger.warning(
                "amppass: %s overflows float16 in %s, and runs in float32 from now on (%s)",
                *(name or "an op", self._name, where),
            )
        state.plan = state.plan.with_overflows(site for cause in fresh for site in cause.sites)
        return bool(fresh)


def describe_site(site: str) -> str:
    module, _, count = site.rpartition("#")
    return f"{module or 'the step'}: matmul, convolution or attention number {count}"
