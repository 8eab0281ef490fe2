"""Decides what the backward pass computes again, and keeps that in the backward pass.

1. An activation such as GELU is computed again for the next layer's weight gradient, if what it is
   made from is held for its own derivative anyway. The two then share a loop.
2. A checkpoint's recomputation depends on the forward alone, so Inductor would fuse it into the
   forward, and everything would be held after all. Its inputs are copied by an op that waits for
   the last matmul before.

    g = mm(...); h = relu(x)  # in a checkpoint      ->      g = mm(...); h = relu(copy_after(x, g))
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program

# The most ops that are run again for one operand. GELU written out has nine.
MAX_RECOMPUTED = 16


def recompute_activations(program: Program) -> None:
    seen: set[object] = set()
    backward: fx.Node | None = None  # its first matmul
    for node in filter(ir.is_heavy, program.nodes):
        forward = node.meta.get("forward_op", node)
        if forward in seen:
            backward = backward or node
            for operand in ir.factors(node):
                if ir.base_of(operand) < backward:
                    _recompute(program, node, operand, backward)
        seen.add(forward)
    program.remove_dead_code()


def _recompute(program: Program, user: fx.Node, operand: fx.Node, backward: fx.Node) -> None:
    def is_cheap(node: fx.Node) -> bool:
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_conversion = node.target in (ir.cast, _torch.rounded)
        return (is_pointwise or is_conversion or ir.is_view(node)) and not ir.is_random(node)

    chain = sorted(ir.ancestors(operand, stop=lambda node: not is_cheap(node)))
    steps = [node for node in chain if is_cheap(node)]
    sources = [node for node in chain if not is_cheap(node)]
    work = [n for n in steps if not ir.is_view(n) and n.target not in (ir.cast, _torch.rounded)]
    if len(sources) != 1 or not ir.is_heavy(sources[0]) or not 0 < len(work) <= MAX_RECOMPUTED:
        return
    # The derivative must read the source itself, and not just the result, as ReLU's does.
    if not any(reader > backward for node in chain if node < work[0] for reader in node.users):
        return
    twins: dict[fx.Node, fx.Node] = {}
    with program.before(user):
        for step in steps:
            args, kwargs = fx.map_arg((step.args, step.kwargs), lambda arg: twins.get(arg, arg))
            twins[step] = program.emit(step.target, *args, **kwargs)
    user.replace_input_with(operand, twins[operand])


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
