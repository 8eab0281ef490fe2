"""One run of the step on fake tensors, and the trace that it leaves."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
import logging
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from amppass import _torch, ir
from amppass.capture import replay, rules
from amppass.capture.base import History, Journal, Restart, frames, is_capturing
from amppass.capture.guards import Check, Guards, Miss, Source, global_state
from amppass.capture.layer_drop import OptionalLayers, Survey
from amppass.capture.parts import Parts
from amppass.capture.recording import TraceContext
from amppass.capture.state import Lasting, TensorNames
from amppass.capture.symbolic import Question
from amppass.errors import CaptureError
from amppass.options import Options

# Tracing patches functions of torch, so only one thread traces at a time.
_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Request:
    """The call to trace."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The answers to its first branches on tensor data, where they are known.
    answers: Sequence[int] = ()
    # The gradients that the open window holds, and that this call may not make: each as the name
    # of its parameter and the number of its backward pass.
    absent: frozenset[tuple[str, int]] = frozenset()
    journal: Journal = dataclasses.field(default_factory=Journal)
    # The round of the journal in which the answers were given.
    round: int = 0

    def answered(self, answers: Sequence[int]) -> Request:
        return dataclasses.replace(self, answers=answers, round=self.journal.round)

    @property
    def known(self) -> Sequence[int]:
        """The answers, and those that an opaque call has been made on."""
        answers = self.answers if self.round == self.journal.round else ()
        return max(answers, self.journal.settled, key=len)


@dataclasses.dataclass
class Trace:
    """A graph, when it applies, and what to do around it."""

    program: ir.Program
    check: Check
    # For each assumption of the program, what the step asked of the data.
    questions: list[Question]
    # A backward pass runs under `detect_anomaly`.
    detects_anomalies: bool
    # For each input of the graph, its place in what `check` returns.
    inputs: list[int]
    # The inputs that are Python numbers, by position, with the device that each must go to.
    numbers: dict[int, torch.device]
    effects: list[replay.Effect]
    result: replay.Template
    stale_grads: list[replay.Template]
    creates_optimizer_state: bool
    lasting: Lasting
    # The exception in which the step ends. Only a `raise` is sure to come again.
    raises: BaseException | None
    is_repeatable: bool
    # Each opaque call's name and line, and when it is made.
    opaque_calls: list[tuple[str, str, str]]
    # Each optimizer that runs after the graph, with the line of its step and the reason.
    outside_optimizers: list[tuple[str, str, str]]
    # The numbers and texts that it holds outside the graph, each with its line.
    literals: list[tuple[str, str]]
    assigned_literals: dict[tuple[str, str], list[tuple[str, str]]]
    # The lengths of its strings that hold values of the graph, if a width may have changed one.
    lengths: list[tuple[int, str]]
    # The `GradScaler` of a training library, whose place the step takes.
    library_scaler: torch.amp.GradScaler | None
    # Of the branches that may skip layers.
    survey: Survey

    def fetch(self, function: Any, request: Request) -> Sequence[Any] | Miss:
        """Run the guards, and with them the opaque calls that come before the launch."""
        request.journal.trusted = len(request.known)
        return self.check(function, request.args, request.kwargs, request.journal)

    @functools.cached_property
    def assumed(self) -> list[int]:
        """The answer that it assumes for each branch on tensor data."""
        return [value for _, value in self.program.assumptions]


class Tracer:
    """Builds the parts and the rules of a trace, and runs the step under them."""

    def __init__(self, function: Any, request: Request, options: Options, history: History) -> None:
        self._function, self._request = function, request
        self._has_window = options.accumulation_steps > 1
        context = self._context = TraceContext(_definition(function), options, history)
        request.journal.trusted = len(request.known)
        context.guards.variables.update(
            function=function, args=request.args, kwargs=request.kwargs, journal=request.journal
        )
        parts = self._parts = Parts(context, request.journal, request.known)
        operands = rules.ScalarArguments(parts)
        mode = self._function_mode = rules.FunctionMode(parts, operands)
        self._indexing = rules.Indexing(parts, operands)
        sums = self._has_window or options.process_group is not None
        self._sparse = rules.Sparse(parts, sums)
        ddp = self._distributed = rules.Distributed(parts, self._sparse)
        fsdp, attention, output = rules.Fsdp(parts), rules.Attention(parts), rules.Output(parts)
        self._anomalies, self._accelerate = rules.Anomalies(parts), rules.Accelerate(parts)
        self._backward = rules.Backward(
            parts, mode, ddp, fsdp, self._anomalies, request.absent, sums
        )
        self._layers = OptionalLayers(parts, options, request.journal)
        self._outside = rules.OutsideOptimizers(parts)
        overrides = rules.BuiltinOverrides(parts, output)
        self._profile_hook = rules.ProfileHook(parts, overrides)
        flex = rules.FlexAttention(context, parts.walker, parts.values, parts.numbers, attention)

        context.rules.ops |= rules.OPS
        context.rules.functions |= rules.FUNCTIONS
        context.rules.patches |= rules.PATCHES
        rules.register_modes(context.rules, context.provenance.autocast)
        for rule in (
            *(operands, mode, self._indexing, self._sparse, ddp, self._backward, output, overrides),
            *(self._accelerate, rules.TensorState(parts), rules.ValueReads(parts), attention, flex),
            *(rules.HalfWeights(parts), rules.Lookups(parts), rules.Rnn(parts)),
            *(rules.TritonKernels(parts), rules.CustomBackward(parts)),
            *(rules.Schedulers(parts), fsdp, rules.DTensors(parts), self._layers, self._outside),
        ):
            rule.register(context.rules)

    def trace(self) -> Trace:
        """Whatever happens, the user's objects are as they were afterwards."""
        self._context.history.begin_trace()
        self._use_definition_as_origin()
        with _lock, contextlib.ExitStack() as undo:
            undo.callback(self._context.reachable.restore_arrays)
            undo.callback(self._parts.escalation.forget_frames)
            undo.callback(self._anomalies.restore)
            undo.callback(self._parts.walker.restore)
            undo.callback(self._parts.tensors.restore)
            refusals: list[CaptureError] = []
            undo.callback(frames.refusals.reset, frames.refusals.set(refusals))
            result, failure = None, None
            try:
                result = self._run_step(self._request.args, self._request.kwargs)
            except (Exception, SystemExit) as error:
                failure = error
            if not refusals:
                with contextlib.suppress(CaptureError):  # it joins the refusals
                    self._rule_out_caught_errors(failure)
                    if failure:
                        replay.rule_out_the_trace(failure, self._context, self._stand_ins())
            if refusals:
                self._outside.take_over(refusals[0], failure)
                raise refusals[0]
            return self._finish(result, failure)

    def _rule_out_caught_errors(self, failure: BaseException | None) -> None:
        """Returns only if plain PyTorch would have raised them too."""
        history, kinds = self._context.history, self._stand_ins()
        for place, error in self._profile_hook.caught.errors.items():
            if isinstance(error, Restart):
                raise error
            blameless = history.blameless.get(place, set())
            is_tried_out = place == history.on_trial
            if error is not failure and (is_tried_out or not _numbered(kinds) <= blameless):
                history.on_trial = place
                replay.rule_out_the_trace(error, self._context, kinds)
                history.blameless[place] = blameless | _numbered(kinds) | _numbered(history.tried)
                history.on_trial, history.tried = None, []
                raise Restart  # with the stand-ins again

    def _use_definition_as_origin(self) -> None:
        program = self._context.program
        program.origin = {"stack_trace": self._context.definition, "nn_module_stack": {}}
        ir.notes(program.origin).phase = self._context.provenance.phase
        program.output.meta.update(program.origin)

    def _stand_ins(self) -> list[set[str]]:
        """Return the slots that hold each kind of stand-in: proxies, symbolic tensors, numbers."""
        unread = {proxy.amppass_source.path for proxy in self._context.reachable.unread}
        sizes = {source.path for _, source, _ in self._parts.sizes.stand_ins}
        return [
            unread | self._parts.strings.suspected_keys(),
            sizes,
            self._parts.numbers.changing_slots,
        ]

    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "numpy" in sys.modules:
            import numpy.random  # noqa: F401  or the step would load it behind the walk's back
        context = self._context
        global_state.guard(context.guards)
        function = self._parts.visitor.visit(self._function, Guards.FUNCTION)
        args, kwargs = self._visit_arguments(args, kwargs)
        with contextlib.ExitStack() as tracing:
            is_grad_enabled, before = torch.is_grad_enabled(), global_state.backend_flags()
            tracing.enter_context(torch.inference_mode(False))
            tracing.enter_context(torch.set_grad_enabled(is_grad_enabled))
            if context.history.has_symbols:
                tracing.enter_context(_torch.enable_python_dispatcher())
            # It logs each failing op as an error. We raise the real op's error, or trace otherwise.
            fake_logger = logging.getLogger(_torch.FAKE_TENSOR_LOGGER)
            fake_logger.addFilter(_is_from_outside)
            tracing.callback(fake_logger.removeFilter, _is_from_outside)
            # The engine must stay on this thread, the only one that is watched.
            tracing.enter_context(torch.autograd.set_multithreading_enabled(False))
            tracing.enter_context(_torch.DisableAutocast())
            if gc.isenabled():  # a finalizer that ran now would pass for a part of the step
                gc.disable()
                tracing.callback(gc.enable)
            # A model under torch.compile is traced as it was written.
            tracing.enter_context(torch.compiler.set_stance("force_eager"))
            tracing.enter_context(context.rules.activated(context.is_tracing))
            tracing.enter_context(self._parts.recorder)
            tracing.enter_context(self._function_mode)
            tracing.callback(self._stop, sys.getprofile())
            context.is_running = True
            sys.setprofile(self._profile_hook)
            result = function(*args, **kwargs)
            with context.paused():
                global_state.require_unchanged(before, is_grad_enabled, context.definition)
            return result

    def _stop(self, profile: Any) -> None:
        sys.setprofile(profile if callable(profile) else None)
        self._profile_hook.close()
        self._parts.walker.reads.stop()
        self._context.is_running = False

    def _visit_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        guards, visit = self._context.guards, self._parts.visitor.visit
        places = [
            Source("", name, None, name, is_argument=True)
            for name in (*_parameter_names(self._function, len(args)), *kwargs)
        ]
        positional = guards.unpack(str(Guards.ARGS), "the argument list", places[: len(args)])
        guards.require_keys(Guards.KWARGS, list(kwargs), "keyword")
        keywords = {
            each.name: guards.converted(each, f"{Guards.KWARGS}[{each.name!r}]")
            for each in places[len(args) :]
        }
        seen = {name: visit(kwargs[name], source) for name, source in keywords.items()}
        return tuple(map(visit, args, positional)), seen

    def _finish(self, result: Any, failure: BaseException | None) -> Trace:
        parts = self._parts
        context, effects, templates = parts.context, parts.effects, parts.templates
        program, guards, branches = context.program, context.guards, parts.branches
        templates.where = context.definition
        self._use_definition_as_origin()
        with context.paused():
            self._outside.close()
            if not failure:
                self._distributed.finish()
            self._indexing.finish()
            self._layers.undo_the_skipped()
            parts.calls.finish()
            parts.containers.finish()
            returned = replay.raising(templates, failure) if failure else templates.plan(result)
            effects.finish()
            self._sparse.write_back()
            effects.write_inputs()
            self._anomalies.finish()
            survey = self._layers.finish(has_failed=bool(failure or self._outside.stepped))
            parts.walker.finish()
            parts.sizes.finish()
            parts.values.guard_sharing()
        if keys := parts.strings.suspected_keys():
            context.history.restart_without(*keys)
        context.provenance.keep.finish(guards)
        names = TensorNames(context, parts.walker)
        lasting = names.label_inputs(parts.values, parts.tensors)
        names.label_gradients(self._backward.leaves, parts.values, self._distributed.wrapped)
        if self._has_window:
            for node, expr in (branches.number_inputs | branches.size_inputs).items():
                ir.notes(node).is_given = expr.is_given
            keepers = replay.mark_update(program, parts.values.inputs)
            effects.count_updates(context.provenance.counters_of(keepers))
        program.device = ir.main_device(program.graph)
        with context.paused():
            self._outside.finish(names)
        program.accumulates_in_grad = context.rules.accumulates_in_grad
        numbers = branches.number_inputs
        sources: dict[Any, Any] = {buffer.input: buffer.source for buffer in parts.values.inputs}
        sources |= {node: expr.source for node, expr in (numbers | branches.size_inputs).items()}
        inputs = [guards.export(sources[node]) for node in program.inputs]
        with context.paused():
            parts.walker.drop_needless_guards()
            context.reachable.guard_distinct()
        return Trace(
            program=program,
            check=guards.build(parts.walker.program_code),
            questions=branches.questions,
            detects_anomalies=self._anomalies.has_marked,
            inputs=inputs,
            numbers={i: ir.val(n).device for i, n in enumerate(program.inputs) if n in numbers},
            effects=effects.effects,
            result=returned,
            stale_grads=effects.stale_grads,
            creates_optimizer_state=effects.creates_optimizer_state,
            lasting=lasting,
            raises=failure,
            is_repeatable=failure is None or replay.is_deliberate(failure),
            opaque_calls=list(parts.calls.listed),
            outside_optimizers=list(self._outside.stepped.values()),
            literals=context.literals,
            assigned_literals=context.assigned_literals,
            lengths=parts.strings.lengths if parts.walker.may_pad else [],
            library_scaler=self._accelerate.scaler,
            survey=survey,
        )


def _numbered(kinds: list[set[str]]) -> set[tuple[int, str]]:
    return {(kind, path) for kind, paths in enumerate(kinds) for path in paths}


def _is_from_outside(record: logging.LogRecord) -> bool:
    return not is_capturing()


def _definition(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return frames.describe_line(code.co_filename, code.co_firstlineno, code.co_name) if code else ""


def _parameter_names(function: Any, count: int) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = list(code.co_varnames[inspect.ismethod(function) : code.co_argcount]) if code else []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
