"""Chooses the dtype in which a value is stored between kernels.

1. The backward reads a value's 16-bit copy where it can, so that no fp32 copy is stored. That copy
   exists anyway, as the operand of a matmul or a convolution. Two readers can do with it: the sum
   that makes a bias's gradient from the very values that make its weight's, and ReLU's derivative,
   which needs only a sign, and then lets go of what the ReLU was computed from.
2. A dropout mask is stored as bools. Inductor would keep the random numbers, four times as large.

    sum(g), mm(cast(g, f16), x)      ->      h = cast(g, f16); sum(cast(h, f32)), mm(h, x)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten


def read_narrow_copies(program: Program) -> None:
    copies = {
        node.args[0]: node
        for node in (*program.find(ir.cast), *program.find(_torch.rounded))
        if node.args[1] in ir.HALF_DTYPES and _is_operand(node)
    }
    readers = [
        (node, 1) for node in program.find(aten.threshold_backward.default) if not node.args[2]
    ]
    # A bias's sum belongs to the derivative of an op that has been narrowed.
    narrowed = {ir.notes(node).forward_op for node in program.nodes if ir.notes(node).narrowed}
    sums = program.find(aten.sum.dim_IntList)
    readers += [(node, 0) for node in sums if ir.notes(node).forward_op in narrowed - {None}]
    for reader, position in readers:
        views: list[fx.Node] = []
        value: Any = reader.args[position]
        while value not in copies and ir.is_view(value) and ir.dtype_of(value.args[0]):
            views.append(value)
            value = value.args[0]
        copy = copies.get(value)
        if not copy or copy > reader or ir.dtype_of(value) != torch.float32:
            continue
        with program.before(reader):
            copy = program.convert(copy, dtype=torch.float32)
            for view in reversed(views):
                copy = program.emit(view.target, copy, *view.args[1:])
        reader.update_arg(position, copy)
    program.remove_dead_code()


def _is_operand(node: fx.Node) -> bool:
    copies = (aten.clone, aten.cat)  # into another layout, or with padding
    on_the_way = (user for user in node.users if ir.is_view(user) or ir.packet(user) in copies)
    return any(map(ir.is_heavy, node.users)) or any(map(_is_operand, on_the_way))


def store_masks_as_bools(program: Program) -> None:
    # On a GPU, Inductor makes ATen's draw inside the loop that reads it.
    on_cpu = (draw for draw in program.find(aten.bernoulli.p) if ir.val(draw).is_cpu)
    for draw in (*program.find(ir.bernoulli), *on_cpu):
        with program.after(draw):
            users = set(draw.users)
            mask = program.emit(_torch.materialized, program.convert(draw, dtype=torch.bool))
            stored = program.convert(mask, dtype=ir.dtype_of(draw))
        draw.replace_all_uses_with(stored, users.__contains__)
    for dropout in program.find(aten.native_dropout.default):
        for mask in (item for item in list(dropout.users) if item.args[1] == 1):
            with program.after(mask):
                program.replace_uses(mask, _torch.materialized, mask)
