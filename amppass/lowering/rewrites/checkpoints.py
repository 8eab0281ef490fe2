"""Keeps a checkpoint's second forward in the backward pass.

It depends on the forward alone, so Inductor would fuse it into that, and everything would be held
after all. Its inputs are copied by an op that waits for the last matmul before.

    g = mm(...); h = relu(x)  # in a checkpoint      ->      g = mm(...); h = relu(copy_after(x, g))
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program
from amppass.lowering.rewrites.conversions import ROUNDINGS
from amppass.passes.recompute.copies import is_anchor


def pin_recomputation(program: Program) -> None:
    anchor: fx.Node | None = None
    copies: dict[fx.Node, fx.Node] = {}
    for node in program.nodes:
        if not ir.notes(node).recomputed:
            if is_anchor(node):
                anchor, copies = node, {}
            continue
        for arg in node.all_input_nodes:
            if anchor and arg < anchor and not ir.notes(arg).recomputed and _is_activation(arg):
                if arg not in copies:
                    with program.before(node):
                        copies[arg] = program.emit(_torch.copy_after, arg, anchor)
                node.replace_input_with(arg, copies[arg])


def _is_activation(node: fx.Node) -> bool:
    """Not a weight, a cast of one, a mask that is broadcast, or a random draw."""
    value, base = ir.val(node), ir.base_of(node)
    if not (ir.dtype_of(node) or torch.bool).is_floating_point or not value.ndim:
        return False
    while base.target in (*ROUNDINGS, ir.follow):
        base = ir.base_of(base.all_input_nodes[0])
    if base.op == "placeholder" and ir.notes(base).role != "argument":
        return False
    is_broadcast = any(symbols.known_equal(stride, 0) for stride in value.stride())
    return not (is_broadcast or ir.is_random(base))
