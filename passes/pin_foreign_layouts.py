"""Gives code that is not torch's own the strides that its operands had in the trace.

A custom op may read its operand as flat memory, behind a `contiguous()` that did nothing in the
trace and so left no node. A later pass may then choose channels-last, or another attention kernel.

1. The tensor that owns each operand's memory is put into the order that it has now. That costs a
   copy only if the order has changed.
2. Left alone: the graph's inputs, whose strides are guarded, and strides that depend on data.

    my_op(conv(x))      ->      my_op(contiguous(conv(x)))
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program


def pin_foreign_layouts(program: Program) -> None:
    for node in filter(ir.is_foreign, program.nodes):
        for operand in filter(ir.dtype_of, node.all_input_nodes):
            reader, owner = node, operand
            while owner is not ir.base_of(operand):
                reader, owner = owner, owner.all_input_nodes[0]
            if owner.op == "call_function" and _has_a_choice(owner):
                with program.before(reader):
                    pinned = program.in_order(owner, symbols.dim_order(ir.val(owner)))
                reader.replace_input_with(owner, pinned)


def _has_a_choice(node: fx.Node) -> bool:
    value = ir.val(node)
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.ndim > 1 and not _torch.depends_on_data(value.stride())
