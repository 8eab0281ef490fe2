"""Undoes the user's activation checkpoints, so that a budget decides what is computed again.

An op of a checkpoint's second forward gives way to the op of the first that has the same operands.
So whatever does differ, such as a second update of running statistics, stays.

    h = relu(x); ...; mm(g, relu(x))      ->      h = relu(x); ...; mm(g, h)
"""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.passes.recompute.choice import can_repeat


def has_checkpoints(program: Program) -> bool:
    return any(ir.notes(node).recomputed for node in program.graph.nodes)


def drop_checkpoints(program: Program) -> None:
    first: dict[Any, fx.Node] = {}
    # The forward may itself make a value twice, as when each layer builds the same mask.
    equal: dict[fx.Node, fx.Node] = {}
    for node in program.nodes:
        operands = fx.map_arg((node.args, node.kwargs), lambda each: equal.get(each, each))
        key = node.target, repr(operands)
        # Two inputs may turn out to have one length only after the first forward has used each.
        if isinstance(size := ir.val(node), symbols.SYMBOLIC):
            equal[node] = first.setdefault((type(size), symbols.expression(size)), node)
        elif can_repeat(node) or node.target is operator.getitem:
            equal[node] = first.setdefault(key, node)
        # The cast of a derivative's operand is one that the forward has made too.
        if ir.notes(node).recomputed or node.target is ir.cast or ir.is_view(node):
            twin = first.get(key) or _dropout_behind(node)
            if twin and twin is not node and program.output not in node.users:
                node.replace_all_uses_with(twin)
    # Such as a norm's statistics, which only the second forward had taken from it.
    for item in program.find(operator.getitem):
        op = ir.op_behind(item)
        if ir.notes(item).recomputed and not ir.notes(op).recomputed:
            ir.notes(item).phase, ir.notes(item).recomputed = ir.notes(op).phase, False
            op.append(item)
    program.remove_dead_code()


def _dropout_behind(node: Any) -> fx.Node | None:
    """Capture spells the second run of CUDA's dropout as `x * mask * gain`."""
    kept = node.args[0] if node.target is aten.mul.Tensor else None
    if getattr(kept, "target", None) is not aten.mul.Tensor or not ir.notes(node).recomputed:
        return None
    x, mask = kept.args  # type: ignore[union-attr]
    dropout: Any = ir.op_behind(mask) if isinstance(mask, fx.Node) else None
    if getattr(dropout, "target", None) is not aten.native_dropout.default:
        return None
    given, share, _ = dropout.args
    is_same = given is x and share < 1 and node.args[1] == 1 / (1 - share)
    return next((item for item in dropout.users if is_same and item.args[1] == 0), None)
