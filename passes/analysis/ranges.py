"""Finds the range of each value, going through the graph in order.

Ranges start from constants, from the dtypes of bool and integer tensors, and from bounded ops such
as softmax. The values of inputs, weights and buffers are unknown, and so are those of sizes that
change.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program
from amppass.ir.operands import is_plain_view
from amppass.passes.analysis import intervals as iv
from amppass.passes.analysis.intervals import UNKNOWN, Interval, Range
from amppass.passes.analysis.range_rules import RULES, RangedCall, size_range


class Ranges:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._single: dict[fx.Node, Range] = {}
        self._several: dict[fx.Node, list[Range]] = {}

    def of(self, arg: Any) -> Range:
        if isinstance(arg, fx.Node):
            return self._single.get(arg, UNKNOWN)
        return iv.number(float(arg)) if isinstance(arg, (int, float)) else UNKNOWN

    def derive(self, node: fx.Node) -> None:
        value = ir.val(node)
        if isinstance(value, torch.SymInt):
            self._single[node] = iv.rounded(size_range(value), iv.EPS)
        elif isinstance(found := self._apply_rule(node), list):
            self._several[node] = found
        elif isinstance(value, Tensor):
            self._single[node] = iv.stored_as(found, value.dtype)
        ir.note_carried(self._program, node, self._single.get(node))

    def confine(self, node: fx.Node, limits: Interval) -> None:
        self._single[node] = iv.make(Interval(*map(limits.nearest, self.of(node).bounds)))

    def _apply_rule(self, node: fx.Node) -> Range | list[Range]:
        if node.op == "get_attr":
            return _constant_range(self._program.constants[str(node.target)])
        if node.target is operator.getitem:
            index: Any = node.args[1]
            results = self._several.get(node.all_input_nodes[0], [])
            return results[index] if index < len(results) else UNKNOWN
        if any(getattr(ir.dtype_of(arg), "is_complex", False) for arg in node.all_input_nodes):
            return UNKNOWN
        if is_plain_view(node):
            return self.of(node.args[0])
        rule = RULES.get(ir.packet(node))
        return rule(RangedCall(node, self.of)) if rule else UNKNOWN


def _constant_range(constant: Any) -> Range:
    if not isinstance(constant, Tensor) or constant.is_complex() or constant.is_meta:
        return UNKNOWN
    values = constant.cpu().double()
    finite = values[values.isfinite()]
    if not finite.numel():
        return UNKNOWN
    bounds, reach = (
        Interval(x.min().item(), x.max().item()) for x in (values[~values.isnan()], finite)
    )
    found = iv.make(bounds, reach)
    return found if constant.dtype == torch.float32 else iv.rounded(found, iv.EPS)


def bounds_given(
    program: Program, nodes: set[fx.Node], limited: set[fx.Node], limit: float
) -> dict[fx.Node, Interval]:
    """The bounds of these nodes in a call in which no `limited` one is larger than `limit`."""
    ranges = Ranges(program)
    for node in sorted(nodes):
        ranges.derive(node)
        if node in limited:
            ranges.confine(node, Interval(-limit, limit))
    return {node: ranges.of(node).bounds for node in nodes}
