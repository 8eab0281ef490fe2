"""The rows that a slice, an index or a mask lets through."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.passes.analysis.placements import Placement, along, formula
from amppass.passes.analysis.row_ops import NLL, NLL_BACKWARD
from amppass.passes.analysis.row_slices import Sliced, cut_at, cuts_in
from amppass.passes.rows.known import Known
from amppass.passes.rows.sets import ALL, Differs, Indexed, Rows, RowSet, Spread, only, union

# Picking rows copies them, which pays only if a slice by itself leaves out enough.
MAX_SHARE = 0.5
# One of fewer is more likely to be the queries among queries, keys and values than a token.
MIN_TOKENS = 4
PRODUCTS = (aten.mul, aten.logical_and, aten.bitwise_and)
_NEGATIONS = (aten.logical_not, aten.bitwise_not)
_UNSHAPED = (aten.reshape, aten.unsqueeze, aten.squeeze, aten.clone)
_COPIES = (aten._to_copy, aten.clone, aten.expand, ir.cast.overloadpacket)


def slice_of_rows(node: fx.Node, part: Placement) -> Sliced | None:
    """If the node slices the rows of its smaller tensor, and not their features."""
    if not (cut := cut_at(node)) or not (found := cut.for_part(part)):
        return None
    is_token = cut.dim < cut.whole.ndim - 1 and symbols.hint(cut.whole.shape[cut.dim]) >= MIN_TOKENS
    return found if len(found.whole) == len(part) or (is_token and len(part) < 2) else None


def rows_of_slice(node: fx.Node) -> Rows | None:
    """In its larger tensor, if nothing is known of the rows of the smaller one."""
    if not (cut := cut_at(node)) or cut.dim == cut.whole.ndim - 1:
        return None
    if symbols.hint(cut.part.numel()) > MAX_SHARE * symbols.hint(cut.whole.numel()):
        return None
    dims = [*(each for each in range(cut.whole.ndim - 1) if each != cut.dim), cut.dim]
    found = cut.for_whole(along(cut.whole.shape, dims))
    return found and Rows(found.whole, only(Spread(ALL, found.slice)))


def rows_of_parts(node: fx.Node, parts: Mapping[int, Rows]) -> Rows | None:
    """In the whole tensor of a split or a `cat`, from the rows of some of its parts."""
    cuts, sets, whole = cuts_in(node), [], None
    for index, rows in parts.items() if cuts else ():
        if rows.set != ALL and (found := cuts[index].for_part(rows.placement)):
            whole = whole or (found.whole if len(found.whole) == len(found.part) else None)
    for index, rows in parts.items() if whole else ():
        if not (found := cuts[index].for_whole(whole or ())):
            return None
        sets.append(only(Spread(rows.set if rows.placement == found.part else ALL, found.slice)))
    return Rows(whole, functools.reduce(union, sets)) if whole else None


class Picks:
    """The rows that the batch decides. With no `known` values, there are none."""

    def __init__(self, program: Program, known: Known | None) -> None:
        self._known = known
        forward = (node for node in program.nodes if ir.notes(node).phase == "forward")
        shapes = (ir.val(node).shape for node in forward if ir.packet(node) in ir.MATMULS)
        self._most_rows = max((symbols.hint(math.prod(each[:-1])) for each in shapes), default=0)

    def indexed(self, tensor: Any, indices: Any) -> Rows | None:
        if not self._known or not all(each in self._known for each in indices):
            return None
        shape, values = ir.val(tensor).shape, map(ir.val, indices)
        count = sum(x.ndim if x.dtype in (torch.bool, torch.uint8) else 1 for x in values)
        placement = along(shape, range(count)) if count < len(shape) else ()
        if not placement or _torch.depends_on_data(shape):
            return None
        first = tuple(self._known.first[each] for each in indices)
        return Rows(placement, only(Indexed(first, tuple(map(formula, shape[:count])))))

    def labelled(self, node: fx.Node) -> tuple[fx.Node, Rows] | None:
        """For a loss or its derivative: its labels, and the rows that it does not ignore."""
        if node.target not in NLL | NLL_BACKWARD or not self._known:
            return None
        labels, ignored = arguments(node)["target"], arguments(node)["ignore_index"]
        if labels not in self._known.varying or isinstance(ignored, fx.Node):
            return None
        shape, given = ir.val(labels).shape, labels
        if ir.notes(labels).is_made_safe:  # a mask of the user's comes from the labels as given
            given = labels.args[2]
        return labels, Rows(along(shape, range(len(shape))), self._differing(given, ignored))

    def masked(self, node: fx.Node, mask: Any, unless: int = 0) -> Rows | None:
        """The rows of an elementwise op's result in which this operand is not `unless`."""
        if not self._known or mask not in self._known.varying:
            return None
        while ir.packet(mask) in _COPIES and _keeps_numbers(mask):
            mask = mask.args[0]
        shape, own = ir.val(node).shape, ir.val(mask).shape
        if _torch.depends_on_data(shape):
            return None
        placement = along([*[1] * (len(shape) - len(own)), *own], range(len(shape)))
        # With more dimensions than a loss for each token has, the last one holds features.
        if not placement or (len(shape) > 2 and placement[-1].dim == len(shape) - 1):
            return None
        # So it does in a mask that is larger than any matmul has rows, such as a one-hot label.
        if symbols.hint(math.prod(own)) > self._most_rows:
            return None
        return Rows(placement, self._differing(mask, unless))

    def _differing(self, node: Any, number: int) -> RowSet:
        """`labels != -100` gives the same set as the labels do, so that the two share a list."""
        assert self._known
        while True:
            op, is_test = ir.packet(node), node.target in (aten.ne.Scalar, aten.eq.Scalar)
            if op in _UNSHAPED or (op is aten._to_copy and _keeps_numbers(node)):
                node = node.args[0]
            elif op in _NEGATIONS and ir.dtype_of(node.args[0]) == torch.bool and number in (0, 1):
                node, number = node.args[0], 1 - number
            elif is_test and number == (op is aten.eq) and isinstance(node.args[1], int):
                node, number = node.args
            else:
                return only(Differs(self._known.first[node], number))

    def selected(self, node: fx.Node) -> list[tuple[Any, Rows | None]]:
        """For a `where` or a `masked_fill`: each of its two values, and the rows that take it."""
        if ir.packet(node) not in (aten.where, aten.masked_fill):
            return []
        if ir.packet(node) is aten.where:
            mask, chosen, other = node.args
        else:
            other, mask, chosen = node.args
        return [(chosen, self.masked(node, mask)), (other, self.masked(node, mask, unless=1))]


def _keeps_numbers(node: Any) -> bool:
    """Whether a small integer stays what it is, and nothing else becomes one."""
    before, after = ir.val(node.args[0]).dtype, ir.val(node).dtype
    is_widened = after in (torch.float32, torch.float64) and not before.is_floating_point
    return before == after or is_widened or before == torch.bool
