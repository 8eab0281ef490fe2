"""Brings the operands of the ops marked `scaled` into the range of fp16, by powers of two.

1. Each factor is worked out on the device in every call, so it follows a value that grows or
   shrinks. Multiplying by it is exact, and the result is divided by it in fp32.
2. Both operands of a product get a norm of about 2**7. No element of the result can then overflow.
3. A bias and its gradient are computed beside the op, in fp32.
4. An attention is linear in nothing but the gradient that its backward takes, so that is scaled.

    y = mm(x, w)      ->      a = range_factor(x); b = range_factor(w); y = mm(x * a, w * b) / a / b
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.ir.addends import WITHOUT_ADDEND, split_off_addend

# The norms, as exponents. Nothing bounds what an attention makes of a gradient, so it gets room.
PRODUCT_NORM, ATTENTION_NORM = 7, 4


def can_be_scaled(node: fx.Node) -> bool:
    is_product = ir.packet(node) in ir.MATMULS - {aten.addbmm} | ir.CONVOLUTIONS
    return is_product or node.target in (ir.attention_backward, ir.grouped_mm)


def scale_operands(program: Program) -> None:
    marked = [n for n in program.nodes if ir.notes(n).scaled and not ir.notes(n).keep_fp32]
    for node in (node for node in marked if ir.dtype_of(node.args[0]) == torch.float32):
        op = ir.packet(node)
        if op in WITHOUT_ADDEND or (op is aten.convolution and node.args[2] is not None):
            node, _ = split_off_addend(program, node)
        if op is aten.convolution_backward:
            _split_off_bias_gradient(program, node)
            _scale(program, node, {0: (0, 2), 1: (0, 1)}, PRODUCT_NORM)
        elif node.target is ir.attention_backward:
            _scale(program, node, dict.fromkeys(range(3), (0,)), ATTENTION_NORM)
        elif can_be_scaled(node):
            _scale(program, node, {None: (0, 1)}, PRODUCT_NORM)
    if marked:
        program.remove_dead_code()


def _scale(program: Program, node: Any, operands: dict[Any, tuple[int, ...]], norm: int) -> None:
    """`operands` has, for each result, the places of the operands that it is linear in."""
    results = {None: node} if None in operands else {item.args[1]: item for item in node.users}
    factors = {}
    with program.before(node):
        for place in sorted({place for index in results for place in operands[index]}):
            factors[place] = program.emit(ir.range_factor, node.args[place], norm)
            node.update_arg(place, program.emit(aten.mul.Tensor, node.args[place], factors[place]))
    for index, result in results.items():
        with program.after(result):
            true = result
            for place in operands[index]:
                true = program.replace_uses(true, aten.div.Tensor, true, factors[place])
        ir.notes(true).value_id, ir.notes(result).value_id = ir.notes(result).value_id, ""


def _split_off_bias_gradient(program: Program, node: Any) -> None:
    gradient: fx.Node = node.args[0]
    for item in [item for item in node.users if item.args[1] == 2]:
        with program.before(item):
            others = [dim for dim in range(ir.val(gradient).ndim) if dim != 1]
            program.hand_over(item, program.emit(aten.sum.dim_IntList, gradient, others))
        program.graph.erase_node(item)
    node.update_arg(len(node.args) - 1, [*node.args[-1][:2], False])
    program.retype(node)
