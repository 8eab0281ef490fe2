"""Learns why calls were skipped, and widens what overflowed fp16. A clean call never waits."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from amppass import ir
from amppass.capture import Call
from amppass.ir import SkipCause
from amppass.runtime import nan_search, probes
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.launch import Launcher
from amppass.runtime.ranks import shared_plan
from amppass.runtime.stalled_training import StallWarning
from amppass.runtime.state import State
from amppass.runtime.warning import warn

logger = logging.getLogger(__name__)

# A GPU's findings are read this many calls later, when it has long moved on. The number is fixed,
# so that all ranks act in the same call and a run can be repeated.
GPU_LAG = 3


@dataclasses.dataclass
class _Report:
    """What one call has found, on its way to the host, and what it takes to repeat the call."""

    sent: HostCopy
    number: int
    launcher: Launcher
    fetched: Sequence[Any]
    scaling: str

    @property
    def findings(self) -> list[int]:
        return self.sent[0]

    @property
    def spoiled(self) -> list[float]:
        """For each checked weight, whether the update has made it not finite."""
        return self.sent[1] if self.launcher.program.checked_weights else []


class Skips:
    def __init__(self, name: str, state: State) -> None:
        self._name, self._state = name, state
        self._under_way: collections.deque[_Report] = collections.deque()
        self._count, self._stall = 0, StallWarning()
        self._last: Callable[[], str | None] = lambda: None
        # The parameters that an update has spoiled, and with their calls those not yet warned of.
        self._spoiled: set[str] = set()
        self._unreported: list[tuple[int, str]] = []

    def after_call(self, number: int, launcher: Launcher, call: Call) -> None:
        findings, spoiled = launcher.report(call, "findings"), launcher.report(call, "spoiled")
        if findings is None:
            return
        sent = HostCopy(findings) if spoiled is None else HostCopy(findings, spoiled)
        scaling = "fixed" if self._state.is_overridden else self._state.scaling
        self._under_way.append(_Report(sent, number, launcher, call.fetched, scaling))
        self._catch_up(GPU_LAG if sent.is_asynchronous else 0)

    def note_retry(self) -> None:
        """The last attempt is about to be repeated, so it is no skipped update."""
        self._catch_up()
        self._count -= 1

    def _catch_up(self, lag: int = 0) -> None:
        """Every rank must call this at the same point."""
        while len(self._under_way) > lag:
            report = self._under_way.popleft()
            first_cause, is_clean, is_at_floor, fits = report.findings
            decides = not report.launcher.program.defers_skip
            if is_clean:
                if decides:
                    self._stall.note_update()
                self._note_spoiled(report)
                continue
            self._count += decides
            if describe := self._describer(report):
                self._last = describe
            if (
                first_cause >= 0
                and (cause := report.launcher.program.skip_causes[first_cause]).sites
            ):
                self.repair(report.launcher, report.fetched, cause)
            if decides and not fits:
                program = report.launcher.program
                self._state.plan = shared_plan(self._state.plan, program.groups, program.device)
            if decides:
                self._note_skip(report, bool(is_at_floor), bool(fits))

    def _note_spoiled(self, report: _Report) -> None:
        for name in itertools.compress(report.launcher.program.checked_weights, report.spoiled):
            if name not in self._spoiled:
                self._spoiled.add(name)
                self._unreported.append((report.number, name))

    def _note_skip(self, report: _Report, is_at_floor: bool, fits: bool) -> None:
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
        self._stall.warn(self._name, self._last)

    def forget(self) -> None:
        self._under_way.clear()
        self._spoiled.clear()
        self._stall.note_update()

    def summary(self) -> tuple[int, str | None]:
        """How many updates were skipped, and why the last was. This waits for the device."""
        count, describe = self._count, self._last
        for report in self._under_way:
            count += not (report.launcher.program.defers_skip or report.findings[1])
            describe = self._describer(report) or describe
        return count, describe()

    def last_cause(self) -> str | None:
        return self.summary()[1]

    def _describer(self, report: _Report) -> Callable[[], str] | None:
        first_cause, is_clean, *_ = report.findings
        program, start = report.launcher.program, f"call {report.number}: "
        if first_cause < 0:
            is_foreign = not is_clean and program.groups and not report.launcher.sums
            return (
                (lambda: f"{start}another rank found a value that is not finite")
                if is_foreign
                else None
            )
        cause = program.skip_causes[first_cause]
        call = report.launcher, report.fetched, self._state
        if cause.kind in ("loss", "gradient"):  # these take a rerun, which can wait
            return functools.cache(lambda: start + nan_search.describe(cause, *call))
        return functools.partial(str, start + nan_search.describe(cause, *call))

    def repair(
        self,
        launcher: Launcher,
        fetched: Sequence[Any],
        first: SkipCause | None = None,
        branch: int | None = None,
    ) -> bool:
        """Widen what overflows in this call, up to a branch. False if there is nothing new.

        The first overflow hides those behind it. A forward in fp32 shows them all.
        """
        state, found = self._state, [first] if first else []
        watched = {site for cause in launcher.program.skip_causes for site in cause.sites}
        if not watched or (first and state.plan.overflowed.issuperset(first.sites)):
            return False
        probe = functools.partial(probes.overflow_probe, sites=watched, branch=branch)
        # If memory runs out or the step fails in fp32 too, overflows show themselves one by one.
        with contextlib.suppress(RuntimeError, IndexError, ir.Strayed):
            for op, excess in zip(*launcher.replay(probe, fetched, state), strict=True):
                if 0 < excess < math.inf:
                    found.append(SkipCause.at(op, "overflow", sites=(ir.notes(op).site,)))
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
