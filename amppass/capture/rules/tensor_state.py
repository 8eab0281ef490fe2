"""The autograd state of a tensor, which no ATen op shows: `.grad`, `.data` and hooks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from amppass.capture.base import Owner, Rules, innermost_line, owner, stack
from amppass.capture.recording import RealTensors, TraceContext, Values, is_fake

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data


class TensorState:
    def __init__(self, context: TraceContext, tensors: RealTensors, values: Values) -> None:
        self._context, self._tensors, self._values = context, tensors, values

    def register(self, rules: Rules) -> None:
        rules.functions |= {
            _GRAD.__get__: self._get_grad,
            _GRAD.__set__: self._set_grad,
            _GRAD.__delete__: lambda _, tensor: self._set_grad(_GRAD.__set__, tensor, None),
            _DATA.__set__: self._set_data,
            Tensor.register_hook: self._register_hook,
            Tensor.register_post_accumulate_grad_hook: self._register_hook,
        }

    def _get_grad(self, func: Any, tensor: Tensor) -> Tensor | None:
        if is_fake(tensor):
            return func(tensor)
        caller = next(frame for frame in stack() if owner(frame) is not Owner.AMPPASS)
        clears = owner(caller) is Owner.TORCH and caller.f_code.co_name == "zero_grad"
        if clears and caller.f_locals.get("set_to_none"):
            # It looks only to see if there is anything to clear, so the trace holds either way.
            self._set_grad(_GRAD.__set__, tensor, None)
            return None
        self._tensors.note_grad_read(tensor)
        return func(tensor)

    def _set_grad(self, func: Any, tensor: Tensor, grad: Tensor | None) -> None:
        if not is_fake(tensor):
            self._tensors.note_grad_assigned(tensor, grad)
        func(tensor, grad)

    def _set_data(self, _: Any, tensor: Tensor, data: Tensor) -> None:
        with self._context.internal():
            self._values.assign_data(tensor, data)

    def _register_hook(self, func: Any, tensor: Tensor, hook: Any) -> Any:
        if not is_fake(tensor):
            self._tensors.touch(tensor).hooked_at = innermost_line()
        return func(tensor, hook)
