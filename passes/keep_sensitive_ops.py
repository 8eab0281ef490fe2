"""Keeps in fp32 the ops whose rounding would change more than the last digits of the result.

1. A matmul fed by integer positions: bf16 cannot tell position 256 from 257.
2. The nearest matmul, convolution or attention before a discrete choice, such as top-k or argmin,
   that influences the loss or the gradients: rounding would turn close scores into ties.
3. Any op that repeats one of these, as a checkpoint does, so that both give the same result.
4. Left alone: a choice that is only returned or logged, ReLU, max pooling, masks, one-hot rows,
   embedding lookups and pixels.

    i = topk(softmax(mm(x, w)), 2)      ->      the same, in fp32: it gives the scores for topk

Each such op gets its reason in the note `keep_fp32`.
"""

from __future__ import annotations

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.discrete_choices import deciding_products
from amppass.passes.analysis.positions import fed_by_positions


def keep_sensitive_ops(program: Program) -> None:
    reasons = dict.fromkeys(fed_by_positions(program), "it is fed by integer positions")
    for node, choice in deciding_products(program).items():
        reasons[node] = f"it gives the scores for {choice}, a choice that training depends on"
    if not reasons:
        return
    originals = _originals(program)
    reasons = {originals[node]: reason for node, reason in reasons.items()}
    for node, original in originals.items():
        if original in reasons:
            ir.notes(node).keep_in_fp32(reasons[original])


def _originals(program: Program) -> dict[fx.Node, fx.Node]:
    """For each node, the first that computes the same value in the same way."""
    originals: dict[fx.Node, fx.Node] = {}
    by_call: dict[tuple[object, str], fx.Node] = {}
    for node in program.graph.nodes:
        if node.op != "call_function" or ir.is_random(node):
            originals[node] = node
        elif _is_copy(node):
            originals[node] = originals[node.all_input_nodes[-1]]
        else:
            operands = fx.map_arg((node.args, node.kwargs), originals.__getitem__)
            originals[node] = by_call.setdefault((node.target, repr(operands)), node)
    return originals


def _is_copy(node: fx.Node) -> bool:
    """A hook on saved tensors may have moved a checkpoint's inputs away and back."""
    is_move = ir.packet(node) in (aten.clone, aten.copy, aten._to_copy)
    return is_move and ir.dtype_of(node) == ir.dtype_of(node.all_input_nodes[-1])
