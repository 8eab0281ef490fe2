"""The slices that take some of the rows, as a shift of the logits or a class token does."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.passes.analysis.placements import (
    Placement,
    along,
    formula,
    product,
    reshape,
    row_count,
    sizes_from,
)

TAKES = (aten.slice.Tensor, aten.select.int)
# Their derivatives, which put zeros around the rows.
SPREADS = (aten.slice_backward.default, aten.select_backward.default)
_END = 2**63 - 1


class Slice(NamedTuple):
    """It sees the rows as a block of `outer * length * inner`, and keeps some of the middle."""

    block: tuple[Any, Any, Any]
    bounds: tuple[Any, Any, Any]
    kept: Any

    @property
    def count(self) -> Any:
        return product([self.block[0], self.kept, self.block[2]])

    def take(self, program: Program, rows: fx.Node) -> fx.Node:
        """Of a tensor that has all rows in its first dimension."""
        features = list(map(formula, ir.val(rows).shape[1:]))
        block = reshape(program, rows, [*self.block, *features])
        part = program.emit(aten.slice.Tensor, block, 1, *sizes_from(program, self.bounds))
        return reshape(program, part, [self.count, *features])

    def spread(self, program: Program, rows: fx.Node) -> fx.Node:
        """Undoes `take`, with zeros in the other rows."""
        features, (outer, _, inner) = list(map(formula, ir.val(rows).shape[1:])), self.block
        part = reshape(program, rows, [outer, self.kept, inner, *features])
        shape, bounds = (sizes_from(program, x) for x in ([*self.block, *features], self.bounds))
        block = program.emit(aten.slice_backward.default, part, shape, 1, *bounds)
        return reshape(program, block, [product(self.block), *features])

    def taken(self, program: Program, device: torch.device) -> fx.Node:
        """For each row, whether the slice keeps it."""
        shape = sizes_from(program, [self.count])
        return self.spread(
            program, program.emit(aten.ones.default, shape, dtype=torch.bool, device=device)
        )


class Sliced(NamedTuple):
    """A node that slices rows, with the placements of the larger tensor and the smaller one."""

    slice: Slice
    whole: Placement
    part: Placement


def whole_and_part(node: fx.Node) -> tuple[Tensor, Tensor, int]:
    """The two tensors of a slice or its derivative, and the dimension in which they differ."""
    values = ir.val(node.args[0]), ir.val(node)
    whole, part = values if node.target in TAKES else values[::-1]
    return whole, part, arguments(node)["dim"] % whole.ndim


def sliced_to(node: fx.Node, part: Placement) -> Sliced | None:
    """From the rows of the smaller tensor. If it has just one of the dimension, that comes last."""
    larger, smaller, dim = whole_and_part(node)
    is_dropped = smaller.ndim < larger.ndim
    whole = [axis._replace(dim=axis.dim + (is_dropped and axis.dim >= dim)) for axis in part]
    places = [place for place, axis in enumerate(whole) if axis.dim == dim] or [len(whole)]
    whole[places[0] : places[0] + 1] = along(larger.shape, [dim])
    found = sliced_from(node, tuple(whole))
    return found if found and found.part == part else None


def sliced_from(node: fx.Node, whole: Placement) -> Sliced | None:
    """From the rows of the larger tensor. None unless the dimension is one of their axes."""
    larger, smaller, dim = whole_and_part(node)
    own = along(larger.shape, [dim])
    if not own or own[0] not in whole or _torch.depends_on_data((*larger.shape, *smaller.shape)):
        return None
    place, is_dropped = whole.index(own[0]), smaller.ndim < larger.ndim
    kept = formula(1 if is_dropped else smaller.shape[dim])
    if kept in (0, own[0].length):
        return None
    part = [axis._replace(dim=axis.dim - (is_dropped and axis.dim > dim)) for axis in whole]
    part[place : place + 1] = [] if is_dropped else along(smaller.shape, [dim])
    block = row_count(whole[:place]), own[0].length, row_count(whole[place + 1 :])
    return Sliced(Slice(block, _bounds(node, own[0].length), kept), whole, tuple(part))


def _bounds(node: fx.Node, length: Any) -> tuple[Any, Any, Any]:
    given: Any = fx.map_arg(arguments(node), ir.val)
    if "index" in given:
        start = formula(given["index"])
        start = start + length if start.is_negative else start
        return start, start + 1, formula(1)
    end = _END if given["end"] is None else given["end"]
    return formula(given["start"] or 0), formula(end), formula(given["step"])
