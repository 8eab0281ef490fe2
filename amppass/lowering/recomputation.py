"""Keeps the recomputation of a checkpoint in the backward pass.

It depends on the forward alone, so Inductor would fuse it into the forward, and every activation
would be held after all. Here its inputs are copied by an op that waits for the last matmul before.

    g = mm(...); h = relu(x)  # recomputed      ->      g = mm(...); h = relu(copy_after(x, g))
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program


def pin_recomputation(program: Program) -> None:
    anchor: fx.Node | None = None
    copies: dict[fx.Node, fx.Node] = {}
    for node in program.nodes:
        if "recomputed" not in node.meta:
            if ir.is_heavy(node) or ir.is_attention_kernel(node):
                anchor, copies = (
                    (node if ir.dtype_of(node) else min(node.users, default=anchor)),
                    {},
                )
            continue
        for arg in node.all_input_nodes if anchor else ():
            if (
                anchor
                and arg < anchor < node
                and "recomputed" not in arg.meta
                and _is_activation(arg)
            ):
                if arg not in copies:
                    with program.before(node):
                        copies[arg] = program.emit(_torch.copy_after, arg, anchor)
                node.replace_input_with(arg, copies[arg])


def _is_activation(node: fx.Node) -> bool:
    """Not a weight, a cast of one, a mask that is broadcast, or a random draw."""
    value, base = ir.val(node), ir.base_of(node)
    if not (ir.dtype_of(node) or torch.bool).is_floating_point or not value.ndim:
        return False
    while base.target in (ir.cast, ir.follow, _torch.rounded):
        base = ir.base_of(base.all_input_nodes[0])
    if base.op == "placeholder" and base.meta.get("role") != "argument":
        return False
    is_broadcast = any(symbols.known_equal(stride, 0) for stride in value.stride())
    return not (is_broadcast or ir.is_random(base))
