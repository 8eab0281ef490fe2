"""Pads the sizes of a 16-bit matmul for tensor cores, which need rows of whole 16-byte vectors.

1. A size is padded with zeros if it is the length of the rows of an operand or of the result.
2. An operand is padded once, under its transposes, so that the forward and the backward share it.
   Inductor fuses the padding into the kernel that narrows the operand.

    mm(x, t(w))      ->      mm(x, t(cat([w, zeros(7, k)])))[:, :50257]
"""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten

MULTIPLE = 8
# A smaller matmul takes less time than the launch that its padding may cost.
MIN_MULTIPLICATIONS = 2**28


def pad_matmuls(program: Program) -> None:
    @functools.cache
    def padded(node: Any, extras: tuple[int, ...]) -> fx.Node:
        if not any(extras):
            return node
        if node.target is aten.t.default:
            return program.emit(aten.t.default, padded(node.args[0], extras[::-1]))
        # Inductor writes the parts of a `cat` in place, even from a kernel that reduces.
        for dim in (dim for dim, extra in enumerate(extras) if extra):
            shape = [extras[dim] if d == dim else n for d, n in enumerate(ir.val(node).shape)]
            zeros = program.make(aten.zeros.default, node, shape)
            node = program.emit(aten.cat.default, [node, zeros], dim)
        return node

    for node in sorted((*program.find(aten.mm.default), *program.find(aten.addmm.default))):
        if not ir.val(node).is_cuda or ir.dtype_of(node) not in ir.HALF_DTYPES:
            continue
        given: Any = node.args
        *bias, a, b = given
        m, k, n = _extras(ir.val(a), ir.val(b))
        if not (m or k or n) or any(ir.val(x).shape != ir.val(node).shape[1:] for x in bias):
            continue
        with program.before(node):
            operands = [*(padded(x, (n,)) for x in bias), padded(a, (m, k)), padded(b, (k, n))]
            result = program.emit(node.target, *operands, **node.kwargs)
            new, old = ir.notes(result), ir.notes(node)  # a bias's gradient is found by these
            new.forward_op, new.narrowed = old.forward_op, old.narrowed
            for dim in (dim for dim, extra in enumerate((m, n)) if extra):
                result = program.emit(aten.slice.Tensor, result, dim, 0, ir.val(node).shape[dim])
        node.replace_all_uses_with(result)
    program.remove_dead_code()


def _extras(a: Any, b: Any) -> list[int]:
    """What to add to m, k and n."""
    sizes = (*a.shape, b.shape[1])
    if math.prod(map(symbols.hint, sizes)) < MIN_MULTIPLICATIONS:
        return [0, 0, 0]
    innermost = {symbols.dim_order(a)[-1], 1 + symbols.dim_order(b)[-1], 2}
    return [
        -size % MULTIPLE if index in innermost and type(size) is int else 0
        for index, size in enumerate(sizes)
    ]
