"""Keeps in fp32 the ops with a value that is known not to fit in 16 bits.

1. A node with a known bound gets the note `range`: a low and a high that hold every value but NaN.
   For a gradient, they hold the true value, without the loss scale.
2. A matmul, convolution or attention is kept in fp32 if an operand or its result reaches
   beyond the dtype. `intervals.Range` says how reaching differs from a loose bound.
3. Left alone: attention masks and added matrices, which the cast pass protects, infinities, which
   every dtype can hold, and gradients, whose size is the loss scale's to choose.

    y = mm(sigmoid(x) * 1e6, w)      ->      the same, in fp32: an operand reaches 1e+06
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.ir.operands import multiplicands
from amppass.passes.analysis import intervals as iv
from amppass.passes.analysis.gradient_flow import gradient_flow
from amppass.passes.analysis.intervals import Range
from amppass.passes.analysis.range_rules import RangedCall, product_range
from amppass.passes.analysis.ranges import Ranges


def keep_out_of_range_ops(program: Program, dtype: torch.dtype) -> None:
    ranges, info = Ranges(program), torch.finfo(dtype)
    limit = info.max * (1 + info.eps / 4)  # anything less rounds to a finite number
    flow = gradient_flow(program)
    for node in program.graph.nodes:
        ranges.derive(node)
        if (bounds := ranges.of(node).bounds) != iv.EVERYTHING and ir.dtype_of(node):
            ir.notes(node).range = bounds.low, bounds.high
        if not ir.is_heavy(node):
            continue
        for name, value in _narrowed_values(node, ranges, flow):
            if abs(extreme := max(value.reach, key=abs)) >= limit:
                _keep(node, f"{name} reaches {extreme:.6g}, which does not fit in {dtype}")


def _keep(node: fx.Node, reason: str) -> None:
    ir.notes(node).keep_in_fp32(reason)
    # The backward of an attention or an RNN takes its dtype from the forward.
    if forward := ir.forward_of(node):
        ir.notes(forward).keep_in_fp32(f"in its backward, {reason}")


def _narrowed_values(node: fx.Node, ranges: Ranges, flow: set[fx.Node]) -> list[tuple[str, Range]]:
    """What the cast pass would hold in 16 bits for this op, short of gradients."""
    call = RangedCall(node, ranges.of)
    operands = [arg for name, arg in call.args.items() if name != "mask" and ir.dtype_of(arg)]
    result = ranges.of(node)
    if ir.packet(node) in (aten.addmm, aten.baddbmm) and ir.val(node.args[0]).ndim > 1:
        operands, result = list(multiplicands(node)), product_range(call)
    values = [("an operand", ranges.of(arg)) for arg in operands if arg not in flow]
    return values if node in flow else [*values, ("its result", result)]
