"""The function mode, which sees torch calls before the dispatcher does and finds their rules."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from amppass import _torch, progress
from amppass.capture.base import Rules, is_capturing
from amppass.capture.parts import Parts
from amppass.capture.recording import is_fake, tensors_in
from amppass.capture.rules.scalar_arguments import ScalarArguments, needs_rewrite, unroll_foreach
from amppass.capture.rules.type_override import TypeOverride


class FunctionMode(TorchFunctionMode):
    def __init__(self, parts: Parts, operands: ScalarArguments) -> None:
        super().__init__()
        context, self._tensors, self._operands = parts.context, parts.tensors, operands
        self._rules, self._history, self._provenance = (
            context.rules,
            context.history,
            context.provenance,
        )
        self._context, self._real_state = context, parts.real_state
        self._opaque, self._escalation = parts.stand_ins, parts.escalation

    def register(self, rules: Rules) -> None:
        rules.functions[F.multi_head_attention_forward] = self._step_into
        rules.call_with_objects = functools.partial(self._opaque.call_with_objects, self._call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_capturing():  # an opaque call is being made
            return func(*args, **kwargs)
        if progress.is_due() and self._context.is_tracing():
            self._say_how_far()
        if self._opaque.takes(args, kwargs):
            return self._rules.call_with_objects(func, args, kwargs)
        result = self._call(func, args, kwargs)
        if after := self._rules.after_call:
            return after(func, tensors_in((*args, *kwargs.values())), result)
        return result

    def _say_how_far(self) -> None:
        """A handler of the user's must find real values, and is no part of the step."""
        with self._context.paused(), self._real_state.restored():
            progress.tick(f"{len(self._context.program.graph.nodes):,} nodes so far")
            self._real_state.note_lasting_changes()

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if replaced := self._tensors.replaced:
            args, kwargs = _torch.pytree.tree_map_only(
                torch.Tensor, lambda x: replaced.get(id(x), (x, x))[1], (args, kwargs)
            )
        tensors = tensors_in((*args, *kwargs.values()))
        is_watched = self._escalation.candidates and torch.is_grad_enabled()
        if is_watched and func.__name__ != "__get__" and any(x.requires_grad for x in tensors):
            self._escalation.note_gradient()
        for tensor in tensors:
            if not (is_fake(tensor) or _torch.is_transformed(tensor)):
                self._tensors.touch(tensor)
        if type(kwargs.get("dtype")) is TypeOverride:
            kwargs["dtype"] = kwargs["dtype"].real_type
        name = getattr(func, "__name__", "")
        outer, self._provenance.function_name = self._provenance.function_name, name
        try:
            if (real := self._history.real_kernels) and self._escalation.torch_call() in real:
                return self._rules.run_function(func, args, kwargs)
            if func in self._rules.functions:
                return self._rules.functions[func](func, *args, **kwargs)
            if name.startswith(_torch.FOREACH_PREFIX):
                with self:
                    return unroll_foreach(func, args, kwargs)
            # A function written in Python hands its numbers on to the ones written in C++.
            if not isinstance(func, FunctionType) and needs_rewrite(func, args, kwargs):
                return self._operands.call(func, args, kwargs)
            return func(*args, **kwargs)
        except Exception as error:
            self._escalation.note_failure(error)
            raise
        finally:
            self._provenance.function_name = outer

    def _step_into(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a Python function of torch with this mode on, to see the calls that it makes."""
        scope = func.__globals__ | {"has_torch_function": lambda _: False}
        inner = FunctionType(func.__code__, scope, func.__name__, func.__defaults__)
        with self:
            return inner(*args, **kwargs)
