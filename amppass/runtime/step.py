"""The compiled step, as its user sees it."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from amppass.capture import Request, is_capturing
from amppass.capture.base import refuse
from amppass.errors import AmpError
from amppass.options import Options, require_scale
from amppass.report import Audit, Comparison, Explanation, Facts
from amppass.runtime import compact_checkpoints, migrations, one_file, optimizers, visible
from amppass.runtime.compare import audit_now, compare_gradients
from amppass.runtime.flush import KeptCall
from amppass.runtime.runner import Outcome, Runner
from amppass.runtime.skips import describe_site
from amppass.runtime.state import State
from amppass.runtime.state_forms import state_forms

P = ParamSpec("P")
R = TypeVar("R")


class Status(NamedTuple):
    """The last call, in 0-d tensors on the step's device. Taking them does not wait for it."""

    found_inf: Tensor
    applied: Tensor
    scale: Tensor
    mean_loss: Tensor
    consecutive_skips: Tensor


class Step(Generic[P, R]):
    """What `amppass.compile` returns. Call it as you would call the function."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._runner = Runner(getattr(function, "__name__", type(function).__name__), options)
        # Where the step is defined, if it is a method.
        self._member: tuple[type, str] | None = None
        for optimizer in visible.optimizers(function):
            optimizers.attend(optimizer, trains=False)
            expect_optimizer(self, optimizer)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if is_capturing():  # part of a larger step, whose options decide
            return self.__wrapped__(*args, **kwargs)
        return self._runner.call(self.__wrapped__, Request(args, kwargs))

    def flush(self, *args: Any, **kwargs: Any) -> None:
        """End an open window early, with an update from the mean of its calls.

        The update is found by tracing the last call. After a window has been loaded there is none,
        so pass any batch in its place. It is not trained on.
        """
        if is_capturing():
            refuse("The step calls flush().", "Call it between two calls of the step.")
        takes_none = not (args or kwargs or self._runner.kept_call) and self._needs_no_arguments()
        request = Request(args, kwargs) if args or kwargs or takes_none else None
        self._runner.flush(self.__wrapped__, request)

    def audit(self, /, *args: P.args, **kwargs: P.kwargs) -> Audit:
        """Measure this batch's gradients against fp32 now, and repair those that are spoiled.

        Nothing is trained. With data parallelism, every rank must call it.
        """
        if is_capturing():
            refuse("The step calls audit().", "Call it between two calls of the step.")
        with torch.inference_mode(False), torch.enable_grad(), _dry_run(args, kwargs) as request:
            return audit_now(self._runner, self.__wrapped__, request)

    def _needs_no_arguments(self) -> bool:
        try:
            return not inspect.signature(self.__wrapped__).parameters
        except ValueError:  # it is written in C
            return False

    def _last(self) -> Outcome:
        if refusal := self._runner.refusal:
            raise AmpError(f"{self._runner.name} has no graph: it runs as plain PyTorch. {refusal}")
        if self._runner.last is None:
            raise AmpError(
                f"{self._runner.name} has no graph yet. Call it once, or use amppass.rewrite."
            )
        return self._runner.last

    @property
    def graph(self) -> fx.GraphModule:
        """The rewritten graph of the last call."""
        return self._last().launcher.module(self.__wrapped__, self._runner.state)

    @property
    def traces(self) -> Mapping[str, fx.GraphModule]:
        """The graph of the last call as it was captured and after each pass, by pass name."""
        return self._last().launcher.traces

    @property
    def trace_count(self) -> int:
        """How many times the function has been captured."""
        return self._runner.variants.trace_count

    @property
    def skipped(self) -> Tensor:
        """A 0-d bool tensor: the last call's update was withheld."""
        last = self._runner.last
        if last is None or last.skipped is None:
            return torch.zeros(
                (), dtype=torch.bool, device=last.launcher.program.device if last else "cpu"
            )
        return last.skipped

    @property
    def status(self) -> Status:
        """What the last call found and did."""
        last, skipped = self._runner.last, self.skipped
        updates = bool(last and last.updates)
        tensors = self._runner.state.on(skipped.device)
        loss = last.loss if last else None
        return Status(
            found_inf=skipped,
            applied=~skipped & updates,
            scale=tensors["loss_scale"].clone(),
            mean_loss=torch.full((), torch.nan, device=skipped.device) if loss is None else loss,
            consecutive_skips=tensors["skips"].clone(),
        )

    def explain(self) -> Explanation:
        """A report of what was decided and why. This waits for the device."""
        runner = self._runner
        launcher = runner.last.launcher if runner.last else None
        program = launcher.program if launcher else None
        versions = launcher.versions if launcher else None
        skipped_calls, last_skip = runner.skips.summary()
        event = "skip or retry" if runner.options.retries else "skip"
        is_compact, errors = runner.options.compact_state, runner.auditor.state_errors
        facts = Facts(
            name=runner.name,
            graph=program.graph if program else None,
            dtype=runner.options.dtype or program.default_dtype if program else None,
            device=program.device if program else None,
            traces=launcher.traces if launcher else {},
            changed_by=versions.changed_by if versions else (),
            only_accumulates=bool(program and program.only_accumulates),
            share_skipped=launcher.rows.share_skipped if launcher else 0.0,
            padding_reader=launcher.row_planner.reader if launcher else None,
            fp8=runner.options.fp8,
            memory=versions.timeline() if versions else {},
            budget=runner.budget.limit if runner.budget else None,
            compact_state=runner.options.compact_state,
            state_forms=tuple(state_forms(launcher, errors) if is_compact and launcher else ()),
            calls=runner.variants.calls,
            seconds=dict(runner.progress.seconds),
            trace_count=self.trace_count,
            retraces=tuple(runner.variants.retraces),
            retrace_count=runner.variants.retrace_count,
            scaling=runner.state.scaling,
            scale=self.get_scale(),
            skips_nonfinite=runner.options.skip_nonfinite,
            consecutive_skips=runner.state.read("skips"),
            skipped_calls=skipped_calls,
            last_skip=last_skip and f"The last {event} was in {last_skip}.",
            widened=tuple(map(describe_site, sorted(runner.state.plan.overflowed))),
            refusal=runner.refusal,
            opaque_calls=tuple(launcher.trace.opaque_calls if launcher else ()),
            outside_optimizers=tuple(launcher.trace.outside_optimizers if launcher else ()),
            audit=runner.auditor.last,
            repairs=tuple(runner.state.plan.audited),
        )
        return Explanation(facts)

    def get_scale(self) -> float:
        """The loss scale, or 1.0 if there is none. This waits for the device."""
        state = self._runner.state
        return state.on(state.device)["loss_scale"].item()

    def _state_to_scale(self, scale: float) -> State:
        require_scale("the scale", scale)
        if self._runner.state.scaling == "none":
            raise AmpError(
                f"{self._runner.name} has no loss scale to set. Compile it with a number or a "
                "DynamicScale as its loss_scale."
            )
        return self._runner.state

    def set_scale(self, scale: float | Tensor) -> None:
        """Set the loss scale. The schedule goes on from there, with its count of clean calls."""
        scale = scale.item() if isinstance(scale, Tensor) else scale
        self._state_to_scale(scale).assign(loss_scale=scale)

    def override_scale(self, scale: float | Tensor) -> contextlib.AbstractContextManager[None]:
        """Use this scale for the calls in a `with` block, and freeze the schedule meanwhile."""
        scale = scale.item() if isinstance(scale, Tensor) else scale
        return self._state_to_scale(scale).override(scale)

    def state_dict(self) -> dict[str, Any]:
        """The loss scale, the master weights, an open window and the repairs.

        `GradScaler` can load it too.
        """
        if one_file.is_asked_by_accelerate():
            return state_of_all_ranks(self)
        return self._runner.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict()` of a step or of a `GradScaler` returned, or else nothing."""
        function = self.__wrapped__
        if one_file.is_asked_by_accelerate():
            state_dict = migrations.without_shards(state_dict)
        self._runner.load(function, state_dict)
        models = visible.tensors_by_model(function).values()
        tensors = {name: tensor for named in models for name, tensor in named.items()}
        self._runner.state.owned.lend_loaded(tensors, visible.optimizers(function))

    def __set_name__(self, owner: type, name: str) -> None:
        self._member = owner, name

    def __get__(self, instance: Any, owner: type | None = None) -> Step[..., R]:
        """As a method, each instance gets a step of its own, with its own loss scale."""
        if instance is None or self._member is None or inspect.ismethod(self.__wrapped__):
            return self
        if is_capturing():
            return types.MethodType(self.__wrapped__, instance)  # type: ignore[return-value]
        key, steps = f"_amppass_{self.__wrapped__.__qualname__}", vars(instance)
        if key not in steps or steps[key].__wrapped__.__self__ is not instance:
            steps[key] = _bind(*self._member, instance)
        return steps[key]

    def _recipe(self) -> tuple[Callable[..., Step[..., Any]], tuple[Any, ...], Any]:
        function: Any = self.__wrapped__
        kept = self._runner.kept_call
        state = self.state_dict(), kept and kept.portable()
        if self._member and inspect.ismethod(function):
            return _bind, (*self._member, function.__self__), state
        return Step, (function, self._runner.options), state

    def _is_global(self) -> bool:
        return getattr(sys.modules.get(self.__module__), self._runner.name, None) is self

    def __reduce__(self) -> Any:
        """A copy has the same options and state, and traces afresh."""
        return self._runner.name if self._is_global() else self._recipe()

    def __deepcopy__(self, memo: dict[int, Any]) -> Step[..., Any]:
        if self._is_global():
            return self
        make, args, state = self._recipe()
        if group := self._runner.options.process_group:
            memo[id(group)] = group
        args = copy.deepcopy(args, memo)
        if id(self) not in memo:  # or the copy of its instance holds one by now
            memo[id(self)] = make(*args)
            memo[id(self)].__setstate__(state)
        return memo[id(self)]

    def __setstate__(self, state: Any) -> None:
        saved, arguments = migrations.pickled_state(state)
        self._runner.inherit(saved)
        self._runner.kept_call = KeptCall(Request(*arguments)) if arguments else None

    def __repr__(self) -> str:
        return f"<amppass step {self._runner.name}, traced {self.trace_count} times>"


def _bind(owner: type, name: str, instance: Any) -> Step[..., Any]:
    unbound = vars(owner)[name]
    bound = Step(types.MethodType(unbound.__wrapped__, instance), unbound._runner.options)
    bound._member = owner, name
    return bound


@contextlib.contextmanager
def _dry_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Request]:
    """A call that does not count, so Python's and NumPy's draws are taken back."""
    request = Request(args, kwargs)
    try:
        yield request
    finally:
        request.journal.rewind()


def compared(step: Step[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Comparison:
    with _dry_run(args, kwargs) as request:
        return compare_gradients(step._runner, step.__wrapped__, request)


def rewritten_graph(step: Step[..., Any], args: tuple[Any, ...]) -> fx.GraphModule:
    runner = step._runner
    with _dry_run(args, {}) as request:
        variant, _ = runner.variants.trace(step.__wrapped__, request)
    if variant.trace.raises:
        raise variant.trace.raises
    runner.choose_scale(variant.trace.program.default_dtype)
    return variant.launcher(False, runner.state).module(step.__wrapped__, runner.state)


def expect_optimizer(step: Step[..., Any], optimizer: Optimizer) -> None:
    """A checkpoint may be loaded into it before the step's first call."""
    if step._runner.options.compact_state:
        optimizers.attend(optimizer, trains=False)
        compact_checkpoints.hook(optimizer)


def has_fallen_back(step: Step[..., Any]) -> bool:
    return bool(step._runner.refusal)


def state_of_all_ranks(step: Step[..., Any]) -> dict[str, Any]:
    """The state dict for a library that has one rank write it. Every rank must ask for it."""
    runner = step._runner
    groups = runner.last.launcher.program.groups if runner.last else {}
    return one_file.of_all_ranks(runner.save(), groups, runner.state.device)
