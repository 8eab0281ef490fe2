"""The state of a tensor that no ATen op can change: `.grad`, `.data`, hooks and its size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Owner, Rules, innermost_line, owner, stack
from amppass.capture.parts import Rule
from amppass.capture.recording import is_fake

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_OBSERVER = _torch.schema(torch.ops.aten.fused_moving_avg_obs_fake_quant.default)
_OBSERVING = [argument.name for argument in _OBSERVER.arguments[1:]]


class TensorState(Rule):
    def register(self, rules: Rules) -> None:
        rules.functions |= {
            _GRAD.__get__: self._get_grad,
            _GRAD.__set__: self._set_grad,
            _GRAD.__delete__: lambda _, tensor: self._set_grad(_GRAD.__set__, tensor, None),
            _DATA.__set__: self._set_data,
            Tensor.resize_: self._resize,
            Tensor.resize_as_: lambda _, x, like: self._resize(Tensor.resize_, x, like.shape),
            torch.fused_moving_avg_obs_fake_quant: self._observe,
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
            is_frozen = not (is_fake(tensor) or tensor.requires_grad)
            is_alike = (tensor.shape, tensor.device) == (data.shape, data.device)
            if is_frozen and is_alike and tensor.dtype != data.dtype:  # as a quantized layer's bias
                self._tensors.replaced[id(tensor)] = tensor, data
            else:
                self._values.assign_data(tensor, data)

    def _resize(self, func: Any, tensor: Tensor, *size: Any, **options: Any) -> Tensor:
        """A buffer may take its size from the first batch. It keeps its first elements."""
        real = next((x for x, fake in self._tensors.replaced.values() if fake is tensor), tensor)
        source = self._values.alias(tensor).buffer.source
        if tensor.requires_grad or options or (is_fake(real) and not source):
            return func(tensor, *size, **options)
        new = tensor.new_zeros(*size)
        if new.shape == tensor.shape:
            return tensor
        if source and is_fake(real):  # it stands in for a tensor whose size changes, or is a view
            if source.path not in self._context.history.concrete:
                self._context.history.restart_without(source.path)
            return func(tensor, *size)
        kept = min(new.numel(), tensor.numel())
        new.view(-1)[:kept] = tensor.reshape(-1)[:kept]
        self._tensors.replaced[id(real)] = real, new
        return new

    def _observe(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """By channel, its kernel sizes an observer's empty statistics, and its fake kernel not."""
        given = dict(zip(_OBSERVING, args, strict=False)) | kwargs
        if given.get("per_row_fake_quant") and not given["running_min"].numel():
            for name in ("running_min", "running_max", "scale", "zero_point"):
                given[name] = self._resize(Tensor.resize_, given[name], x.shape[given["ch_axis"]])
            given["running_min"].fill_(torch.inf)
            given["running_max"].fill_(-torch.inf)
        return func(x, **given)

    def _register_hook(self, func: Any, tensor: Tensor, hook: Any) -> Any:
        if not is_fake(tensor):
            self._tensors.touch(tensor).hooked_at = innermost_line()
        return func(tensor, hook)
