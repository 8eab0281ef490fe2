"""One call of a step: choosing a graph, launching it, and repeating it where that is called for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import ir
from amppass.audit.interpreter import is_out_of_memory
from amppass.capture import CallValues, Request, Trace
from amppass.errors import AmpError, CaptureError
from amppass.lowering.budget import Budget
from amppass.lowering.eager import Eager
from amppass.lowering.inductor.backend import Inductor
from amppass.options import Options
from amppass.runtime import checkpoint, checkpoint_matching, migrations, nan_search
from amppass.runtime.auditor import Auditor
from amppass.runtime.call_report import CallReport
from amppass.runtime.fallback import Fallback
from amppass.runtime.flush import KeptCall
from amppass.runtime.late_offenses import LateOffenses
from amppass.runtime.launch import Launcher
from amppass.runtime.skips import Skips
from amppass.runtime.stalled_training import SkipLimit
from amppass.runtime.state import State, scaling_of
from amppass.runtime.variants import Variant, Variants
from amppass.runtime.warning import warn
from amppass.runtime.window import Window


@dataclasses.dataclass
class Outcome:
    """What is kept of the last call."""

    launcher: Launcher
    skipped: Tensor | None = None
    loss: Tensor | None = None
    updates: bool = False


@dataclasses.dataclass
class _Search:
    """How far a call has got in finding the graph for the branches that its data takes."""

    request: Request
    flushes: bool
    # It may still be audited.
    audits: bool
    # So many branches, from the first on, are known to be right.
    trusted: int = 0
    # The last launch that took another branch than its trace, and what it was asked for.
    strayed: tuple[Launcher, Sequence[Any], int, Request] | None = None

    def follow(self, answers: list[int]) -> None:
        self.trusted, self.request = len(answers) or self.trusted, _answered(self.request, answers)


class Runner:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.last: Outcome | None = None
        self._state, self._is_ready = State(), False
        self.variants = Variants(name, options, self._state.owned, self._meet)
        self._inductor = (
            Inductor(options, name, self.variants.note_retrace)
            if options.backend == "inductor"
            else None
        )
        self.budget = Budget(name, options.memory_budget) if options.memory_budget else None
        self._skip_limit = SkipLimit(options.max_consecutive_skips)
        self.skips = Skips(name, self._state)
        self.auditor = Auditor(name, options, self._state)
        self._late_offenses = LateOffenses(name, self._state, self.auditor)
        self._scale_chosen = False
        # What was loaded, in case the first trace shows that the step has another kind of scale.
        self._loaded_scale: Mapping[str, Any] | None = None
        # Why the step has fallen back to plain PyTorch, if it has.
        self.refusal: str | None = None
        self._fallback = Fallback(options.fallback)
        # A loaded state dict that no call has matched with its model yet, and the one before it.
        self._unconfirmed: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None
        # The last call of the open window, through which a flush finds the update.
        self.kept_call: KeptCall | None = None
        self._window = Window(self._state)

    @property
    def state(self) -> State:
        if not self._scale_chosen:  # the default depends on the device, which no trace has shown
            on_gpu = self.options.dtype is None and torch.cuda.is_available()
            self.choose_scale(torch.get_autocast_dtype("cuda" if on_gpu else "cpu"))
        return self._state

    def choose_scale(self, default_dtype: torch.dtype) -> None:
        description = self.options.scale_for(self.options.dtype or default_dtype)
        if scaling_of(description) != self._state.scaling:
            self._state.use_scale(description)
            if self._loaded_scale:
                checkpoint.restore_scale(self._loaded_scale, self._state)
        self._scale_chosen = True

    def call(self, function: Any, request: Request) -> Any:
        if self.refusal:
            return function(*request.args, **request.kwargs)
        self._late_offenses.raise_for_arrived()
        self._skip_limit.before_call(self._state, self.name, self.skips.last_cause)
        self.variants.calls += 1
        attempt = self._attempt_with_retries if self.options.retries else self._attempt
        kept = KeptCall(request) if self.options.accumulation_steps > 1 else None
        try:
            launcher, call = attempt(function, request)
        except Exception as error:
            is_refusal, is_covered = isinstance(error, CaptureError), self._fallback.covers(error)
            if is_refusal or is_covered:
                request.journal.rewind()
            if not is_covered:
                raise
            cause = str(error) if is_refusal else f"{type(error).__name__}: {error}"
        else:
            if launcher.sums:
                self.kept_call = kept
            self._conclude(launcher, call)
            return launcher.trace.result(call)
        # If plain PyTorch fails too, the fault was not ours, and the next call tries a graph again.
        result = function(*request.args, **request.kwargs)
        self.last, self.refusal = None, cause
        warn(f"{self.name} runs as plain PyTorch in float32 from now on. {cause}")
        return result

    def flush(self, function: Any, request: Request | None) -> None:
        """`request` stands in for the last call, if it is given."""
        self._late_offenses.raise_for_arrived()
        if not self._state.position:
            return
        request = request or (self.kept_call.request() if self.kept_call else None)
        if request is None:
            raise AmpError(
                f"{self.name} has loaded an open window, and needs a call's arguments to find the "
                "update. Pass a batch, as in flush(x, y). It is not trained on."
            )
        # A flush often stands next to an evaluation.
        with torch.inference_mode(False), torch.enable_grad():
            self._conclude(*self._attempt(function, request, flushes=True))

    def _conclude(self, launcher: Launcher, call: CallValues) -> None:
        state, program = self._state, launcher.program
        skipped, loss = launcher.report(call, "skipped"), launcher.report(call, "loss")
        self.last = Outcome(launcher, skipped, loss, launcher.updates)
        if launcher.sums:
            self._window.note_call(launcher, call.fetched)
            self.kept_call = self.kept_call if state.position else None
        state.audits.calls += launcher.is_counted
        launcher.apply_effects(call, state)
        if launcher.trace.creates_optimizer_state:
            state.owned.meet(launcher.trace.lasting, call.fetched)
            self.variants.prepare_optimizers()
        if launcher.updates:
            state.owned.note_training()
        self.skips.warn_of_trouble()
        self.auditor.warn()
        if program.device.type == "cpu":
            self._late_offenses.raise_for_arrived()

    def _attempt_with_retries(self, function: Any, request: Request) -> tuple[Launcher, CallValues]:
        state = self._state
        counts = {name: state.read(name) for name in ("skips", "longest_skips")}
        for number in range(self.options.retries + 1):
            is_last = number == self.options.retries or state.is_overridden
            state.assign(is_last_attempt=is_last)
            launcher, call = self._attempt(function, request, audits=not number)
            if is_last or launcher.program.defers_skip or not launcher.report(call, "skipped"):
                break
            self.skips.note_retry()
            launcher.rewind_draws()
            state.assign(**counts)  # they count calls, not attempts
        return launcher, call

    def _attempt(
        self, function: Any, request: Request, flushes: bool = False, audits: bool = True
    ) -> tuple[Launcher, CallValues]:
        """Launch graphs until one has guessed every branch right."""
        search = _Search(request, flushes, audits)
        while True:
            self._fallback.is_ruled_out = False
            launcher, fetched = self.prepare(function, search.request, flushes)
            if self.last and self.last.launcher.trace.creates_optimizer_state:
                self.last.launcher = launcher
            self.variants.free_first_traces()  # before the compile, which needs the memory
            if self._is_cleared_to_launch(launcher, fetched, search) and (
                call := self._launch(function, launcher, fetched, search)
            ):
                return launcher, call

    def _is_cleared_to_launch(
        self, launcher: Launcher, fetched: Sequence[Any], search: _Search
    ) -> bool:
        """Does what comes before a launch. False if that has shown another graph to be needed."""
        strayed, known = search.strayed, len(search.request.known)
        # A check in Python may fail in 16 bits alone.
        if launcher.trace.raises and strayed and self.auditor.after_failure(*strayed[:3], True):
            search.trusted, search.request, search.strayed = strayed[2], strayed[3], None
            return False
        launcher.fit(self._inductor or Eager(), self.budget, fetched)
        if launcher.needs_probe:
            launcher.lower()
            if answers := launcher.probe(fetched, self._state, known):
                search.request = _answered(search.request, answers)
                return False
        if launcher.trace.detects_anomalies and not search.flushes:
            with contextlib.suppress(ir.Strayed):  # the launch will find that too
                nan_search.raise_on_anomaly(launcher, fetched, self._state, search.trusted)
        if search.audits and self.auditor.is_due(launcher):
            search.audits = not self.auditor.before_launch(launcher, fetched, known)
            if launcher.plan != self._state.plan:
                return False
        launcher.lower()
        return True

    def _launch(
        self, function: Any, launcher: Launcher, fetched: Sequence[Any], search: _Search
    ) -> CallValues | None:
        """None if the call is to be repeated: after a repair, or along another branch."""
        request, may_repeat = search.request, self.options.retries > 0
        trusted = max(min(search.trusted, len(request.known)), len(request.journal.settled))
        search.trusted = trusted
        try:
            call = self._fallback.launch(launcher, fetched, self._state, trusted, may_repeat)
        except ir.Strayed as stop:
            self._after_straying(launcher, fetched, search, stop)
        except (RuntimeError, IndexError) as error:
            if not self._can_avoid(error, function, launcher, fetched, search):
                raise
        else:
            if (answers := launcher.wrong_guess(call, trusted)) is None:
                self._fallback.is_ruled_out = True
                return call if self._stands(launcher, call, trusted) else None
            self._after_wrong_guess(launcher, call, search, answers)
        return None

    def _after_straying(
        self, launcher: Launcher, fetched: Sequence[Any], search: _Search, stop: ir.Strayed
    ) -> None:
        """The graph has stopped at an opaque call. An overflow must not be what makes that fail."""
        launcher.rewind_draws()
        is_own = stop.failed and not launcher.program.groups
        if is_own and self.skips.repair(launcher, fetched, branch=len(stop.answers) - 1):
            del search.request.journal.entries[stop.failed]
        else:
            search.follow(stop.answers)

    def _can_avoid(
        self,
        error: Exception,
        function: Any,
        launcher: Launcher,
        fetched: Sequence[Any],
        search: _Search,
    ) -> bool:
        """Whether an op's error may come from 16 bits or from a wrong guess, and not the data."""
        if not launcher.raises_on_host or launcher.program.groups:
            return False
        launcher.rewind_draws()
        if not is_out_of_memory(error) and self._mend(launcher, fetched, search.trusted):
            return True
        # The branch that was guessed wrong may have been there to prevent just this.
        if (answers := self._other_answers(function, search.request, launcher)) is not None:
            search.follow(answers)
        return answers is not None

    def _after_wrong_guess(
        self, launcher: Launcher, call: CallValues, search: _Search, answers: list[int]
    ) -> None:
        """An overflow must not choose the branch, as it would in `if loss.isnan()`."""
        launcher.rewind_draws()
        found, program = launcher.findings(call), launcher.program
        has_overflowed = not (program.groups or found.fits)
        has_overflowed |= bool(found.overflow) and not program.exchanges
        if has_overflowed and self.skips.repair(launcher, call.fetched, branch=len(answers) - 1):
            return
        search.strayed = launcher, call.fetched, search.trusted, search.request
        search.follow(answers)

    def _stands(self, launcher: Launcher, call: CallValues, trusted: int) -> bool:
        """Take in what a launch has found. False if it has been repaired, and is to be repeated."""
        if "findings" not in launcher.signature.reports:
            return True
        state, program = self._state, launcher.program
        scaling = "fixed" if state.is_overridden else state.scaling
        report = CallReport(self.variants.calls, launcher, call, scaling)
        if program.stops_on_overflow and (number := report.findings.overflow):
            launcher.rewind_draws()
            if self.skips.repair(launcher, call.fetched, program.skip_causes[number - 1]):
                return False
        if program.stops_on_offense and report.findings.offense:
            check = program.checks[report.findings.offense - 1]
            if check.is_rounded:
                launcher.rewind_draws()
                if self._mend(launcher, call.fetched, trusted):
                    return False
            raise check.error(report.findings.offender)
        self._late_offenses.add(report)
        self.skips.after_call(report, call.fetched)
        return True

    def _mend(self, launcher: Launcher, fetched: Sequence[Any], trusted: int) -> bool:
        """An op may have failed for an overflow, or for too much rounding."""
        return self.skips.repair(launcher, fetched) or self.auditor.after_failure(
            launcher, fetched, trusted
        )

    def _other_answers(
        self, function: Any, request: Request, launcher: Launcher
    ) -> list[int] | None:
        if len(launcher.trace.assumed) <= len(request.known):
            return None
        answers = self.variants.trace(function, request)[0].trace.assumed
        return answers if answers != launcher.trace.assumed[: len(answers)] else None

    def prepare(
        self, function: Any, request: Request, flushes: bool = False
    ) -> tuple[Launcher, Sequence[Any]]:
        state, steps = self._state, self.options.accumulation_steps
        variant, fetched = self.variants.find(function, request)
        if state.owned.awaits_call:
            self._meet(variant.trace, fetched)
        if not self._is_ready:
            self._first_trace(variant)
        if flushes and not variant.trains:
            raise AmpError(
                f"{self.name} would make no backward pass now, so flush() cannot find the update. "
                "Flush before you switch to evaluation, or pass a batch, as in flush(x, y)."
            ) from variant.trace.raises
        is_last = flushes or state.position >= steps - 1
        accumulates = variant.trains and (flushes or not is_last)
        launcher = variant.launcher(accumulates, state.plan)
        lacks_sums = variant.trains and is_last and not state.open_sums <= launcher.sums
        for absent in self._window.absences(launcher) if lacks_sums else ():
            asked = dataclasses.replace(request, absent=absent)
            variant, fetched = self.variants.find(function, asked)
            launcher = variant.launcher(accumulates, state.plan)
            if state.open_sums <= launcher.sums:
                break
        if variant.trains:
            self._window.require_same_model(launcher, fetched, is_last)
        if flushes:
            state.assign(loss_count=state.position)
        return launcher.remainder if flushes else launcher, fetched

    def _first_trace(self, variant: Variant) -> None:
        program = variant.trace.program
        self.choose_scale(program.default_dtype)
        scaler = variant.trace.library_scaler
        if scaler and self.options.loss_scale == "auto" and not self._loaded_scale:
            checkpoint.restore_scale(scaler.state_dict(), self._state)
        if self._inductor:
            self._inductor.require_toolchain(program)
        self._is_ready = True

    def save(self) -> dict[str, Any]:
        return checkpoint.save(self.state, self.options.accumulation_steps)

    def load(self, function: Any, saved: Mapping[str, Any]) -> None:
        saved, owned = self._readable(saved), self._state.owned
        with checkpoint.refusing():
            saved = checkpoint_matching.fitted_so_far(saved, function, owned)
        before = self._unconfirmed[1] if self._unconfirmed else self.save()
        self._restore(saved)
        self._skip_limit.forget()
        self.skips.forget()
        self._late_offenses.forget()
        if "masters" in saved:
            self._unconfirmed = saved, before

    def inherit(self, saved: Mapping[str, Any]) -> None:
        """Take the state of the step that this is a copy of. Its model may not exist yet."""
        self._restore(self._readable(saved))

    def _restore(self, saved: Mapping[str, Any]) -> None:
        checkpoint.restore(saved, self.state)
        self._window.forget()
        self._loaded_scale = checkpoint.scale_in(saved)

    def _readable(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        saved = migrations.migrated(saved)
        with checkpoint.refusing():
            checkpoint.validate(saved, self.options.accumulation_steps)
        return migrations.without_strays(saved)

    def _meet(self, trace: Trace, fetched: Sequence[Any]) -> None:
        """Learn the tensors of a call, and match a loaded state dict with them."""
        state, unconfirmed, self._unconfirmed = self._state, self._unconfirmed, None
        state.owned.meet(trace.lasting, fetched)
        try:
            if unconfirmed:
                self._confirm_checkpoint(*unconfirmed)
        finally:
            state.owned.adopt_loaded()
            state.match_sums(state.owned.shapes)

    def _confirm_checkpoint(self, saved: Mapping[str, Any], before: Mapping[str, Any]) -> None:
        try:
            with checkpoint.refusing():
                local = checkpoint_matching.sharded(saved, self._state.owned.specs)
                renamed = checkpoint_matching.fitted(local, self._state.owned.shapes)
        except AmpError:
            self._fallback.is_ruled_out = True
            self._restore(before)
            raise
        if renamed is not saved:
            checkpoint.restore_tensors(renamed, self._state)


def _answered(request: Request, answers: list[int]) -> Request:
    return request.answered(answers) if answers else request
