"""Decides when a call is audited, takes the repairs into the step's state, and tells the user."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from amppass import _torch, ir, progress
from amppass.audit import fp8_errors, sketch, state_errors
from amppass.audit.experiment import Experiment
from amppass.audit.graphs import GradientGraphs
from amppass.audit.interpreter import OpFailed, WrongGuess, is_out_of_memory
from amppass.audit.repairs import Search
from amppass.capture import Trace
from amppass.options import Options
from amppass.report import Audit, LayerError, describe_repair
from amppass.runtime.inputs import Inputs
from amppass.runtime.launch import Launcher
from amppass.runtime.ranks import shared_plan
from amppass.runtime.state import State
from amppass.runtime.warning import warn


class Auditor:
    def __init__(self, name: str, options: Options, state: State) -> None:
        self._name, self._options, self._state = name, options, state
        self.last: Audit | None = None
        # By the name of compact state, the last relative error of its weight's update.
        self.state_errors: dict[str, float] = {}
        self._warnings: list[str] = []
        self._has_left_out = False

    def is_due(self, launcher: Launcher) -> bool:
        return launcher.is_counted and self._state.audits.is_due(self._options.audit, launcher.path)

    @progress.stage(progress.AUDITING, "against float32")
    def before_launch(
        self, launcher: Launcher, fetched: Sequence[Any], trusted: int, must_agree: bool = False
    ) -> bool:
        """Audit a call. Returns False if the trace has guessed a branch wrong."""
        program, trace, state = launcher.program, launcher.trace, self._state
        dtype = self._options.dtype or program.default_dtype
        if dtype not in ir.HALF_DTYPES and not self._options.fp8:
            return True
        has_measured = False
        try:
            # Among ranks, a probe has settled the branches that one rank can check.
            trusted = len(trace.assumed) if program.groups else trusted
            report = self.audit(launcher.gradient_graphs, trace, fetched, trusted, must_agree)
            has_measured = not report.left_out
        except WrongGuess:
            return False
        except OpFailed:
            pass  # it fails in fp32 too, and the call will say why
        except Exception as error:  # a measurement must not end a run that would have gone on
            self._note_left_out(f"it failed with {error!r}", "Please report this.")
        if trace.creates_optimizer_state and not state.audits.calls:
            launcher.drop_gradient_graphs()  # the next audit is of another trace
        state.audits.note_audit(launcher.path, has_measured)
        state.plan = shared_plan(state.plan, program.groups, program.device)
        return True

    def is_state_due(self, launcher: Launcher) -> bool:
        state, options = self._state, self._options
        is_update = options.compact_state and launcher.is_counted and launcher.updates
        is_due = is_update and state.audits.is_state_due(options.audit)
        return is_due and bool(state_errors.coded_inputs(launcher.trace.program, state.plan))

    def before_update(self, launcher: Launcher, fetched: Sequence[Any]) -> None:
        state, program = self._state, launcher.program
        self.audit_state(launcher.trace, fetched)
        state.audits.of_state = state.audits.calls + 1
        state.plan = shared_plan(state.plan, program.groups, program.device)

    @progress.stage(progress.AUDITING, "for the rounding of its optimizer's state")
    def audit_state(self, trace: Trace, fetched: Sequence[Any]) -> list[ir.Repair]:
        """Measure on this rank, and add to the plan what keeps the harmed state in fp32."""
        state, inputs = self._state, Inputs(trace, trace.program).of_user(fetched)
        try:
            with torch.no_grad(), _torch.DisableAutocast():
                found = list(state_errors.repairs_for(trace.program, state.plan, inputs))
        except Exception as error:  # a measurement must not end a run that would have gone on
            advice = "Free some memory." if is_out_of_memory(error) else "Please report this."
            self._note_left_out(f"it failed on the optimizer's state with {error!r}", advice)
            return []
        self.state_errors |= {name: each.before for each in found for name in each.targets}
        if not (harmed := [each for each in found if each.before > state_errors.HARMFUL]):
            return []
        names = tuple(name for each in harmed for name in each.targets)
        repair = max(harmed, key=lambda each: each.before)._replace(targets=names)
        state.plan = state.plan.adding(repair)
        self._warnings.append(f"In {self._name}, {describe_repair(repair)}")
        return [repair]

    def after_failure(
        self, launcher: Launcher, fetched: Sequence[Any], trusted: int, must_agree: bool = False
    ) -> bool:
        """Audit a call that ends in an error. Returns whether that has brought a repair."""
        # One rank cannot repeat a call.
        if self._options.audit and launcher.trains and not launcher.program.groups:
            self.before_launch(launcher, fetched, trusted, must_agree)
        return launcher.plan != self._state.plan

    def audit(
        self,
        graphs: GradientGraphs,
        trace: Trace,
        fetched: Sequence[Any],
        trusted: int,
        must_agree: bool = False,
    ) -> Audit:
        """Measure one batch on this rank, and add to the plan what mends it."""
        state = self._state

        def bind(program: ir.Program, scale: float) -> list[Any]:
            return Inputs(trace, program).for_dry_run(fetched, state, scale)

        report = Audit(graphs.dtype, state.audits.calls + 1)
        try:
            with graphs.with_other_ranks(lambda program: bind(program, 1.0)):
                self.last = self._search(Experiment(graphs, bind, trusted, must_agree), report)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            reason = "it does not fit into the memory that is free"
            self._note_left_out(reason, "Call its audit() on a small batch instead.")
            self.last = dataclasses.replace(report, left_out=reason)
        finally:
            sketch.release_memory()
            if trace.program.device.type == "cuda":
                torch.cuda.empty_cache()  # a CUDA graph cannot use what the allocator has cached
        return self.last

    def _search(self, experiment: Experiment, report: Audit) -> Audit:
        state = self._state
        if not experiment.layers:
            return dataclasses.replace(report, left_out="no gradient reaches a parameter")
        if any(each.non_finite for each in experiment.exact.values()):
            return dataclasses.replace(report, left_out="a gradient is not finite in float32")
        scale = state.on(state.device)["loss_scale"].item()
        can_back_off = state.scaling == "dynamic" and not state.is_overridden
        lowest = state.schedule.min_scale if can_back_off else scale
        search = Search(experiment, state.plan, scale, lowest)
        search.run()
        if search.overflows and not search.made:
            return dataclasses.replace(report, left_out="a value of this batch overflows float16")
        layers = (
            LayerError(name, search.before.error_in(name), search.after.error_in(name))
            for name in experiment.layers
        )
        has_fp8 = experiment.graphs.options.fp8 and not search.after.failed
        errors = experiment.errors_in_fp8(search.plan, scale) if has_fp8 else {}
        made = (*search.made, *fp8_errors.repairs_for(errors))
        state.plan = search.plan.adding(*made)
        self._warnings += [f"In {self._name}, {describe_repair(each)}" for each in made]
        in_fp8 = tuple((ir.target_of(node), error) for node, error in errors.items())
        return dataclasses.replace(report, layers=tuple(layers), repairs=made, in_fp8=in_fp8)

    def _note_left_out(self, reason: str, advice: str) -> None:
        if not self._has_left_out:
            self._has_left_out = True
            self._warnings.append(
                f"An audit of {self._name} was left out, because {reason}. Training goes on, but "
                f"rounding that spoils a gradient may go unnoticed. {advice}"
            )

    def warn(self) -> None:
        """At the end of a call, since a filter may turn a warning into an error."""
        while self._warnings:
            warn(self._warnings.pop(0))
