"""Has the backward pass compute again what is cheaper to compute than to hold.

1. A weight's gradient needs the input of its layer. That is computed again if it is made, element
   by element, from values that other derivatives hold anyway. So it is with GELU, a gated
   activation, a norm that is written out, and a dropout, whose mask is held.
2. On a CPU, so is the result of a layer norm, from the statistics that its derivative holds. That
   takes a kernel of its own, so a GPU, which pays for each launch, holds the result.

    h = gelu(x); ...; dw = mm(t(h), g)      ->      h = gelu(x); ...; dw = mm(t(gelu(x)), g)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.stored_values import is_alias, is_fusable, readers
from amppass.passes.recompute.choice import is_backward
from amppass.passes.recompute.copies import Recomputer
from amppass.passes.recompute.to_fit import apply_mask_separately

# The most ops that are run again for one operand. GELU written out has nine.
MAX_RECOMPUTED = 16


def recompute_activations(program: Program) -> None:
    for dropout in filter(_makes_an_operand, program.find(aten.native_dropout.default)):
        apply_mask_separately(program, dropout)
    loops = (node for node in program.nodes if is_backward(node) and is_fusable(node))
    held = {ir.base_of(each) for loop in loops if not is_alias(loop) for each in value_inputs(loop)}

    def is_at_hand(node: fx.Node) -> bool:
        return node in held or not _is_cheap(node)

    recomputer = Recomputer(program, is_at_hand, waits=False)
    for reader in recomputer.readers(lambda node: ir.is_heavy(node) and ir.notes(node).derivative):
        for operand in filter(_is_from_forward, ir.factors(reader)):
            made, work = _sources_and_work(operand, is_at_hand)
            if len(made) == 1 and made.isdisjoint(held):
                _repeat_layer_norm(program, recomputer, min(made), held)
            is_covered = made <= held and 0 < work <= MAX_RECOMPUTED
            if made and (is_covered or made <= recomputer.copies.keys()):
                recomputer.serve(reader, operand)
    program.remove_dead_code()


def _is_from_forward(operand: fx.Node) -> bool:
    return ir.notes(ir.base_of(operand)).phase == "forward"


def _sources_and_work(
    operand: fx.Node, is_at_hand: Callable[[fx.Node], bool]
) -> tuple[set[fx.Node], int]:
    """The computed tensors that it would be made from again, and how many ops that takes."""
    needed = ir.ancestors(operand, stop=is_at_hand)
    sources = {node for node in needed if is_at_hand(node) and ir.dtype_of(node)}
    made = {node for node in sources if node.op == "call_function"}
    return made, sum(map(ir.is_pointwise, needed - sources))


def _is_cheap(node: fx.Node) -> bool:
    """Whether a loop can run it again for next to nothing."""
    is_simple = ir.is_pointwise(node) or node.target is ir.cast or ir.is_view(node)
    return is_simple and not ir.is_random(node)


def _makes_an_operand(dropout: fx.Node) -> bool:
    users = [user for item in dropout.users if item.args[1] == 0 for user in readers(item)]
    return all(ir.is_heavy(user) or user.target is ir.cast for user in users)


def _repeat_layer_norm(
    program: Program, recomputer: Recomputer, result: fx.Node, held: set[fx.Node]
) -> None:
    """Gives the node its copy, if it is the result of such a norm."""
    is_due = (anchor := recomputer.anchor) and is_backward(anchor) and ir.val(anchor).is_cpu
    if is_due and result not in recomputer.copies and (statistics := _statistics(result, held)):
        emit, (x, _, weight, bias, _) = program.emit, ir.op_behind(result).args
        centered = emit(aten.sub.Tensor, x, statistics[0])
        again = emit(aten.mul.Tensor, centered, recomputer.after_anchor(statistics[1]))
        again = emit(aten.mul.Tensor, again, weight) if weight else again
        again = emit(aten.add.Tensor, again, bias) if bias else again
        recomputer.copies[result] = program.laid_out_like(again, ir.val(result))


def _statistics(result: Any, held: set[fx.Node]) -> tuple[fx.Node, fx.Node] | None:
    """For the result of a layer norm on a CPU: its mean and its scale, if those are held."""
    norm: Any = ir.op_behind(result)
    if norm.target is not aten.native_layer_norm.default or result.args[1]:
        return None
    items, x = {item.args[1]: item for item in norm.users}, ir.val(norm.args[0])
    is_held = len(items) == 3 and items[2] in held
    return (items[1], items[2]) if is_held and x.is_cpu and x.dtype == torch.float32 else None
