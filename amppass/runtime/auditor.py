"""Decides when a call is audited, takes the repairs into the step's state, and tells the user."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from amppass import ir
from amppass.audit import sketch
from amppass.audit.experiment import Experiment
from amppass.audit.graphs import GradientGraphs, WrongGuess
from amppass.audit.interpreter import OpFailed, is_out_of_memory
from amppass.audit.repairs import Search
from amppass.capture import Trace
from amppass.options import Options
from amppass.report import Audit, LayerError, describe_repair
from amppass.runtime.inputs import Inputs
from amppass.runtime.launch import Launcher
from amppass.runtime.ranks import shared_plan
from amppass.runtime.state import State
from amppass.runtime.warning import warn

# The calls are fixed, and not chosen by a clock, so that ranks agree and a run can be repeated.
FIRST_AUDITS, INTERVAL = (1, 10, 100), 10_000


def is_counted(launcher: Launcher) -> bool:
    """Ranks may differ in how many calls they accumulate, so there only the others count."""
    program = launcher.program
    return launcher.trains and not (program.groups and program.defers_skip)


class Auditor:
    def __init__(self, name: str, options: Options, state: State) -> None:
        self._name, self._options, self._state = name, options, state
        self.last: Audit | None = None
        self._warnings: list[str] = []
        self._has_left_out = False

    def is_due(self) -> bool:
        number, every = self._state.training_calls + 1, self._options.audit
        if every is True:
            return number in FIRST_AUDITS or number % INTERVAL == 0
        return bool(every) and number % every == 0

    def before_launch(self, launcher: Launcher, fetched: Sequence[Any], trusted: int) -> bool:
        """Audit a call. Returns False if the trace has guessed a branch wrong."""
        program, trace = launcher.program, launcher.trace
        if self._options.dtype_on(program.device) not in ir.HALF_DTYPES:
            return True
        try:
            # Among ranks, a probe has settled the branches that one rank can check.
            trusted = len(trace.assumed) if program.groups else trusted
            self.audit(launcher.gradient_graphs, trace, fetched, trusted)
        except WrongGuess:
            return False
        except OpFailed:
            pass  # it fails in fp32 too, and the call will say why
        except Exception as error:  # a measurement must not end a run that would have gone on
            self._note_left_out(f"it failed with {error!r}")
        self._state.plan = shared_plan(self._state.plan, program.groups, program.device)
        return True

    def audit(
        self, graphs: GradientGraphs, trace: Trace, fetched: Sequence[Any], trusted: int
    ) -> Audit:
        """Measure one batch on this rank, and add to the plan what mends it."""
        state, device = self._state, trace.program.device
        report = functools.partial(Audit, graphs.dtype, state.training_calls + 1)
        try:
            search = self._search(graphs, trace, fetched, trusted)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self._note_left_out(reason := "it does not fit into the memory that is free")
            return report(left_out=reason)
        finally:
            sketch.release_memory()
            if device.type == "cuda":
                torch.cuda.empty_cache()  # a CUDA graph cannot use what the allocator has cached
        if search is None:
            return report(left_out="a gradient of this batch is not finite in float32")
        repairs = [each for each in search.plan.repairs if each not in state.plan.repairs]
        layers = [
            LayerError(name, search.before.error_in(name), search.after.error_in(name))
            for name in search.before.layers
        ]
        state.plan, self.last = search.plan, report(tuple(layers), tuple(repairs))
        self._warnings += [f"In {self._name}, {describe_repair(each)}" for each in repairs]
        return self.last

    def _search(
        self, graphs: GradientGraphs, trace: Trace, fetched: Sequence[Any], trusted: int
    ) -> Search | None:
        state = self._state

        def bind(program: ir.Program, scale: float) -> list[Any]:
            return Inputs(trace, program).for_dry_run(fetched, state, scale)

        experiment = Experiment(graphs, bind, trusted)
        if any(each.non_finite for each in experiment.exact.values()):
            return None
        scale = state.on(state.device)["loss_scale"].item()
        can_back_off = state.scaling == "dynamic" and not state.is_overridden
        lowest = state.schedule.min_scale if can_back_off else scale
        search = Search(experiment, state.plan, scale, lowest)
        search.run()
        return search

    def _note_left_out(self, reason: str) -> None:
        if not self._has_left_out:
            self._has_left_out = True
            self._warnings.append(
                f"An audit of {self._name} was left out, because {reason}. Training goes on, but "
                "rounding that spoils a gradient may go unnoticed. Call its audit() on a small "
                "batch instead, and pass audit=False."
            )

    def warn(self) -> None:
        """At the end of a call, since a filter may turn a warning into an error."""
        while self._warnings:
            warn(self._warnings.pop(0))
