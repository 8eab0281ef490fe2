"""One call of a step: choosing a graph, launching it, and repeating it where that is called for."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass.capture import Call, Request
from amppass.errors import AmpError
from amppass.lowering import Inductor
from amppass.options import Options
from amppass.runtime import causes, checkpoint, fit
from amppass.runtime.launch import Launcher
from amppass.runtime.skips import Skips
from amppass.runtime.stall import StallWatch
from amppass.runtime.state import State, scaling_of
from amppass.runtime.variants import Variant, Variants


@dataclasses.dataclass
class Outcome:
    """What is kept of the last call."""

    launcher: Launcher
    skipped: Tensor | None = None
    loss: Tensor | None = None
    updates: bool = False


class Runner:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.last: Outcome | None = None
        self._state, self._is_ready = State(), False
        self.variants = Variants(name, options, self._state.companions, self._confirm_checkpoint)
        self._inductor = (
            Inductor(options, name, self.variants.note_retrace)
            if options.backend == "inductor"
            else None
        )
        self._stall = StallWatch(options.max_consecutive_skips)
        self.skips = Skips(name, self._state)
        self._scale_chosen = False
        # A loaded state dict that no call has matched with its model yet, and the one before it.
        self._unconfirmed: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None

    @property
    def state(self) -> State:
        if not self._scale_chosen:  # the default depends on the device, which no trace has shown
            on_gpu = self.options.dtype is None and torch.cuda.is_available()
            self.choose_scale(torch.device("cuda" if on_gpu else "cpu"))
        return self._state

    def choose_scale(self, device: torch.device) -> None:
        description = self.options.scale_for(self.options.dtype_on(device))
        if scaling_of(description) != self._state.scaling:
            self._state.use_scale(description)
        self._scale_chosen = True

    def call(self, function: Any, request: Request) -> Any:
        self._stall.before_call(self._state, self.name, self.skips.last_cause)
        self.variants.calls += 1
        attempt = self._attempt_with_retries if self.options.retries else self._attempt
        launcher, call = attempt(function, request)
        state, program = self._state, launcher.program
        skipped, loss = launcher.report(call, "skipped"), launcher.report(call, "loss")
        updates = "loss" in program.reports and not program.defers_verdict
        self.last = Outcome(launcher, skipped, loss, updates)
        if launcher.sums:
            state.position = state.position + 1 if program.only_accumulates else 0
            state.open_sums = state.open_sums | launcher.sums if state.position else frozenset()
        launcher.apply_effects(call, state)
        if launcher.trace.creates_optimizer_state:
            self.variants.prepare_optimizers()
        self.skips.warn_if_stalled()
        return launcher.trace.result(call)

    def _attempt_with_retries(self, function: Any, request: Request) -> tuple[Launcher, Call]:
        state = self._state
        counts = {name: state.read(name) for name in ("skips", "longest_skips")}
        launcher, call = self._attempt(function, request)
        can_back_off = not (state.is_overridden or launcher.program.defers_verdict)
        for _ in range(self.options.retries * can_back_off):
            if not launcher.report(call, "skipped"):
                break
            self.skips.note_retry()
            launcher.rewind_draws()
            state.assign(**counts)  # they count calls, not attempts
            launcher, call = self._attempt(function, request)
        return launcher, call

    def _attempt(self, function: Any, request: Request) -> tuple[Launcher, Call]:
        """Launch graphs until one has guessed every branch right."""
        trusted, may_repeat = 0, self.options.retries > 0
        while True:
            launcher, fetched = self.prepare(function, request)
            if self.last and self.last.launcher.trace.creates_optimizer_state:
                self.last.launcher = launcher  # lets go of that trace before the compile
            launcher.lower(self._inductor)
            answers = launcher.probe(fetched, self._state, len(request.answers))
            if answers is not None:
                request = _answered(request, answers)
                continue
            if launcher.trace.detects_anomalies:
                causes.raise_on_anomaly(launcher, fetched, self._state, trusted)
            try:
                call = launcher.launch(fetched, self._state, trusted, may_repeat)
            except (RuntimeError, IndexError):
                # An op that checks its operands may have met an overflow.
                if not launcher.program.groups and self.skips.repair(launcher, fetched):
                    continue
                # The branch that was guessed wrong may have been there to prevent just this.
                if (answers := self._answers_after_failure(function, request, launcher)) is None:
                    raise
            else:
                if (answers := launcher.wrong_guess(call, trusted)) is None:
                    self.skips.after_call(self.variants.calls, launcher, call)
                    return launcher, call
                launcher.rewind_draws()
                # An overflow must not choose the branch, as it would in `if loss.isnan()`.
                last = len(answers) - 1
                if launcher.has_overflowed(call) and self.skips.repair(
                    launcher, fetched, branch=last
                ):
                    continue
            trusted, request = len(answers) or trusted, _answered(request, answers)

    def _answers_after_failure(
        self, function: Any, request: Request, launcher: Launcher
    ) -> list[int] | None:
        if len(launcher.trace.assumed) <= len(request.answers) or launcher.program.groups:
            return None
        launcher.rewind_draws()
        answers = self.variants.trace(function, request)[0].trace.assumed
        return None if answers == launcher.trace.assumed else answers

    def prepare(self, function: Any, request: Request) -> tuple[Launcher, Sequence[Any]]:
        state, steps = self._state, self.options.accumulation_steps
        variant, fetched = self.variants.find(function, request)
        self._confirm_checkpoint()
        if not self._is_ready:
            self._first_trace(variant)
        launcher = variant.launcher(variant.trains and state.position < steps - 1, state.widened)
        if (
            variant.trains
            and not launcher.program.only_accumulates
            and not state.open_sums <= launcher.sums
        ):
            absent = state.open_sums - launcher.sums
            variant, fetched = self.variants.find(
                function, dataclasses.replace(request, absent=absent)
            )
            launcher = variant.launcher(False, state.widened)
            if not state.open_sums <= launcher.sums:
                raise AmpError(
                    f"The last call of this window makes no gradient to which the sum of "
                    f"{min(absent)} could be added. Give all calls of a window the same "
                    "backward passes."
                )
        return launcher, fetched

    def _first_trace(self, variant: Variant) -> None:
        program = variant.trace.program
        self.choose_scale(program.device)
        if self._inductor:
            self._inductor.require_toolchain(program)
        self._is_ready = True

    def save(self) -> dict[str, Any]:
        if self._unconfirmed is None:
            self.variants.prepare_optimizers()  # one may have replaced its state tensors
        return checkpoint.save(self.state, self.options.accumulation_steps)

    def load(self, function: Any, saved: Mapping[str, Any]) -> None:
        saved = checkpoint.migrated(saved)
        with checkpoint.refusing():
            checkpoint.validate(saved, self.options.accumulation_steps)
            if self.variants.trace_count:
                saved = fit.fitted(saved, self._state.companions.named)
            else:
                fit.check_visible_fit(saved, function)
        before = self._unconfirmed[1] if self._unconfirmed else self.save()
        checkpoint.restore(saved, self.state)
        self._stall.forget()
        self.skips.forget()
        self._unconfirmed = saved, before

    def _confirm_checkpoint(self) -> None:
        """Match a loaded state dict with the tensors of the call that follows it."""
        if self._unconfirmed is None:
            return
        (saved, before), self._unconfirmed, state = self._unconfirmed, None, self._state
        try:
            with checkpoint.refusing():
                renamed = fit.fitted(saved, state.companions.named)
            if renamed is not saved:
                checkpoint.restore_tensors(renamed, state)
        except AmpError:
            checkpoint.restore(before, state)
            raise
        finally:
            state.companions.adopt_loaded()


def _answered(request: Request, answers: list[int]) -> Request:
    return dataclasses.replace(request, answers=answers or request.answers)
