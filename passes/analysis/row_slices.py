"""The slices that take some of the rows, as a shift of the logits or a class token does."""

from __future__ import annotations

import itertools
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
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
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


class Cut(NamedTuple):
    """One tensor is a part of another, between these bounds in one dimension."""

    whole: Tensor
    part: Tensor
    dim: int
    bounds: tuple[Any, Any, Any]

    def for_part(self, part: Placement) -> Sliced | None:
        """From the rows of the part. If that has just one of the dimension, its axis comes last."""
        is_dropped, dim = self.part.ndim < self.whole.ndim, self.dim
        whole = [axis._replace(dim=axis.dim + (is_dropped and axis.dim >= dim)) for axis in part]
        place = next((place for place, axis in enumerate(whole) if axis.dim == dim), len(whole))
        whole[place : place + 1] = along(self.whole.shape, [dim])
        found = self.for_whole(tuple(whole))
        return found if found and found.part == part else None

    def for_whole(self, whole: Placement) -> Sliced | None:
        """From the rows of the whole. None unless the dimension is one of their axes."""
        is_dropped, dim = self.part.ndim < self.whole.ndim, self.dim
        if not (own := along(self.whole.shape, [dim])) or own[0] not in whole:
            return None
        place, kept = whole.index(own[0]), formula(1 if is_dropped else self.part.shape[dim])
        if kept in (0, own[0].length):
            return None
        part = [axis._replace(dim=axis.dim - (is_dropped and axis.dim > dim)) for axis in whole]
        part[place : place + 1] = [] if is_dropped else along(self.part.shape, [dim])
        block = row_count(whole[:place]), own[0].length, row_count(whole[place + 1 :])
        return Sliced(Slice(block, self.bounds, kept), whole, tuple(part))


def cut_at(node: fx.Node) -> Cut | None:
    """For a slice, a select or their derivatives."""
    if node.target not in (*TAKES, *SPREADS):
        return None
    given: Any = fx.map_arg(arguments(node), ir.val)
    whole, part = (ir.val(node.args[0]), ir.val(node))[:: 1 if node.target in TAKES else -1]
    if _torch.depends_on_data([whole.shape, part.shape, *fx.map_arg(node.args[1:], ir.val)]):
        return None
    dim = given["dim"] % whole.ndim
    if "index" in given:
        start = formula(given["index"])
        start += formula(whole.shape[dim]) if start.is_negative else 0
        bounds = start, start + 1, formula(1)
        return Cut(whole, part, dim, bounds) if start.is_nonnegative else None
    end = _END if given["end"] is None else given["end"]
    return Cut(
        whole, part, dim, (formula(given["start"] or 0), formula(end), formula(given["step"]))
    )


def cuts_in(node: Any) -> list[Cut]:
    """For each result of a split, or each operand of a `cat`."""
    if node.target in SPLITS:
        whole, parts = ir.val(node.args[0]), ir.val(node)
    elif node.target is aten.cat.default:
        whole, parts = ir.val(node), list(map(ir.val, node.args[0]))
    else:
        return []
    if any(x.ndim != whole.ndim or _torch.depends_on_data(x.shape) for x in parts):
        return []
    dim = arguments(node)["dim"] % whole.ndim
    ends = itertools.accumulate((formula(x.shape[dim]) for x in parts), initial=formula(0))
    pairs = zip(parts, itertools.pairwise(ends), strict=True)
    return [Cut(whole, part, dim, (*bounds, formula(1))) for part, bounds in pairs]
