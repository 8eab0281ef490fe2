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
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from amppass import _torch, ir
from amppass.capture.base import frames
from amppass.capture.base.history import History, Restart
from amppass.capture.base.patches import patched
from amppass.capture.guards import global_state
from amppass.capture.guards.builder import Check, Guards
from amppass.capture.recording.aliasing import Values
from amppass.capture.recording.dispatch_mode import Recorder
from amppass.capture.recording.provenance import Provenance
from amppass.capture.recording.real_tensors import RealTensors
from amppass.capture.recording.rng import Draws, state_functions
from amppass.capture.replay import exceptions
from amppass.capture.replay.host_calls import HostCalls
from amppass.capture.replay.reconstruction import Template, Templates
from amppass.capture.replay.side_effects import Effect, Effects, restore_arrays
from amppass.capture.replay.strings import Strings
from amppass.capture.replay.update_writes import mark_update
from amppass.capture.rules.anomaly_mode import Anomalies
from amppass.capture.rules.backward import Backward, check_seed_count, check_seed_shapes
from amppass.capture.rules.builtin_overrides import BuiltinOverrides
from amppass.capture.rules.distributed import Distributed
from amppass.capture.rules.function_mode import FunctionMode
from amppass.capture.rules.indexing import Indexing
from amppass.capture.rules.profile_hook import ProfileHook
from amppass.capture.rules.scalar_arguments import ScalarArguments
from amppass.capture.rules.schedulers import Schedulers
from amppass.capture.rules.sparse import Sparse
from amppass.capture.state.container_proxy import ContainerProxy
from amppass.capture.state.tensor_names import Lasting, label_tensors
from amppass.capture.state.walker import Walker
from amppass.capture.symbolic.branches import Branches, Question
from amppass.capture.symbolic.scalars import Numbers
from amppass.capture.symbolic.sizes import Sizes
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
    # Parameters, by name, for which the open window holds a gradient but this call may make none.
    absent: frozenset[str] = frozenset()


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
    effects: list[Effect]
    result: Template
    stale_grads: list[Template]
    creates_optimizer_state: bool
    lasting: Lasting
    # The exception in which the step ends. Only a `raise` is sure to come again.
    raises: BaseException | None
    is_repeatable: bool

    @functools.cached_property
    def assumed(self) -> list[int]:
        """The answer that it assumes for each branch on tensor data."""
        return [value for _, value in self.program.assumptions]


class Tracer:
    """The parts of a capture, which find each other here."""

    def __init__(self, function: Any, request: Request, options: Options, history: History) -> None:
        self._function, self._request, self.history = function, request, history
        self._argument_names = _parameter_names(function, len(request.args))
        self.definition = _definition(function)
        self.is_running = False
        self.has_window = options.accumulation_steps > 1
        self.sums_gradients = self.has_window or options.process_group is not None
        self.program, self.guards = ir.Program(), Guards()
        self.program.origin = {"stack_trace": self.definition, "nn_module_stack": {}}
        self.program.output.meta.update(self.program.origin)
        self.numbers, self.sizes = Numbers(self), Sizes(self)
        self.strings, self.operands = Strings(self), ScalarArguments(self)
        self.walker, self.tensors, self.values = Walker(self), RealTensors(self), Values(self)
        self.provenance = Provenance(self, options.keep_fp32, casts=options.dtype != torch.float32)
        self.draws, self.branches = Draws(self.program), Branches(self, request.answers)
        self.backward = Backward(self, request.absent)
        self.sparse, self.distributed = Sparse(self), Distributed(self)
        self.templates, self.host_calls = Templates(self), HostCalls(self)
        self.effects, self.schedulers = Effects(self), Schedulers(self)
        self.indexing, self.anomalies = Indexing(self), Anomalies(self)
        self.recorder, self.functions = Recorder(self), FunctionMode(self)
        self.overrides, self._profile_hook = BuiltinOverrides(self), ProfileHook(self)

    @contextlib.contextmanager
    def without_modes(self) -> Iterator[None]:
        running, self.is_running = self.is_running, False
        try:
            with _torch.DisableTorchFunction(), _torch.disable_dispatch_modes():
                yield
        finally:
            self.is_running = running

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run code of our own, which is neither recorded nor watched."""
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with self.without_modes():
                yield
        finally:
            sys.setprofile(profile)

    @contextlib.contextmanager
    def internal(self, op: Any = None, operands: Sequence[Any] = ()) -> Iterator[None]:
        """Paused, and the nodes that are added come from the line that the step is at."""
        with self.paused():
            self.program.origin = self.provenance.meta(op, operands[0].device if operands else None)
            if derivative := _torch.current_autograd_node():
                self.program.origin["derivative"] = sys.intern(derivative.name())
            yield

    def mention_on(self, instance: Any, name: Any) -> None:
        if name is None or type(name) is str:
            with self.paused():
                self.walker.mention_on(instance, name)

    def trace(self) -> Trace:
        """Whatever happens, the user's objects are as they were afterwards."""
        self.history.begin_trace()
        with _lock, contextlib.ExitStack() as undo:
            undo.callback(restore_arrays, self.walker.visitor.arrays)
            undo.callback(self.anomalies.restore)
            undo.callback(self.walker.restore)
            undo.callback(self.tensors.restore)
            refusals: list[CaptureError] = []
            undo.callback(frames.refusals.reset, frames.refusals.set(refusals))
            result, failure = None, None
            try:
                result = self._run_step(self._request.args, self._request.kwargs)
            except (Exception, SystemExit) as error:
                failure = error
            if refusals:
                raise refusals[0]
            if failure:
                exceptions.rule_out_the_trace(self, failure)
            return self._finish(result, failure)

    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "numpy" in sys.modules:
            import numpy.random  # noqa: F401  or the step would load it behind the walk's back
        global_state.guard(self.guards)
        function = self.walker.visitor.visit(self._function, Guards.FUNCTION)
        args, kwargs = self._visit_arguments(args, kwargs)
        with contextlib.ExitStack() as tracing:
            is_grad_enabled, before = torch.is_grad_enabled(), global_state.backend_flags()
            tracing.enter_context(torch.inference_mode(False))
            tracing.enter_context(torch.set_grad_enabled(is_grad_enabled))
            if self.history.has_symbolic_tensors:
                tracing.enter_context(_torch.enable_python_dispatcher())
            # It logs each failing op as an error. We raise the real op's error, or trace otherwise.
            fake_logger = logging.getLogger(_torch.FAKE_TENSOR_LOGGER)
            fake_logger.addFilter(self._is_not_ours)
            tracing.callback(fake_logger.removeFilter, self._is_not_ours)
            # The engine must stay on this thread, the only one that is watched.
            tracing.enter_context(torch.autograd.set_multithreading_enabled(False))
            tracing.enter_context(_torch.DisableAutocast())
            if gc.isenabled():  # a finalizer that ran now would pass for a part of the step
                gc.disable()
                tracing.callback(gc.enable)
            # A model under torch.compile is traced as it was written.
            tracing.enter_context(torch.compiler.set_stance("force_eager"))
            tracing.enter_context(patched(self._patches(), lambda: self.is_running))
            tracing.enter_context(self.recorder)
            tracing.enter_context(self.functions)
            tracing.callback(self._stop, sys.getprofile(), frames.running_tracer())
            frames.local.tracer, self.is_running = self, True
            sys.setprofile(self._profile_hook)
            result = function(*args, **kwargs)
            with self.paused():
                global_state.require_unchanged(before, is_grad_enabled, self.definition)
            return result

    def _is_not_ours(self, record: logging.LogRecord) -> bool:
        return frames.running_tracer() is not self

    def _stop(self, profile: Any, outer: Tracer | None) -> None:
        sys.setprofile(profile if callable(profile) else None)
        self._profile_hook.close()
        frames.local.tracer, self.is_running = outer, False

    def _visit_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        guards, visit = self.guards, self.walker.visitor.visit
        positional = guards.unpack(str(Guards.ARGS), "the argument list", self._argument_names)
        guards.require_keys(Guards.KWARGS, list(kwargs), "keyword")
        keywords = {name: guards.fetch(f"{Guards.KWARGS}[{name!r}]", name) for name in kwargs}
        seen = {name: visit(kwargs[name], source) for name, source in keywords.items()}
        return tuple(map(visit, args, positional)), seen

    def _patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        autocast, autograd = self.provenance.autocast, torch.autograd

        grad_modes: list[torch.set_grad_enabled] = []

        def set_autocast(*args: Any) -> None:
            autocast[args[0] if args[1:] else "cuda"] = args[-1]

        in_autograd: dict[str, Any] = {
            _torch.ENGINE_ENTRY: lambda engine, *args, **kwargs: self.backward.run(
                self.anomalies.around(engine), *args, **kwargs
            ),
            _torch.SEED_PAIRING: check_seed_count,
            _torch.SEED_CHECK: check_seed_shapes,
        }
        return [
            *(
                (autograd, n, functools.partial(f, getattr(autograd, n)))
                for n, f in in_autograd.items()
            ),
            (torch, "is_autocast_enabled", lambda device_type="cuda": autocast[device_type]),
            (torch, "set_autocast_enabled", set_autocast),
            # Fake tensors have no inference form, and in a graph it means no more than no_grad.
            (
                torch.inference_mode,
                "__enter__",
                lambda mode: grad_modes.append(torch.set_grad_enabled(not mode.mode)),
            ),
            (torch.inference_mode, "__exit__", lambda _, *error: grad_modes.pop().__exit__(*error)),
            (torch, "from_numpy", functools.partial(_from_numpy, torch.from_numpy)),
            # From torch 2.16 on, a fake tensor's own version goes around the function mode.
            (_torch.FakeTensor, "tolist", torch.Tensor.tolist),
            *state_functions(self.draws),
            *self.host_calls.patches(),
            *self.sizes.patches(),
            *self.distributed.patches(),
        ]

    def _finish(self, result: Any, failure: BaseException | None) -> Trace:
        program, guards, effects = self.program, self.guards, self.effects
        self.templates.where = self.definition
        program.origin = {"stack_trace": self.definition, "nn_module_stack": {}}
        with self.paused():
            self.indexing.finish()
            self.walker.visitor.containers.finish()
            returned = exceptions.raising(self, failure) if failure else self.templates.plan(result)
            effects.finish()
            self.anomalies.finish()
            self.walker.finish()
            self.sizes.finish()
            self.values.guard_sharing()
        if keys := self.strings.suspected_keys():
            self.history.concrete |= keys
            raise Restart
        self.provenance.keep.finish(guards)
        lasting = label_tensors(self, [*self._argument_names, *self._request.kwargs])
        if self.has_window:
            mark_update(self)
        program.device = _main_device(program)
        numbers = self.numbers.inputs
        sources: dict[Any, Any] = {buffer.input: buffer.source for buffer in self.values.inputs}
        sources |= {node: expr.source for node, expr in (numbers | self.sizes.inputs).items()}
        inputs = [guards.export(sources[node]) for node in program.inputs]
        return Trace(
            program=program,
            check=guards.build(self.walker.program_code),
            questions=self.branches.questions,
            detects_anomalies=self.anomalies.has_marked,
            inputs=inputs,
            numbers={i: ir.val(n).device for i, n in enumerate(program.inputs) if n in numbers},
            effects=effects.effects,
            result=returned,
            stale_grads=effects.stale_grads,
            creates_optimizer_state=effects.creates_optimizer_state,
            lasting=lasting,
            raises=failure,
            is_repeatable=failure is None or exceptions.is_deliberate(failure),
        )


def _from_numpy(original: Callable[[Any], torch.Tensor], array: Any) -> torch.Tensor:
    return array.amppass_access.tensor() if type(array) is ContainerProxy else original(array)


def _main_device(program: ir.Program) -> torch.device:
    """Where the loss scale and the flag live: with the gradients, or else on any accelerator."""
    nodes = program.find(ir.gradient) + program.nodes
    devices = (getattr(ir.val(node), "device", None) for node in nodes)
    return next((d for d in devices if d and d.type != "cpu"), torch.device("cpu"))


def _definition(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return frames.describe_line(code.co_filename, code.co_firstlineno, code.co_name) if code else ""


def _parameter_names(function: Any, count: int) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = list(code.co_varnames[inspect.ismethod(function) : code.co_argcount]) if code else []
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]
