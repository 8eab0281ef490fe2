"""Rewrites the matmuls that `choose_fp8` has marked.

1. Each row of the left operand and each column of the right one gets a power of two as its scale,
   from its own largest element in this call. Inductor computes both in the kernel that makes the
   operand. Matmuls that read a tensor along the same dimension share its conversion.
2. An operand is converted from fp32, so it is rounded once and a weight needs no 16-bit copy.
3. The loss scale passes through those scales, and so does an infinity.
4. The forward uses fast accumulation and the two gradients do not, as in torchao's rowwise recipe.

    y = mm(x, t(w))      ->      a = fp8_scale(x); b = fp8_scale(w)
                                 y = scaled_mm(to_fp8(x, a), t(to_fp8(w, b)), a, t(b))
"""

from __future__ import annotations

from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program, aten


def multiply_in_fp8(program: Program) -> None:
    emit, converted = program.emit, dict[Any, tuple[fx.Node, fx.Node]]()

    def by_rows(matrix: fx.Node) -> tuple[fx.Node, fx.Node]:
        if (key := _identity(matrix)) not in converted:
            matrix = _before_narrowing(program, matrix)
            scales = emit(ir.fp8_scale, matrix)
            converted[key] = emit(ir.to_fp8, matrix, scales), scales
        return converted[key]

    for node in filter(is_marked, program.nodes):
        given: Any = node.args
        with program.before(node):
            left, left_scales = by_rows(given[0])
            right, scales = (
                emit(aten.t.default, x) for x in by_rows(emit(aten.t.default, given[1]))
            )
            product = emit(ir.scaled_mm, left, right, left_scales, scales, fast=is_fast(node))
            dtype = ir.dtype_of(node)
            result = product if dtype == ir.dtype_of(product) else emit(ir.cast, product, dtype)
        product.meta = node.meta | {"val": ir.val(product), "precision": "it is a large matmul"}
        program.hand_over(node, result)
    program.remove_dead_code()


def is_marked(node: fx.Node) -> bool:
    """In fp16, `insert_casts` may have had a reason of its own to keep one in fp32."""
    said = ir.notes(node)
    return said.fp8 and node.target is aten.mm.default and (said.narrowed or not said.precision)


def is_fast(node: fx.Node) -> bool:
    """A checkpoint's second forward must give what its first gave."""
    return ir.notes(node).phase == "forward" or ir.notes(node).recomputed


def _before_narrowing(program: Program, node: Any) -> fx.Node:
    if node.target is ir.cast and ir.dtype_of(node) in ir.HALF_DTYPES:
        return node.args[0]
    if ir.is_view(node) and (base := _before_narrowing(program, node.args[0])) is not node.args[0]:
        return program.emit(node.target, base, *node.args[1:])
    return node


def _identity(node: Any) -> Any:
    """Equal for equal views of one tensor."""
    if not ir.is_view(node):
        return node
    below = _identity(node.args[0])
    if node.target is aten.t.default and isinstance(below, tuple) and below[0] is node.target:
        return below[1]
    return node.target, below, repr(node.args[1:])
