"""An optimizer that cannot be traced. The graph ends at its gradients, and it runs after that.

The trace starts over in this way if the optimizer's `step` is refused, needs its tensors' real
values, holds the trace to a number that changes, or lets another library's kernel write. Such a
kernel cannot be fused, and could be gated only by copying all the state.
"""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from amppass import _torch
from amppass.capture.base import Rules, innermost_line, receiver_of, refuse, running_line, stack
from amppass.capture.base.optimizer_methods import is_half, optimizer_in
from amppass.capture.guards import Proxy, Source
from amppass.capture.parts import Parts, Rule
from amppass.capture.replay import CallValues, Sequel, Template, When
from amppass.capture.rules.late_numbers import LateNumbers
from amppass.capture.state import TensorNames
from amppass.errors import CaptureError

_CURE = "Use another optimizer, or end the step at this update and compile the rest by itself."


class OutsideOptimizers(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._history = parts.context.history
        self._sequel = Sequel(parts.context, parts.values, parts.templates, parts.effects)
        # By the path of each optimizer that has been stepped: its class, the line and the reason.
        self.stepped: dict[str, tuple[str, str, str]] = {}
        # Each parameter, with the output that is its gradient.
        self._handed: list[tuple[Tensor, int]] = []
        self._has_refused = False

    def register(self, rules: Rules) -> None:
        rules.objects[Optimizer] = self._reach
        rules.leave_optimizer = self._leave
        rules.functions[Tensor.data_ptr] = self._address

    def _address(self, function: Any, tensor: Tensor) -> int:
        self._leave("It works on raw memory.", True)
        return function(tensor)

    def _leave(
        self, reason: str, is_final: bool, frames: Iterable[FrameType] | None = None
    ) -> None:
        with self._context.without_modes():
            found = map(self._context.reachable.source_of, _stepping(frames or stack()))
            paths = [source.path for source in found if source]
        if not paths or paths[-1] in self._history.outside:
            return
        if (obstacle := self._history.inside.get(paths[-1])) is None:
            self._history.leave_outside(paths[-1], reason)
        if is_final:
            problem, line = obstacle
            self._has_refused = True
            refuse(f"{paths[-1]} must run after the graph: {reason}\n{problem}", _CURE, line)

    def take_over(self, refusal: CaptureError, failure: BaseException | None) -> None:
        """Returns unless an optimizer is what has been refused."""
        frames = [frame for frame, _ in traceback.walk_tb((failure or refusal).__traceback__)]
        if not self._has_refused:
            self._leave(str(refusal).partition("\n")[0], True, frames[::-1])

    def _keep_inside(self, problem: str, line: str | None = None) -> NoReturn:
        """The step needs the update within the graph. Tracing the optimizer may do, if slowly."""
        self._history.keep_inside(self.stepped, problem, line or innermost_line())

    def _reach(self, optimizer: Optimizer, source: Source) -> None:
        if source.path in self._history.outside:
            record = functools.partial(self._record, optimizer, source)
            self._walker.override(self._walker.snapshots[id(vars(optimizer))], "step", record)

    def _record(self, optimizer: Optimizer, source: Source, /, *args: Any, **kwargs: Any) -> Any:
        closure = kwargs.pop("closure", None)
        if args and (args[0] is None or callable(args[0])):
            closure, args = args[0], args[1:]
        with torch.enable_grad():
            loss = closure() if closure else None
        reason = self._history.outside[source.path]
        self.stepped[source.path] = type(optimizer).__name__, running_line(), reason
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        with torch.no_grad():
            gradients = [self._widened(weight.grad) for weight in weights]
        with self._context.internal():
            if any(is_half(weight) and _torch.sharding.is_dtensor(weight) for weight in weights):
                self._keep_inside("But its weights are sharded, and stored in 16 bits.")
            self._effects.flush()
            planned = list(map(self._hand_over, weights, gradients))
            given = self._templates.plan_now(([loss] if closure else [], args, kwargs))
            self._effects.add(
                _step,
                *(lambda call: call, self._templates.source(source), given),
                lambda call: [gradient(call) for gradient in planned],
                when=When.APPLIED,
                stores=False,
            )
            self._sequel.begin([weight for weight in weights if weight.requires_grad])
            self._hide_state(optimizer, source)
        return loss

    def _widened(self, gradient: Any) -> Any:
        with _torch.DisableTorchFunction():
            is_narrow = is_half(gradient)
        return self._context.rules.widening().widen(gradient) if is_narrow else gradient

    def _hand_over(self, weight: Tensor, gradient: Tensor | None) -> Template:
        # If the step leaves the gradient in `.grad`, that is the same tensor.
        gate = self._effects.zeros_if_skipped if gradient is weight.grad else None
        with self._templates.noting_outputs() as outputs:
            planned = self._templates.plan_now(gradient, gate)
        self._handed += [(weight, index) for index in outputs]
        return planned

    def _hide_state(self, optimizer: Optimizer, source: Source) -> None:
        """What the step reads of the optimizer from here on must be what its update leaves."""
        needed = functools.partial(
            self._keep_inside, "But the graph needs its state after that update."
        )
        own, *groups = (
            self._walker.snapshots[id(each)] for each in (vars(optimizer), *optimizer.param_groups)
        )
        LateNumbers(self._parts).read_after_last_effect([own, *groups], needed)
        self._walker.override(own, "state", Proxy(optimizer.state, source, needed))

    def close(self) -> None:
        """The step has ended."""
        self._sequel.forget_unread()

    def finish(self, names: TensorNames) -> None:
        if obstacle := self._sequel.split_off():
            self._keep_inside(
                "But the step goes on to use the new weights in a way that only the graph can.",
                obstacle.meta["stack_trace"],
            )
        self._context.program.updated_outside = {
            names.labels[id(weight)][0]: index
            for weight, index in self._handed
            if id(weight) in names.labels
        }


def _step(call: CallValues, optimizer: Optimizer, given: Any, gradients: list[Any]) -> None:
    call.runtime.step_optimizer(optimizer, gradients, *given)


def _stepping(frames: Iterable[FrameType]) -> Iterable[Any]:
    """The optimizers whose `step` is running, the innermost first. A closure is no part of it."""
    inner = None
    for frame in frames:
        receiver: Any = receiver_of(frame) if frame.f_code.co_name == "step" else None
        if receiver is not None and optimizer_in(receiver) is receiver:
            given = frame.f_code.co_varnames[1 : frame.f_code.co_argcount]
            if _needs_closure(receiver):
                return
            if inner and any(_code_of(frame.f_locals.get(name)) is inner.f_code for name in given):
                return
            yield receiver
        inner = frame


def _needs_closure(optimizer: Any) -> bool:
    """Then it runs the model as it sees fit, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _code_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
