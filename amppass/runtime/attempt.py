"""Launches graphs for one call, until one has guessed every branch right and needs no repair."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any, Protocol

from amppass import ir
from amppass.audit.interpreter import is_out_of_memory
from amppass.capture import CallValues, Request
from amppass.lowering.backend import Backend
from amppass.lowering.budget import Budget, OverBudget
from amppass.options import Options
from amppass.runtime import nan_search
from amppass.runtime.auditor import Auditor
from amppass.runtime.call_report import CallReport
from amppass.runtime.fallback import Fallback
from amppass.runtime.late_offenses import LateOffenses
from amppass.runtime.launch import Launcher
from amppass.runtime.skips import Skips
from amppass.runtime.state import State
from amppass.runtime.variants import Variants


class Runner(Protocol):
    """What an attempt needs of its step."""

    options: Options
    variants: Variants
    backend: Backend
    budget: Budget | None
    auditor: Auditor
    skips: Skips
    late_offenses: LateOffenses
    fallback: Fallback

    @property
    def state(self) -> State: ...

    def advice_on_memory(self, launcher: Launcher, fetched: Sequence[Any]) -> str: ...

    def prepare(
        self, function: Any, request: Request, flushes: bool
    ) -> tuple[Launcher, Sequence[Any]]: ...


class Attempt:
    def __init__(
        self,
        runner: Runner,
        function: Any,
        request: Request,
        flushes: bool = False,
        audits: bool = True,
    ) -> None:
        self._runner, self._function, self._request = runner, function, request
        self._flushes, self._may_audit = flushes, audits
        # So many branches, from the first on, are known to be right.
        self._trusted = 0
        # The last launch that took another branch than its trace, and what it was asked for.
        self._strayed: tuple[Launcher, Sequence[Any], int, Request] | None = None

    def run(self) -> tuple[Launcher, CallValues]:
        while True:
            self._runner.fallback.is_ruled_out = False
            launcher, fetched = self._runner.prepare(self._function, self._request, self._flushes)
            if self._is_cleared(launcher, fetched) and (call := self._launch(launcher, fetched)):
                return launcher, call

    def _follow(self, answers: list[int]) -> None:
        if answers:
            self._trusted, self._request = len(answers), self._request.answered(answers)

    def _is_cleared(self, launcher: Launcher, fetched: Sequence[Any]) -> bool:
        """Does what comes before a launch. False if that has shown another graph to be needed."""
        runner, strayed, known = self._runner, self._strayed, len(self._request.known)
        # A check in Python may fail in 16 bits alone.
        if launcher.trace.raises and strayed and runner.auditor.after_failure(*strayed[:3], True):
            self._trusted, self._request, self._strayed = strayed[2], strayed[3], None
            return False
        try:
            launcher.fit(runner.backend, runner.budget, fetched, runner.state)
        except OverBudget:
            if runner.options.memory_budget != "auto":
                raise
            advice = runner.advice_on_memory(launcher, fetched)
            raise OverBudget(f"Out of memory, before anything has run. {advice}") from None
        if launcher.needs_probe:
            launcher.lower()
            if answers := launcher.probe(fetched, runner.state, known):
                self._request = self._request.answered(answers)
                return False
        if launcher.trace.detects_anomalies and not self._flushes:
            with contextlib.suppress(ir.Strayed):  # the launch will find that too
                nan_search.raise_on_anomaly(launcher, fetched, runner.state, self._trusted)
        is_due = self._may_audit and runner.auditor.is_due(launcher)
        # A compile that fails must leave them, so the first call keeps them for now.
        if launcher.is_lowered and (is_due or runner.auditor.is_state_due(launcher)):
            launcher.free_stale_grads(fetched)
        if is_due:
            self._may_audit = not runner.auditor.before_launch(launcher, fetched, known)
            if launcher.plan != runner.state.plan:
                return False
        if runner.auditor.is_state_due(launcher):
            runner.auditor.before_update(launcher, fetched)
            if launcher.plan != runner.state.plan:
                return False
        launcher.lower()
        return True

    def _launch(self, launcher: Launcher, fetched: Sequence[Any]) -> CallValues | None:
        """None if the call is to be repeated: after a repair, or along another branch."""
        runner, request, may_repeat = self._runner, self._request, self._runner.options.retries > 0
        self._trusted = max(min(self._trusted, len(request.known)), len(request.journal.settled))
        try:
            call = runner.fallback.launch(
                launcher, fetched, runner.state, self._trusted, may_repeat
            )
        except ir.Strayed as stop:
            self._after_straying(launcher, fetched, stop)
        except (RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # they hold the activations
                # It keeps its type and its text, by which libraries look for a batch size.
                error.args = (f"{error}\n{runner.advice_on_memory(launcher, fetched)}",)
            if not self._can_avoid(error, launcher, fetched):
                raise
        else:
            if (answers := launcher.wrong_guess(call, self._trusted)) is None:
                runner.fallback.is_ruled_out = True
                return call if self._stands(launcher, call) else None
            self._after_wrong_guess(launcher, call, answers)
        return None

    def _after_straying(self, launcher: Launcher, fetched: Sequence[Any], stop: ir.Strayed) -> None:
        """The graph has stopped at an opaque call. An overflow must not be what makes that fail."""
        launcher.rewind_draws()
        is_own = stop.failed and not launcher.program.groups
        if is_own and self._runner.skips.repair(launcher, fetched, branch=len(stop.answers) - 1):
            del self._request.journal.entries[stop.failed]
        else:
            self._follow(stop.answers)

    def _can_avoid(self, error: Exception, launcher: Launcher, fetched: Sequence[Any]) -> bool:
        """Whether an op's error may come from 16 bits or from a wrong guess, and not the data."""
        if not launcher.raises_on_host or launcher.program.groups:
            return False
        launcher.rewind_draws()
        if not is_out_of_memory(error) and self._mend(launcher, fetched):
            return True
        # The branch that was guessed wrong may have been there to prevent just this.
        if len(guessed := launcher.trace.assumed) <= len(self._request.known):
            return False
        answers = self._runner.variants.trace(self._function, self._request)[0].trace.assumed
        if is_other := answers != guessed[: len(answers)]:
            self._follow(answers)
        return is_other

    def _after_wrong_guess(self, launcher: Launcher, call: CallValues, answers: list[int]) -> None:
        """An overflow must not choose the branch, as it would in `if loss.isnan()`."""
        launcher.rewind_draws()
        found, program, skips = launcher.findings(call), launcher.program, self._runner.skips
        has_overflowed = found.overflow or not (program.groups or found.fits)
        if not (has_overflowed and skips.repair(launcher, call.fetched, branch=len(answers) - 1)):
            self._strayed = launcher, call.fetched, self._trusted, self._request
            self._follow(answers)

    def _stands(self, launcher: Launcher, call: CallValues) -> bool:
        """Take in what a launch has found. False if it has been repaired, and is to be repeated."""
        if "findings" not in launcher.signature.reports:
            return True
        runner, program = self._runner, launcher.program
        scaling = "fixed" if runner.state.is_overridden else runner.state.scaling
        report = CallReport(runner.variants.calls, launcher, call, scaling)
        if program.stops_on_overflow and (number := report.findings.overflow):
            launcher.rewind_draws()
            if runner.skips.repair(launcher, call.fetched, launcher.suspects.results[number - 1]):
                return False
        if program.stops_on_offense and report.findings.offense:
            check = launcher.suspects.checks[report.findings.offense - 1]
            if check.is_rounded:
                launcher.rewind_draws()
                if self._mend(launcher, call.fetched):
                    return False
            raise check.error(report.findings.offender)
        runner.late_offenses.add(report)
        runner.skips.after_call(report, call.fetched)
        return True

    def _mend(self, launcher: Launcher, fetched: Sequence[Any]) -> bool:
        """An op may have failed for an overflow, or for too much rounding."""
        if self._runner.skips.repair(launcher, fetched):
            return True
        return self._runner.auditor.after_failure(launcher, fetched, self._trusted)
