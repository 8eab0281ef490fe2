"""Measures each fp8 matmul on the operands that it gets, and moves the bad ones back to 16 bits.

The rest of an audit runs without fp8, whose ordinary error would hide all that it looks for.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from amppass import ir
from amppass.audit.graphs import GradientGraph
from amppass.ir import Repair
from amppass.passes.multiply_in_fp8 import is_fast, is_marked

# Rounding both operands to three bits gives a product about this relative error. An outlier that
# flushes the rest of its row, or terms that cancel, give more.
EXPECTED_ERROR, TOLERATED = 0.038, 3
CAUSE = f"its error in fp8 is over {TOLERATED} times what fp8 should cost"


def errors_in_fp8(graph: GradientGraph, inputs: Sequence[Any]) -> dict[fx.Node, float]:
    """The graph is one whose matmuls are marked, and still run in the step's dtype."""
    marked = set(filter(is_marked, graph.program.nodes))
    readers = collections.Counter(operand for node in marked for operand in node.args)
    operands, errors = dict[Any, Tensor](), {}

    def visit(node: fx.Node, value: Any) -> Any:
        if node in readers:
            operands[node] = value
        if node in marked:
            exact = value.float()
            left, right = (operands[each] for each in node.args)
            distance = (_in_fp8(left, right, is_fast(node)) - exact).double().norm()
            errors[node] = (distance / exact.double().norm()).nan_to_num(0, 0).item()
            readers.subtract(node.args)
            for each in (each for each in set(node.args) if not readers[each]):
                del operands[each]
        return value

    if marked:
        graph.run(inputs, visit)
    return errors


def _in_fp8(left: Tensor, right: Tensor, fast: bool) -> Tensor:
    rows, columns = ir.fp8_scale(left), ir.fp8_scale(right.T)
    left, right = ir.to_fp8(left, rows), ir.to_fp8(right.T, columns).T
    return ir.scaled_mm(left, right, rows, columns.T, fast=fast)


def repairs_for(errors: dict[fx.Node, float]) -> list[Repair]:
    worst: dict[str, fx.Node] = {}
    for node in sorted(errors, key=errors.__getitem__):
        if errors[node] > TOLERATED * EXPECTED_ERROR:
            worst[ir.target_of(node)] = node
    # The error is measured against the dtype that the matmul goes back to.
    return [
        Repair("leave_fp8", (target,), CAUSE, ir.line_of(node), errors[node], 0.0)
        for target, node in worst.items()
    ]
