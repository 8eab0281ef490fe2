"""Indexing a tensor by values that change. Torch would read them, and hold the trace to them.

An array or a list of ints becomes a tensor. An int, or the start of a slice of known length,
becomes a symbolic size if it is a variable of its own. If it comes out of the graph or out of a
collection, the elements are gathered, since every symbol has traces of its own for 0 and 1.
"""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import torch
from torch import Tensor

from amppass import ir
from amppass._torch.autograd import history_of
from amppass.capture.base import Rules, running_line
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import View
from amppass.capture.rules.boxes import Boxes
from amppass.capture.rules.scalar_arguments import ScalarArguments, has_number
from amppass.capture.state import ContainerProxy
from amppass.capture.symbolic import Expr, Number, affine
from amppass.ir import aten


@dataclasses.dataclass
class _Gathered:
    """A result that is a view to the step, and a copy to autograd."""

    line: str
    base: Tensor
    result: Tensor
    histories: tuple[Any, Any]
    made_from: Any


class Indexing(Rule):
    def __init__(self, parts: Parts, operands: ScalarArguments) -> None:
        super().__init__(parts)
        self._operands, self._boxes = operands, Boxes(parts, operands)
        self._gathered: list[_Gathered] = []

    def register(self, rules: Rules) -> None:
        rules.functions |= dict.fromkeys((Tensor.__getitem__, Tensor.__setitem__), self._index)
        rules.functions |= dict.fromkeys((Tensor.narrow, torch.narrow), self._narrow)
        rules.functions |= dict.fromkeys((Tensor.select, torch.select), self._select)
        rules.functions[torch.arange] = self._arange

    def _index(self, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        if type(index) is ContainerProxy and isinstance(index, tuple):
            index.amppass_on_use()
        is_tuple = type(index) is tuple
        parts = [self._plain(part, tensor) for part in (index if is_tuple else [index])]
        if not has_number((*parts, *value)):
            if value:  # this is no box, in case one is on its way here
                self._boxes.finish()
            return func(tensor, tuple(parts) if is_tuple else parts[0], *value)
        widths = list(map(_dims_indexed, parts))
        widths = [
            tensor.ndim - sum(widths) if p is ... else n for p, n in zip(parts, widths, strict=True)
        ]
        if value and self._boxes.assign(tensor, parts, widths, *value):
            return None
        if not value and (whole := self._boxes.take(tensor, parts, widths)) is not None:
            return whole
        gathers: list[Any] = []
        for place, part in enumerate(parts):
            dim = sum(widths[:place])
            if dim < tensor.ndim and (positions := self._positions(part, tensor, dim)) is not None:
                gathers.append((*[slice(None)] * dim, positions))
                parts[place] = slice(None) if type(part) is slice else 0
        levels = [tensor]
        for gather in gathers:
            levels.append(levels[-1][gather] if value else self._view(levels[-1], gather))
        result = levels[-1]
        for place in reversed(range(len(parts))):
            if type(parts[place]) is Number:
                size = self._numbers.as_size(parts.pop(place), is_index=True)
                result = result.select(sum(widths[:place]), size)
        result = self._operands.call(func, (result, tuple(parts), *value), {})
        for gather in reversed(gathers) if value else ():
            written = levels.pop()
            levels[-1][gather] = written
        if gathers and not value:
            self._note(tensor, result)
        return result

    def _narrow(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("input", "dim", "start", "length"), args, strict=False)) | kwargs
        tensor, start = given["input"], self._as_number(given["start"])
        if type(start) is Number:
            dim, part = given["dim"] % tensor.ndim, slice(start, start + given["length"])
            if (positions := self._positions(part, tensor, dim)) is not None:
                return self._note(tensor, self._view(tensor, (*[slice(None)] * dim, positions)))
        return self._operands.call(func, args, kwargs)

    def _select(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("input", "dim", "index"), args, strict=False)) | kwargs
        tensor, index = given["input"], self._as_number(given["index"])
        if type(index) is not Number:
            return func(*args, **kwargs)
        before = [slice(None)] * range(tensor.ndim)[given["dim"]]
        return self._index(Tensor.__getitem__, tensor, (*before, index))

    def _arange(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """A range of known length that starts at a value of the graph."""
        ends: Any = (
            list(map(self._as_number, args)) if len(args) == 2 and "out" not in kwargs else [None]
        )
        if type(ends[0]) is Number and ends[0].expr.kind is int and not ends[0].expr.source:
            length = self._length(*ends)
            if length is not None and length >= 0:
                steps = func(length, **kwargs)
                return steps + self._operands.tensor(ends[0], steps.dtype, steps.device)
        return self._operands.call(func, args, kwargs)

    def _as_number(self, part: Any) -> Any:
        is_scalar = isinstance(part, Tensor) and part.ndim == 0
        is_integer = is_scalar and part.dtype in (torch.int64, torch.int32)
        return self._numbers.from_tensor(part) if is_integer else part

    def _plain(self, part: Any, tensor: Tensor) -> Any:
        if type(part) is slice:
            ends = (x.reshape(()) if _is_one_element(x) else x for x in (part.start, part.stop))
            start, stop = map(self._as_number, ends)
            return slice(start, stop, part.step)
        if type(part) is ContainerProxy:
            index = part.amppass_access.tensor()
        elif type(part) is list and has_number(part):
            index = self._operands.call(torch.tensor, [part], {})
        else:
            return self._as_number(part)
        if index.is_floating_point() and index.numel():
            raise IndexError("an index must hold integers or bools")
        is_mask = index.dtype in (torch.bool, torch.uint8)
        return index.to(tensor.device, index.dtype if is_mask else torch.int64)

    def _positions(self, part: Any, tensor: Tensor, dim: int) -> Tensor | None:
        """What to gather for this part of an index, or None to leave it to torch."""
        start = part.start if type(part) is slice else part
        if type(start) is not Number or not isinstance(start, numbers.Integral):
            return None
        source, size = start.expr.source, tensor.shape[dim]
        if (source and "[" not in source.path) or _line() in self._context.history.concrete:
            return None
        if type(part) is not slice:
            if source and not -size <= start < size:
                return None
            return self._operands.tensor(start, torch.int64, tensor.device).reshape(1)
        step = 1 if part.step is None else part.step
        length = self._length(start, part.stop) if type(step) is int and step > 0 else None
        if length is None or not 0 < length <= size or not self._is_inside(start, size - length):
            return None
        first = self._operands.tensor(start, torch.int64, tensor.device)
        # A guess that it is inside may be wrong, and must do no harm before it is found out.
        first = first.clamp(0, size - length)
        return first + torch.arange(0, length, step, device=tensor.device)

    def _length(self, start: Number, stop: Any) -> Any:
        """A plain or symbolic int, or None if the graph has a say in it."""
        if type(stop) is not Number:
            return None
        length = 0
        for term, factor in affine.added(self._terms(stop), self._terms(start), -1).items():
            if term is None:
                length += factor
            elif isinstance(term, Expr) and term.source:
                length += factor * self._numbers.as_size(Number(self._numbers, term))
            elif isinstance(term, tuple) and type(ir.val(term[0])) is torch.SymInt:
                length += factor * ir.val(term[0])
            else:
                return None
        return length

    def _terms(self, number: Number) -> affine.Terms:
        with self._context.paused():
            return affine.terms_of(number.expr, self._numbers.inputs)

    def _is_inside(self, start: Number, last: Any) -> bool:
        """Python cuts a slice short at the ends. Unless that is ruled out, it is a branch."""
        numbers = self._numbers
        known = affine.bounds(self._terms(start))
        if known and known[0] >= 0 and known[1] <= last:
            return True
        return numbers.apply(min, start, numbers.of_size(last) - start) >= 0

    def _view(self, base: Tensor, gather: tuple[Any, ...]) -> Tensor:
        """Gather, with the result following the base's writes and the base the result's."""
        values, result = self._values, base[gather]
        with self._context.internal():
            indices = [*[None] * (len(gather) - 1), values.read(gather[-1])]
            node = values.read(result)
            values.view(base, View(aten.index.Tensor, (indices,), {}), result)
            values.alias(result).node = node  # the one that knows its line and its precision
        return result

    def _note(self, base: Tensor, result: Tensor) -> Tensor:
        with self._context.paused():
            histories = history_of(base), history_of(result)
            made_from = self._values.alias(result).made_from
        self._gathered.append(_Gathered(_line(), base, result, histories, made_from))
        return result

    def finish(self) -> None:
        """Start over where autograd would have had to follow a write through such a view."""
        self._boxes.finish()
        lines = set()
        for each in self._gathered:
            is_read_again = self._values.alias(each.result).made_from is not each.made_from
            is_stale = is_read_again and history_of(each.base) is not each.histories[0]
            if is_stale or history_of(each.result) is not each.histories[1]:
                lines.add(each.line)
        if lines:
            self._context.history.restart_without(*lines)


def _line() -> str:
    return f"an index at {running_line()}"


def _is_one_element(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.numel() == 1


def _dims_indexed(part: Any) -> int:
    if part is None or part is ... or type(part) is bool:
        return 0
    return part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1
