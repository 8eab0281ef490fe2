"""Keeps the logits on one list of rows, so that they can still be computed in chunks.

An accuracy may read other rows than the loss does. A gather from one list to the other would need
the logits whole, so all the work on them takes the rows of their matmul.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.logits import Region, logits_in, slice_at
from amppass.passes.analysis.row_slices import Slice
from amppass.passes.rows.sets import ALL, RowSet, Spread, atom_of


def rows_of_logits(program: Program, rows_of: Callable[[fx.Node], RowSet]) -> dict[fx.Node, RowSet]:
    """For each op on logits whose ops differ in their rows: those that it is to take."""
    found: dict[fx.Node, RowSet] = {}
    for matmul, region in logits_in(program):
        joint = {op: _behind(rows_of(matmul), slices) for op, slices in _ops_in(region)}
        if ALL in joint.values():
            joint = dict.fromkeys(joint, ALL)
        if any(rows != rows_of(op) for op, rows in joint.items()):
            found |= joint
    return found


def _behind(rows: RowSet, slices: tuple[Slice, ...]) -> RowSet:
    """All rows, unless each slice keeps every one of these."""
    for each in slices:
        atom = atom_of(rows)
        rows = atom.base if isinstance(atom, Spread) and atom.slice == each else ALL
    return rows


def _ops_in(region: Region) -> Iterator[tuple[fx.Node, tuple[Slice, ...]]]:
    """Each comes with the slices that lie between the matmul and the rows that it counts."""

    def made_as_wide(node: fx.Node) -> list[fx.Node]:
        """Such as the derivative of a gather, which does not depend on the logits."""
        operands = (x for x in value_inputs(node) if x not in region.wide and ir.dtype_of(x))
        shape = str(ir.val(node).shape) if ir.dtype_of(node) else None
        return [x for x in operands if x.op == "call_function" and str(ir.val(x).shape) == shape]

    for node, frame in (*region.wide.items(), *((each.node, each.frame) for each in region.exits)):
        sliced = node.target is aten.slice_backward.default and slice_at(
            node, frame.placement, True
        )
        if ir.op_behind(node).target is not ir.overflow_check:
            yield ir.op_behind(node), (*frame.slices, sliced.slice) if sliced else frame.slices
        if node in region.wide and not ir.is_heavy(node):
            others = ir.reachable(made_as_wide(node), made_as_wide)
            yield from ((each, frame.slices) for each in others if not ir.is_heavy(each))
