"""Finds the range of each value, and keeps in fp32 what is known not to fit in 16 bits.

1. Ranges start from constants, from the dtypes of bool and integer tensors, and from bounded ops
   such as softmax. The values of inputs, weights and buffers are unknown, and so are those of sizes
   that change.
2. A node with a known bound gets `meta["range"]`: a low and a high that hold every value but NaN.
   For a gradient, they hold the true value, without the loss scale.
3. A matmul, convolution or attention gets `meta["keep_fp32"]` if an operand or its result reaches
   beyond the dtype. `intervals.Range` says how reaching differs from a loose bound.
4. Left alone: attention masks and added matrices, which the cast pass protects, infinities, which
   every dtype can hold, and gradients, whose size is the loss scale's to choose.

    y = mm(sigmoid(x) * 1e6, w)      ->      the same, in fp32: an operand reaches 1e+06
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes import intervals as iv
from amppass.passes.flow import gradient_flow
from amppass.passes.intervals import UNKNOWN, Interval, Range
from amppass.passes.operands import is_plain_view, multiplicands
from amppass.passes.range_rules import RULES, Call, product_range, size_range


def find_ranges(program: Program, dtype: torch.dtype) -> None:
    ranges, info = _Ranges(program), torch.finfo(dtype)
    limit = info.max * (1 + info.eps / 4)  # anything less rounds to a finite number
    flow = gradient_flow(program)
    for node in program.graph.nodes:
        ranges.derive(node)
        if (bounds := ranges.of(node).bounds) != iv.EVERYTHING and ir.dtype_of(node):
            node.meta["range"] = tuple(bounds)
        if not ir.is_heavy(node):
            continue
        for name, value in _narrowed_values(node, ranges, flow):
            if abs(extreme := max(value.reach, key=abs)) >= limit:
                _keep(node, f"{name} reaches {extreme:.6g}, which does not fit in {dtype}")


def bounds_given(
    program: Program, nodes: set[fx.Node], limited: set[fx.Node], limit: float
) -> dict[fx.Node, Interval]:
    """The bounds of these nodes in a call in which no `limited` one is larger than `limit`."""
    ranges = _Ranges(program)
    for node in sorted(nodes):
        ranges.derive(node)
        if node in limited:
            ranges.confine(node, Interval(-limit, limit))
    return {node: ranges.of(node).bounds for node in nodes}


def _keep(node: fx.Node, reason: str) -> None:
    node.meta.setdefault("keep_fp32", reason)
    # The backward of an attention or an RNN takes its dtype from the forward.
    if forward := ir.forward_of(node):
        forward.meta.setdefault("keep_fp32", f"in its backward, {reason}")


def _narrowed_values(node: fx.Node, ranges: _Ranges, flow: set[fx.Node]) -> list[tuple[str, Range]]:
    """What the cast pass would hold in 16 bits for this op, short of gradients."""
    call = Call(node, ranges.of)
    operands = [arg for name, arg in call.args.items() if name != "mask" and ir.dtype_of(arg)]
    result = ranges.of(node)
    if ir.packet(node) in (aten.addmm, aten.baddbmm) and ir.val(node.args[0]).ndim > 1:
        operands, result = list(multiplicands(node)), product_range(call)
    values = [("an operand", ranges.of(arg)) for arg in operands if arg not in flow]
    return values if node in flow else [*values, ("its result", result)]


class _Ranges:
    def __init__(self, program: Program) -> None:
        self._constants = program.constants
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

    def confine(self, node: fx.Node, limits: Interval) -> None:
        self._single[node] = iv.make(Interval(*map(limits.nearest, self.of(node).bounds)))

    def _apply_rule(self, node: fx.Node) -> Range | list[Range]:
        if node.op == "get_attr":
            return _constant_range(self._constants[str(node.target)])
        if node.target is operator.getitem:
            index: Any = node.args[1]
            results = self._several.get(node.all_input_nodes[0], [])
            return results[index] if index < len(results) else UNKNOWN
        if any(getattr(ir.dtype_of(arg), "is_complex", False) for arg in node.all_input_nodes):
            return UNKNOWN
        if is_plain_view(node):
            return self.of(node.args[0])
        rule = RULES.get(ir.packet(node))
        return rule(Call(node, self.of)) if rule else UNKNOWN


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
