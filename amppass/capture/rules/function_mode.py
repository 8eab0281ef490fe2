"""The function mode, for what the dispatcher cannot see: values read, `.grad`, `.data`, kernels."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amppass import _torch
from amppass.capture.base.frames import PROGRAM, Owner, describe, owner, refuse, stack
from amppass.capture.recording.aliasing import is_fake, tensors_in
from amppass.capture.rules import scalar_arguments
from amppass.capture.rules.attention import traced_attention
from amppass.capture.rules.builtin_overrides import TypeOverride
from amppass.capture.rules.rnn import traced_rnn

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data


class FunctionMode(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._handlers: dict[Any, Callable[..., Any]] = {
            _GRAD.__get__: self._get_grad,
            _GRAD.__set__: self._set_grad,
            _GRAD.__delete__: lambda _, tensor: self._set_grad(_GRAD.__set__, tensor, None),
            _DATA.__set__: self._set_data,
            Tensor.item: lambda _, tensor: tracer.numbers.from_tensor(tensor),
            Tensor.tolist: self._to_list,
            Tensor.__bool__: self._to_bool,
            Tensor.is_nonzero: self._to_bool,
            torch.is_nonzero: self._to_bool,
            Tensor.__int__: lambda _, tensor: int(tracer.numbers.from_tensor(tensor.long())),
            Tensor.__format__: lambda _, tensor, spec: tracer.strings.token(format, tensor, spec),
            Tensor.__repr__: lambda _, tensor, **__: tracer.strings.token(repr, tensor),
            Tensor.__deepcopy__: self._deep_copy,
            **tracer.indexing.handlers(),
            Tensor.register_hook: self._register_hook,
            Tensor.register_post_accumulate_grad_hook: self._register_hook,
            F.scaled_dot_product_attention: functools.partial(traced_attention, tracer),
            F.multi_head_attention_forward: self._step_into,
            _torch.pack_sequence: self._pack,
            F.embedding: self._embedding,
            # On a real tensor it checks the range of the values; on a fake one it does not.
            F.one_hot: lambda func, tensor, *args, **kwargs: func(tensor.detach(), *args, **kwargs),
            **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__), self._leave_torch),
            **tracer.distributed.handlers(),
            **dict.fromkeys(_torch.RNN_FUNCTIONS, functools.partial(traced_rnn, tracer)),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        for tensor in tensors_in((*args, *kwargs.values())):
            if not (is_fake(tensor) or _torch.is_transformed(tensor)):
                tracer.tensors.touch(tensor)
        if type(kwargs.get("dtype")) is TypeOverride:
            kwargs["dtype"] = kwargs["dtype"].real_type
        name = getattr(func, "__name__", "")
        outer, tracer.provenance.function_name = tracer.provenance.function_name, name
        try:
            if func in self._handlers:
                return self._handlers[func](func, *args, **kwargs)
            if name.startswith("_foreach_"):
                with self:
                    return scalar_arguments.unroll_foreach(func, args, kwargs)
            # A function written in Python hands its numbers on to the ones written in C++.
            if not _is_python(func) and scalar_arguments.needs_rewrite(func, args, kwargs):
                return tracer.operands.call(func, args, kwargs)
            return func(*args, **kwargs)
        finally:
            tracer.provenance.function_name = outer

    def _get_grad(self, func: Any, tensor: Tensor) -> Tensor | None:
        if is_fake(tensor):
            return func(tensor)
        caller = next(frame for frame in stack() if owner(frame) is not Owner.AMPPASS)
        clears = owner(caller) is Owner.TORCH and caller.f_code.co_name == "zero_grad"
        if clears and caller.f_locals.get("set_to_none"):
            # It looks only to see if there is anything to clear, so the trace holds either way.
            self._set_grad(_GRAD.__set__, tensor, None)
            return None
        self._tracer.tensors.note_grad_read(tensor)
        return func(tensor)

    def _set_grad(self, func: Any, tensor: Tensor, grad: Tensor | None) -> None:
        if not is_fake(tensor):
            self._tracer.tensors.note_grad_assigned(tensor, grad)
        func(tensor, grad)

    def _set_data(self, _: Any, tensor: Tensor, data: Tensor) -> None:
        with self._tracer.internal():
            self._tracer.values.assign_data(tensor, data)

    def _to_list(self, func: Any, tensor: Tensor) -> Any:
        if tensor.ndim == 0:
            return self._tracer.numbers.from_tensor(tensor)
        return [self._to_list(func, row) for row in tensor.detach().unbind()]

    def _to_bool(self, func: Any, tensor: Tensor) -> bool:
        if tensor.numel() != 1:
            return func(tensor)  # raises
        return self._tracer.numbers.from_tensor(tensor.detach().bool())

    def _deep_copy(self, _: Any, tensor: Tensor, memo: Any) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def _register_hook(self, func: Any, tensor: Tensor, hook: Any) -> Any:
        if not is_fake(tensor):
            lines = (describe(frame) for frame in stack() if owner(frame) in PROGRAM)
            self._tracer.tensors.touch(tensor).hooked_at = next(lines, None)
        return func(tensor, hook)

    def _step_into(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a Python function of torch with this mode on, to see the calls that it makes."""
        scope = func.__globals__ | {"has_torch_function": lambda _: False}
        inner = types.FunctionType(func.__code__, scope, func.__name__, func.__defaults__)
        with self:
            return inner(*args, **kwargs)

    def _embedding(self, func: Any, indices: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if options["sparse"] and weight.requires_grad and torch.is_grad_enabled():
            return self._tracer.sparse.embedding(indices, weight, options)
        return func(indices, weight, **options)

    def _pack(self, *args: Any, **kwargs: Any) -> None:
        refuse(
            "The step packs a sequence, so its ops depend on the lengths in the batch.",
            "Run the RNN on the padded batch, and mask or gather its output by length.",
        )

    def _leave_torch(self, *args: Any, **kwargs: Any) -> None:
        refuse(
            "The step converts a tensor to an array outside torch, which a graph cannot follow.",
            "Convert it in an amppass.host function, or return it and convert it after the call.",
        )


def _is_python(func: Any) -> bool:
    return isinstance(func, types.FunctionType)
