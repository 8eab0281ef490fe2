"""Calls that read the value of a tensor. Each gives a `Number`, a token or a branch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import Rules
from amppass.capture.parts import Rule
from amppass.capture.recording import refuse_value_read
from amppass.ir import aten


class ValueReads(Rule):
    def register(self, rules: Rules) -> None:
        numbers = self._numbers
        rules.functions |= {
            Tensor.item: lambda _, tensor: numbers.from_tensor(tensor),
            Tensor.tolist: self._to_list,
            Tensor.__bool__: self._to_bool,
            Tensor.is_nonzero: self._to_bool,
            torch.is_nonzero: self._to_bool,
            Tensor.__int__: lambda _, tensor: int(numbers.from_tensor(tensor.long())),
            Tensor.__format__: lambda _, tensor, spec: rules.strings.token(format, tensor, spec),
            Tensor.__repr__: lambda _, tensor, **__: rules.strings.token(repr, tensor),
        }
        rules.ops |= {
            aten._local_scalar_dense.default: self._read_value,
            aten.equal.default: self._equal,
            aten.allclose.default: self._allclose,
        }
        # From torch 2.16 on, a fake tensor's own version goes around the function mode.
        rules.patches[_torch.FakeTensor, "tolist"] = lambda _, tensor: Tensor.tolist(tensor)

    def _to_list(self, func: Any, tensor: Tensor) -> Any:
        if tensor.ndim == 0:
            return self._numbers.from_tensor(tensor)
        return [self._to_list(func, row) for row in tensor.detach().unbind()]

    def _to_bool(self, func: Any, tensor: Tensor) -> bool:
        if tensor.numel() != 1:
            return func(tensor)  # raises
        return self._numbers.from_tensor(tensor.detach().bool())

    def _read_value(self, tensor: Tensor) -> int:
        """C++ code wants a tensor's value, so the trace holds for that value alone."""
        if tensor.is_floating_point() or tensor.is_complex():
            refuse_value_read()
        with self._context.paused():
            value = self._parts.branches.assume(self._values.read(tensor))
        return bool(value) if tensor.dtype == torch.bool else value

    def _equal(self, a: Tensor, b: Tensor) -> bool:
        return a.shape == b.shape and bool(self._read_value((a == b).all()))

    def _allclose(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self._read_value(torch.isclose(*args, **kwargs).all()))
