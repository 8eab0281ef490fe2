"""Adds an embedding's gradient into the other gradient of a tied weight, row by row.

By itself it would be a second tensor as large as the vocabulary, and nearly all zeros.

    add(g, embedding_dense_backward(rows, ids))      ->      index_put(g, [ids], rows, accumulate)
"""

from __future__ import annotations

from typing import Any

from amppass import ir, symbols
from amppass.ir import Program, aten


def add_rows_in_place(program: Program) -> None:
    emit = program.emit
    for node in program.find(aten.embedding_dense_backward.default):
        arguments: Any = node.args
        rows, ids, _, padding, scales_by_frequency = arguments
        total = next(iter(node.users), node)
        others = [arg for arg in total.all_input_nodes if arg is not node]
        if len(node.users) != 1 or total.target is not aten.add.Tensor or total.kwargs:
            continue
        if scales_by_frequency or len(others) != 1 or not _is_like(others[0], node):
            continue
        with program.before(total, like=node):
            if padding >= 0:
                is_padding = emit(aten.unsqueeze.default, emit(aten.eq.Scalar, ids, padding), -1)
                rows = emit(aten.masked_fill.Scalar, rows, is_padding, 0)
            program.replace_uses(total, aten.index_put.default, others[0], [ids], rows, True)
    program.remove_dead_code()


def _is_like(node: Any, other: Any) -> bool:
    a, b = ir.val(node), ir.val(other)
    is_same = ir.dtype_of(node) == b.dtype and a.device == b.device
    return is_same and symbols.known_equal((*a.shape, *a.stride()), (*b.shape, *b.stride()))
