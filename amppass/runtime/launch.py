"""One rewritten graph: launching it, and reading what it reports."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from amppass import _torch, ir, pipeline, progress
from amppass.audit.graphs import GradientGraphs, parameter_gradients
from amppass.audit.interpreter import free_bytes
from amppass.audit.schedule import path_through
from amppass.capture import CallValues, Effect, Miss, Request, Trace, When
from amppass.capture.base import has_memory, memory_of
from amppass.drafts import rewrite
from amppass.errors import AmpError
from amppass.ir.compact_tensor import Parts, tensors_behind
from amppass.ir.graph_module import StepGraph
from amppass.lowering.backend import Backend
from amppass.lowering.budget import Budget, OverBudget
from amppass.lowering.cpu.emulation import warn_if_emulated
from amppass.lowering.eager import Eager
from amppass.lowering.one_run import Goal, a_third, fitted
from amppass.options import Options
from amppass.pass_manager import up_to
from amppass.passes.analysis.costs import bytes_of
from amppass.passes.check_operands import make_operands_safe
from amppass.passes.rows.demands import Packing
from amppass.randomness import RandomState
from amppass.runtime import compact_checkpoints, masters, probes
from amppass.runtime.inputs import Inputs
from amppass.runtime.kept_inputs import Keeper
from amppass.runtime.row_planner import RowPlan, RowPlanner
from amppass.runtime.sources import Start, starts_of
from amppass.runtime.state import State
from amppass.runtime.suspects import Suspects
from amppass.runtime.versions import Source, Version, Versions

T = TypeVar("T")


class Launcher:
    def __init__(
        self,
        trace: Trace,
        options: Options,
        accumulates: bool,
        plan: ir.PrecisionPlan,
        update: list[Effect] | None = None,
    ) -> None:
        """Given the effects of the `update`, it is the launcher of a flush."""
        self.trace, self._options, self.plan = trace, options, plan
        read = None if update is None else frozenset(i for each in update for i in each.reads)
        self._stages_for = functools.partial(
            pipeline.stages_for, trace.program, options, accumulates, plan, read
        )
        self._stages = self._stages_for()
        program = self.program
        self.random_state = RandomState(program)
        # Of the last call. Each way to pack rows has versions of its own.
        self._drops_checkpoints = False
        self.rows: RowPlan = self.row_planner.unpacked
        self.versions: Versions | None = None
        self._by_packing: dict[tuple[Packing | None, bool, bool], Versions] = {}
        self._is_flush = update is not None
        self._runner: _torch.Boxed | None = None
        self._probe: tuple[_torch.Boxed, list[int]] | None = None
        self.signature, self._inputs = program.signature, Inputs(trace, program)
        self.sums, self.suspects = self._inputs.sums, Suspects(program)
        self.trains = update is None and bool(parameter_gradients(trace.program))
        # Ranks may differ in how many calls they accumulate, so audits count only the others there.
        self.is_counted = self.trains and not (program.groups and program.defers_skip)
        self.path = None if program.groups else path_through(trace.program)
        # It must settle its own branches before it sends anything.
        self.needs_probe = bool(trace.assumed and program.exchanges)
        self._effects = [(effect, self._leaves_out(effect)) for effect in trace.effects]
        if update is not None:
            self._effects = [(effect, False) for effect in update]
        self._schedulers = [effect.scheduler for effect in trace.effects if effect.scheduler]
        self.updates = "loss" in self.signature.reports and not program.defers_skip
        self.keeper = Keeper(trace)
        self._may_be_repaired = program.stops_on_overflow or (
            program.stops_on_offense and any(check.is_rounded for check in self.suspects.checks)
        )
        self._draws: list[Tensor] = []
        self._version: Version | None = None
        self._module: fx.GraphModule | None = None
        self._parts: dict[Any, tuple[Any, _torch.Boxed, Inputs]] = {}

    @functools.cached_property
    def _starts(self) -> list[Start]:
        return starts_of(self.trace.program, self._stages_for, self._options)

    @functools.cached_property
    @progress.stage(progress.REWRITING)
    def program(self) -> ir.Program:
        """In mixed precision, for padded rows, and not yet optimized."""
        return self._starts[0].padded.rewritten.in_full()

    @property
    def row_planner(self) -> RowPlanner:
        return self._starts[self._drops_checkpoints].planner

    @functools.cached_property
    def traces(self) -> pipeline.Traces:
        """Of the version that has run last."""
        version = self._version
        stages = version.stages if version else self._stages
        return pipeline.Traces(self.trace.program, stages, version.shown if version else None)

    @functools.cached_property
    def raises_on_host(self) -> bool:
        """It has a size from the data or another library's op, whose checks no flag stands for."""
        captured = self.trace.program
        sizes = list(captured.shape_env.var_to_range)
        return _torch.depends_on_data(sizes) or any(map(ir.is_foreign, captured.nodes))

    @functools.cached_property
    def applies(self) -> bool:
        """Like `updates`, but not for a call that accumulates by hand, and steps no optimizer."""
        stored = map(ir.stored_in, self.trace.program.find(ir.propose))
        moves = any(ir.notes(each).role == "parameter" for each in stored)
        moves |= bool(self.trace.program.updated_outside)
        return self.updates and (moves or not self.trace.lasting.optimizer_places)

    @functools.cached_property
    def remainder(self) -> Launcher:
        """The update that this graph, in mid-window, leaves out."""
        update = [effect for effect, is_left_out in self._effects if is_left_out]
        return Launcher(self.trace, self._options, False, self.plan, update)

    @functools.cached_property
    def gradient_graphs(self) -> GradientGraphs:
        return GradientGraphs(self.trace.program, self._options, self.goal)

    def drop_gradient_graphs(self) -> None:
        vars(self).pop("gradient_graphs", None)

    @property
    def goal(self) -> Goal:
        """How much memory a graph may take that looks into a call of this one."""
        return self.versions.goal if self.versions else a_third

    def module(self, function: Any, state: State) -> fx.GraphModule:
        """The graph for a person to read or call."""
        packing, planner = self.rows.packing, self.row_planner

        def inputs_for(*args: Any, **kwargs: Any) -> list[Any]:
            # Kept, since the handles of its opaque calls are among them.
            fetched = self._shown = self.trace.fetch(function, Request(args, kwargs))
            if isinstance(fetched, Miss):
                raise AmpError(f"This graph does not fit these arguments: {fetched}.")
            inputs = self._inputs.for_call(fetched, state)
            if packing:
                inputs += planner.inputs_for(self._inputs.of_user(fetched), packing)
            return [x.detach() if isinstance(x, Tensor) else x for x in inputs]

        if self._module is None:
            mixed = self._starts[0].padded.rewritten
            shown = self.traces.last or pipeline.shown(mixed, self._stages)
            self._module = StepGraph.of(shown.in_full())
            self._module.inputs_for = inputs_for  # type: ignore[assignment]
        return self._module

    def fit(
        self, backend: Backend, budget: Budget | None, fetched: Sequence[Any], state: State
    ) -> None:
        """Choose how to run a call. Raises if it cannot stay within the budget."""
        count, first = len(self.trace.inputs), len(self.signature.inputs)
        if budget and budget.is_auto and budget.free is None:
            budget.free, budget.held = self.free_and_held(fetched, state)
        # A second batch often has other sizes, and then this graph has run for the last time.
        is_first = self.program.defers_skip and backend.fuses and not (state.audits.calls or budget)

        def chosen(plan: RowPlan, drops: bool = False) -> Versions:
            if (key := (plan.packing, drops, is_first)) not in self._by_packing:
                sources = self._sources(plan.packing, drops)
                self._by_packing[key] = self._versions_of(sources, backend, budget, is_first)
            versions = self._by_packing[key]
            self.versions = self.versions or versions  # a refusal asks for its memory
            versions.choose(
                lambda i: fetched[self.trace.inputs[i]] if i < count else plan.inputs[i - first]
            )
            return versions

        # A budget holds for any batch, with or without padding, and a fraction is of that peak.
        padded = chosen(self.row_planner.unpacked) if budget else None
        self._drops_checkpoints = bool(padded and padded.drops_checkpoints)
        planner = self.row_planner
        rows = planner.unpacked
        if planner.is_due(calls := state.calls_without_dead_rows):
            # An op that fails here will fail in the launch too, where the cause is looked into.
            with contextlib.suppress(*(RuntimeError, IndexError) * self.raises_on_host):
                rows = planner.plan(self._inputs.of_user(fetched), calls)
        if rows.packing:
            with contextlib.suppress(OverBudget):
                self.rows, self.versions = rows, chosen(rows, self._drops_checkpoints)
                return
        self.rows = planner.unpacked._replace(has_dead_rows=rows.has_dead_rows)
        self.versions = padded or chosen(self.rows)

    def _sources(self, packing: Packing | None, drops: bool) -> list[Source]:
        """The padded graph decides on the checkpoints, and a packed one follows it."""
        if packing is None:
            return [start.padded for start in self._starts]
        return [self._starts[drops].packed(packing)]

    def free_and_held(self, fetched: Sequence[Any], state: State) -> tuple[int, int]:
        """The bytes that the device has left, and those that the graph's inputs take on it."""
        device, given = self.program.device, self._inputs.of_user(fetched)
        kept = (masters.table.get(memory_of(x)) for x in given if has_memory(x))
        given += [*(master.kept for master in kept if master), *state.owned.sums.values()]
        tensors = [each for x in given if isinstance(x, Tensor) for each in tensors_behind(x)]
        held = {x.untyped_storage() for x in tensors if x.device == device and not x.is_sparse}
        return int(min(free_bytes(device), sys.maxsize)), sum(each.nbytes() for each in held)

    def _versions_of(
        self, sources: list[Source], backend: Backend, budget: Budget | None, is_first: bool
    ) -> Versions:
        trace = self.trace
        # A fraction is one of training's peak, and an evaluation has nothing to compute again.
        is_exempt = budget and budget.is_fraction and not (self.trains or self._is_flush)
        outputs = enumerate(trace.program.outputs if trace.creates_optimizer_state else ())
        created = [index for index, node in outputs if ir.notes(node).optimizer_state]
        created += [i for i, scales in self.signature.scales.items() if scales.number in created]
        results = self.program.outputs
        is_brief = trace.creates_optimizer_state or self._is_flush or is_first
        return Versions(
            sources,
            backend,
            None if is_exempt or trace.raises else budget,
            created={index: bytes_of(ir.val(results[index])) for index in created},
            runs_once=bool(trace.raises or is_brief),
        )

    @property
    def is_lowered(self) -> bool:
        return self._runner is not None

    def lower(self) -> None:
        assert self.versions
        if self._runner is None:
            warn_if_emulated(self.program)
            self._probe = self._lowered_probe(self.versions.backend) if self.needs_probe else None
        if (version := self.versions.ready()) is not self._version:
            self._version, self._runner, self._module = version, version.run, None
            vars(self).pop("traces", None)

    def _lowered_probe(self, backend: Backend) -> tuple[_torch.Boxed, list[int]] | None:
        probe = rewrite(self.trace.program, up_to(self._stages, "cleanup"))
        if not (positions := probes.branch_probe(probe)):
            return None
        probe = rewrite(probe, {"cleanup": self._stages["cleanup"]})
        return pipeline.compile_part(probe, backend), positions

    def unload(self) -> None:
        """Let go of all that can be made again from the trace."""
        self._runner = self._probe = self.versions = self._version = None
        self._by_packing.clear()
        for name in ("_starts", "program", "gradient_graphs"):
            vars(self).pop(name, None)

    def probe(self, fetched: Sequence[Any], state: State, known: int) -> list[int] | None:
        """Settle this rank's own branches before it sends anything. See `wrong_guess`."""
        if self._probe is None:
            return None
        runner, positions = self._probe
        with torch.no_grad(), _torch.DisableAutocast(), self.random_state.preserved():
            try:
                answers = runner(self._inputs.for_call(fetched, state))[0].tolist()
            except ir.Strayed as strayed:
                return strayed.answers
        seen = dict(enumerate(self.trace.assumed)) | dict(zip(positions, answers, strict=True))
        return self._corrected(list(seen.values()), known)

    def free_stale_grads(self, fetched: Sequence[Any]) -> None:
        """Their memory serves for the new ones. Along another branch, the step may read them."""
        for tensor in () if self.trace.assumed else self.trace.stale_grads:
            tensor(CallValues(fetched, ())).grad = None

    def launch(
        self, fetched: Sequence[Any], state: State, trusted: int, may_repeat: bool
    ) -> CallValues:
        assert self._runner
        call, inputs = CallValues(fetched, ()), self._inputs.for_call(fetched, state, trusted)
        is_repeatable = self.trace.assumed or may_repeat
        if is_repeatable or self._may_be_repaired or self.raises_on_host:
            self._draws = self.random_state.save()
        if not may_repeat:
            self.free_stale_grads(fetched)
        with torch.no_grad(), _torch.DisableAutocast():
            outputs = call.outputs = list(self._runner(inputs + self.rows.inputs))
        self._inputs.note_written(inputs, state)
        for index, scales in self.signature.scales.items():
            codes = outputs[scales.number]
            outputs[scales.number] = ir.CompactTensor(Parts(codes, outputs[index]), codes)
        for optimizer in self.trace.lasting.optimizers(fetched) if self.plan.state_codes else ():
            compact_checkpoints.hook(optimizer)
        return call

    def replay(
        self,
        cut: Callable[[ir.Program], T],
        fetched: Sequence[Any],
        state: State,
        keep: bool = False,
    ) -> tuple[T, list[Any]]:
        """Run a part of a call again in fp32. Returns what `cut` does, and the part's outputs."""
        if cut not in self._parts:
            part = rewrite(self.trace.program, up_to(self._stages, "cast"))
            found = cut(part)
            make_operands_safe(part)
            run = pipeline.compile_part(fitted(part, self.goal)[0], Eager())
            self._parts[cut] = found, run, Inputs(self.trace, part)
        found, run, convention = self._parts[cut] if keep else self._parts.pop(cut)
        inputs = convention.for_dry_run(fetched, state, 1.0)
        with torch.no_grad(), _torch.DisableAutocast(), self.random_state.preserved():
            return found, [output.tolist() for output in run(inputs)]

    def rewind_draws(self) -> None:
        self.random_state.restore(self._draws)

    def report(self, call: CallValues, name: str) -> Tensor | None:
        index = self.signature.reports.get(name)
        return None if index is None else call.outputs[index]

    def findings(self, call: CallValues) -> ir.Findings:
        """This waits for the device."""
        report = self.report(call, "findings")
        return ir.Findings() if report is None else ir.Findings.read(report.tolist())

    def wrong_guess(self, call: CallValues, trusted: int) -> list[int] | None:
        """If a branch went another way: the true answers, up to and including that one."""
        branches = self.report(call, "branches")
        if branches is None:
            return None
        *seen, holds_everywhere = branches.tolist()
        # Another rank may be the one that was wrong. Then this one repeats the call as it is.
        return None if holds_everywhere else self._corrected(seen, trusted) or []

    def _corrected(self, seen: list[int], start: int) -> list[int] | None:
        wrong = (i for i in range(start, len(seen)) if seen[i] != self.trace.assumed[i])
        return next(([*self.trace.assumed[:index], seen[index]] for index in wrong), None)

    def apply_effects(self, call: CallValues, state: State) -> None:
        """Do to the user's Python objects what the step does."""
        call.skipped, was_skipped = self.report(call, "skipped"), None
        for planned, is_left_out in self._effects:
            if not is_left_out and planned.when is not When.ALWAYS and was_skipped is None:
                was_skipped = bool(call.skipped)
            is_withheld = is_left_out or (was_skipped and not _survives(planned, call, state))
            effect = planned.instead if is_withheld else planned
            if effect:
                effect.function(*[build(call) for build in effect.args])
        if self.updates:
            state.schedulers = [weakref.ref(find(call)) for find in self._schedulers]
        for index, master in self.signature.masters.items():
            if master.number not in self.signature.left_out:
                stored, wide = call.outputs[master.number], call.outputs[index]
                state.owned.note_assigned(master.name or None, stored, wide)

    def _leaves_out(self, effect: Effect) -> bool:
        """Whether it belongs to an update that this graph, in mid-window, does not make."""
        is_update = effect.when is When.APPLIED or effect.counts_updates
        if is_update and self.program.only_accumulates:
            return True
        return not self.signature.left_out.isdisjoint(effect.outputs)


def _survives(effect: Effect, call: CallValues, state: State) -> bool:
    """Whether a skipped call makes it all the same."""
    if effect.scheduler and state.schedulers is not None:
        return all(each() is not effect.scheduler(call) for each in state.schedulers)
    if effect.when is When.UNSPOILED:
        return all(call.outputs[index].isfinite().all() for index in effect.outputs)
    return effect.when is When.ALWAYS
