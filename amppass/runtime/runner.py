"""The calls of one step, and its state between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass.capture import CallValues, Request, Trace
from amppass.errors import AmpError, CaptureError
from amppass.lowering.backend import Backend
from amppass.lowering.budget import Budget
from amppass.lowering.eager import Eager
from amppass.lowering.inductor.backend import Inductor
from amppass.options import Options
from amppass.progress import Progress
from amppass.runtime import checkpoint, checkpoint_matching, migrations, out_of_memory
from amppass.runtime.attempt import Attempt
from amppass.runtime.auditor import Auditor
from amppass.runtime.fallback import Fallback
from amppass.runtime.flush import KeptCall
from amppass.runtime.late_offenses import LateOffenses
from amppass.runtime.launch import Launcher
from amppass.runtime.outside import Compiled, Outside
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


def _sequel_step(name: str, options: Options) -> Compiled:
    """For the work that follows an optimizer outside the graph, which has no gradient."""
    kept = {key: getattr(options, key) for key in ("dtype", "backend", "options")}
    runner = Runner(f"the end of {name}", Options(**kept))
    return lambda function, operands: runner.call(function, Request(tuple(operands), {}))


class Runner:
    def __init__(self, name: str, options: Options) -> None:
        self.name, self.options = name, options
        self.last: Outcome | None = None
        self.progress = Progress(name)
        self._state, self._is_ready = State(), False
        self.variants = Variants(name, options, self._state, self._meet)
        fuses = options.backend == "inductor"
        note_recompile = self.variants.note_recompile
        self.backend: Backend = Inductor(options, name, note_recompile) if fuses else Eager()
        self.budget = Budget(name, options.memory_budget) if options.memory_budget else None
        self._skip_limit = SkipLimit(options.max_consecutive_skips)
        self.skips = Skips(name, self._state)
        self.auditor = Auditor(name, options, self._state)
        self.late_offenses = LateOffenses(name, self._state, self.auditor)
        self._scale_chosen = False
        # What was loaded, in case the first trace shows that the step has another kind of scale.
        self._loaded_scale: Mapping[str, Any] | None = None
        # Why the step has fallen back to plain PyTorch, if it has.
        self.refusal: str | None = None
        self.fallback = Fallback(options.fallback)
        # A loaded state dict that no call has matched with its model yet, and the one before it.
        self._unconfirmed: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None
        # The last call of the open window, through which a flush finds the update.
        self.kept_call: KeptCall | None = None
        self._window = Window(self._state)
        self._outside = Outside(functools.partial(_sequel_step, name, options))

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
        self.late_offenses.raise_for_arrived()
        self._skip_limit.before_call(self._state, self.name, self.skips.last_cause)
        self.variants.calls += 1
        kept = KeptCall(request) if self.options.accumulation_steps > 1 else None
        try:
            with self.progress:
                launcher, call = self._with_retries(function, request)
        except Exception as error:
            is_refusal, is_covered = isinstance(error, CaptureError), self.fallback.covers(error)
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
        self.fallback.hand_over(self._state)
        # If plain PyTorch fails too, the fault was not ours, and the next call tries a graph again.
        result = function(*request.args, **request.kwargs)
        self.last, self.refusal = None, cause
        warn(f"{self.name} runs as plain PyTorch from now on, as if it were not compiled. {cause}")
        return result

    def flush(self, function: Any, request: Request | None) -> None:
        """`request` stands in for the last call, if it is given."""
        self.late_offenses.raise_for_arrived()
        if not self._state.position:
            return
        request = request or (self.kept_call.request() if self.kept_call else None)
        if request is None:
            raise AmpError(
                f"{self.name} has loaded an open window, and needs a call's arguments to find the "
                "update. Pass a batch, as in flush(x, y). It is not trained on."
            )
        # A flush often stands next to an evaluation.
        with torch.inference_mode(False), torch.enable_grad(), self.progress:
            self._conclude(*Attempt(self, function, request, flushes=True).run())

    def _conclude(self, launcher: Launcher, call: CallValues) -> None:
        state, program = self._state, launcher.program
        skipped, loss = launcher.report(call, "skipped"), launcher.report(call, "loss")
        self.last = Outcome(launcher, skipped, loss, launcher.applies)
        if launcher.sums:
            self._window.note_call(launcher, call.fetched)
            self.kept_call = self.kept_call if state.position else None
        if program.averaged:
            state.origins.replaced.clear()
        state.audits.calls += launcher.is_counted
        if launcher.trains and launcher.row_planner.counts_rows:
            waited = state.calls_without_dead_rows + 1
            state.calls_without_dead_rows = 0 if launcher.rows.has_dead_rows else waited
        call.runtime = self._outside
        launcher.apply_effects(call, state)
        if launcher.trace.creates_optimizer_state:
            state.owned.meet(launcher.trace.lasting, call.fetched)
            self.variants.prepare_optimizers()
        if launcher.updates:
            state.owned.note_training()
        self.skips.warn_of_trouble()
        self.auditor.warn()
        if program.device.type == "cpu":
            self.late_offenses.raise_for_arrived()

    def _with_retries(self, function: Any, request: Request) -> tuple[Launcher, CallValues]:
        if not self.options.retries:
            return Attempt(self, function, request).run()
        state = self._state
        counts = {name: state.read(name) for name in ("skips", "longest_skips")}
        for number in range(self.options.retries + 1):
            is_last = number == self.options.retries or state.is_overridden
            state.assign(is_last_attempt=is_last)
            launcher, call = Attempt(self, function, request, audits=not number).run()
            if is_last or launcher.program.defers_skip or not launcher.report(call, "skipped"):
                break
            self.skips.note_retry()
            launcher.rewind_draws()
            state.assign(**counts)  # they count calls, not attempts
        return launcher, call

    def prepare(
        self, function: Any, request: Request, flushes: bool = False
    ) -> tuple[Launcher, Sequence[Any]]:
        """The graph for a call, and what its guards have fetched."""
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
        launcher = variant.launcher(accumulates, state)
        lacks_sums = variant.trains and is_last and not state.open_sums <= launcher.sums
        for absent in self._window.absences(launcher) if lacks_sums else ():
            asked = dataclasses.replace(request, absent=absent)
            variant, fetched = self.variants.find(function, asked)
            launcher = variant.launcher(accumulates, state)
            if state.open_sums <= launcher.sums:
                break
        if variant.trains:
            self._window.require_same_model(launcher, fetched, is_last)
        if flushes:
            state.assign(loss_count=state.position)
            launcher = launcher.remainder
        if self.last and self.last.launcher.trace.creates_optimizer_state:
            self.last.launcher = launcher
        return launcher, fetched

    def advice_on_memory(self, launcher: Launcher, fetched: Sequence[Any]) -> str:
        assert launcher.versions
        room = sum(launcher.free_and_held(fetched, self._state))
        return out_of_memory.advice(self.name, launcher.versions, self.options, room)

    def _first_trace(self, variant: Variant) -> None:
        program = variant.trace.program
        self.choose_scale(program.default_dtype)
        scaler = self.fallback.scaler = variant.trace.library_scaler
        if scaler and self.options.loss_scale == "auto" and not self._loaded_scale:
            checkpoint.restore_scale(scaler.state_dict(), self._state)
        if isinstance(self.backend, Inductor):
            self.backend.require_toolchain(program)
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
        self.late_offenses.forget()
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
            self.fallback.is_ruled_out = True
            self._restore(before)
            raise
        if renamed is not saved:
            checkpoint.restore_tensors(renamed, self._state)
