"""The compiled step: it picks or makes a trace for each call, and holds the loss scale."""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, fx

from amppass.capture import Call, History, Miss, capture, running_tracer
from amppass.errors import AmpError
from amppass.lowering import Inductor
from amppass.options import Options
from amppass.runtime import checkpoint
from amppass.runtime.scale_state import ScaleState
from amppass.runtime.variant import Variant, move_step_counts

logger = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

# From this many traces on, each retrace is logged as a warning.
MANY_TRACES = 8
# Beyond this many, the trace that was used longest ago is dropped.
MOST_VARIANTS = 64


class Step(Generic[P, R]):
    """What `amppass.compile` returns. Call it as you would call the function."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options
        self._name = getattr(function, "__name__", type(function).__name__)
        # Where the step is defined, if it is a method.
        self._member: tuple[type, str] | None = None
        self._history = History()
        self._variants: list[Variant] = []  # the most recently used first
        self._inductor = Inductor(options, self._name) if options.backend == "inductor" else None
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._trace_count = 0
        self._last: Variant | None = None
        self._graph: tuple[Variant, fx.GraphModule] | None = None
        self._skipped: Tensor | None = None
        # The default dtype depends on the device, so the first trace may yet bring a scale.
        self._scale = ScaleState(options.scale_for(options.dtype or torch.float32))
        self._loaded: checkpoint.Checkpoint | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if running_tracer():  # part of a larger step, whose options decide
            return self.__wrapped__(*args, **kwargs)
        answers: Sequence[int] = ()
        while True:
            variant, fetched = self._variant_for(args, kwargs, answers)
            variant.lower(self._inductor)
            draws = variant.random_state.save() if variant.assumed else []
            call = variant.launch(fetched, self._scale, len(answers))
            corrected = variant.wrong_guess(call, len(answers)) if variant.assumed else None
            if corrected is None:
                break
            variant.random_state.restore(draws)
            answers = corrected
        self._last, self._skipped = variant, variant.report(call, "skipped")
        return variant.finish(call)

    def _variant_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], answers: Sequence[int]
    ) -> tuple[Variant, Sequence[Any]]:
        cause: Any = "a branch on tensor data went another way" if answers else None
        for position, variant in enumerate(self._variants):
            if answers and variant.assumed[: len(answers)] != answers:
                continue
            fetched = variant.check(self.__wrapped__, args, kwargs)
            if not isinstance(fetched, Miss):
                if position:
                    self._variants.insert(0, self._variants.pop(position))
                return variant, fetched
            cause = cause or fetched
        if move_step_counts(self._optimizers):  # a loaded checkpoint has put them back on the CPU
            return self._variant_for(args, kwargs, answers)
        if cause:
            level = logging.WARNING if self._trace_count >= MANY_TRACES else logging.INFO
            logger.log(level, "amppass: tracing %s again, because %s", self._name, cause)
        return self._trace(args, kwargs, answers)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], answers: Sequence[int]
    ) -> tuple[Variant, Sequence[Any]]:
        function = self.__wrapped__
        trace = capture(function, args, kwargs, self._options, self._history, answers)
        fetched = trace.check(function, args, kwargs)
        if isinstance(fetched, Miss):
            raise AmpError(f"Something changed while {self._name} was being traced: {fetched}.")
        if self._inductor:
            self._inductor.require_toolchain(trace.program)
        optimizers = [optimizer(Call(fetched, ())) for optimizer in trace.optimizers]
        self._optimizers.update(optimizers)
        if move_step_counts(optimizers):
            return self._trace(args, kwargs, answers)
        self._choose_scale(trace.program.device)
        variant = Variant(trace, self._options)
        self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
        self._trace_count += 1
        return variant, fetched

    def _choose_scale(self, device: torch.device) -> None:
        description = self._options.scale_for(self._options.dtype_on(device))
        if description is not None and not self._scale.is_used:
            self._scale = ScaleState(description)
            if self._loaded:
                self._loaded.apply_to(self._scale)

    def _last_variant(self) -> Variant:
        if self._last is None:
            raise AmpError(
                f"{self._name} has no graph yet. Call it once, or use amppass.rewrite(fn, *args)."
            )
        return self._last

    @property
    def graph(self) -> fx.GraphModule:
        """The rewritten graph of the last call."""
        variant = self._last_variant()
        if self._graph is None or self._graph[0] is not variant:
            self._graph = variant, variant.module(self.__wrapped__, self._scale)
        return self._graph[1]

    @property
    def traces(self) -> Mapping[str, fx.GraphModule]:
        """The graph of the last call as it was captured and after each pass, by pass name."""
        return self._last_variant().traces

    @property
    def trace_count(self) -> int:
        """How many times the function has been captured."""
        return self._trace_count

    @property
    def skipped(self) -> Tensor:
        """A 0-d bool tensor: the last call's update was withheld."""
        if self._skipped is None:
            return torch.tensor(False, device=self._last.program.device if self._last else "cpu")
        return self._skipped

    def get_scale(self) -> float:
        """The loss scale, or 1.0 if there is none. This waits for the device."""
        return self._scale.read("loss_scale")

    def state_dict(self) -> dict[str, Any]:
        """The state of the loss scale, in a form that `GradScaler` can load too."""
        return checkpoint.save(self._scale)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict()` of a step or of a `GradScaler` returned, or else nothing."""
        self._loaded = checkpoint.parse(state_dict)
        self._loaded.apply_to(self._scale)

    def __set_name__(self, owner: type, name: str) -> None:
        self._member = owner, name

    def __get__(self, instance: Any, owner: type | None = None) -> Step[..., R]:
        """As a method, each instance gets a step of its own, with its own loss scale."""
        if instance is None or self._member is None or inspect.ismethod(self.__wrapped__):
            return self
        key, steps = f"_amppass_{self.__wrapped__.__qualname__}", vars(instance)
        if key not in steps or steps[key].__wrapped__.__self__ is not instance:
            steps[key] = _bind(*self._member, instance)
        return steps[key]

    def __reduce__(self) -> Any:
        """A copy has the same options and state, and traces afresh."""
        function: Any = self.__wrapped__
        if getattr(sys.modules.get(self.__module__), self._name, None) is self:
            return self._name
        if self._member and inspect.ismethod(function):
            return _bind, (*self._member, function.__self__), self.state_dict()
        return Step, (function, self._options), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"<amppass step {self._name}, traced {self._trace_count} times>"


def _bind(owner: type, name: str, instance: Any) -> Step[..., Any]:
    unbound = vars(owner)[name]
    bound = Step(types.MethodType(unbound.__wrapped__, instance), unbound._options)
    bound._member = owner, name
    return bound


def rewritten_graph(step: Step[..., Any], args: tuple[Any, ...]) -> fx.GraphModule:
    step._inductor = None
    step._last, _ = step._trace(args, {}, ())
    return step.graph
