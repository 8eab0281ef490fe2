"""Has the backward pass compute again what is cheaper to compute than to hold.

1. An activation such as GELU is computed again for the next layer's weight gradient, if what it is
   made from is held for its own derivative anyway. The two then share a loop.
2. On a CPU, so is the result of a layer norm, from the statistics that its derivative holds. That
   takes a kernel of its own, so a GPU, which pays for each launch, holds the result.

    h = gelu(x); ...; dw = mm(t(h), g)      ->      h = gelu(x); ...; dw = mm(t(gelu(x)), g)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.recompute.copies import Recomputer

# The most ops that are run again for one operand. GELU written out has nine.
MAX_RECOMPUTED = 16


def recompute_activations(program: Program) -> None:
    recomputer, first = Recomputer(program, lambda node: not _is_cheap(node), waits=False), None
    for reader in recomputer.readers(lambda node: ir.is_heavy(node) and ir.notes(node).derivative):
        first = first or reader
        for operand in ir.factors(reader):
            if ir.base_of(operand) < first and _pays(program, recomputer, operand, first):
                recomputer.serve(reader, operand)
    program.remove_dead_code()


def _is_cheap(node: fx.Node) -> bool:
    return (
        ir.is_pointwise(node) or node.target is ir.cast or ir.is_view(node)
    ) and not ir.is_random(node)


def _pays(program: Program, recomputer: Recomputer, operand: fx.Node, first: fx.Node) -> bool:
    """`first` is the first matmul of the backward pass. A norm that pays gets its copy here."""
    source, *steps = sorted(ir.ancestors(operand, stop=lambda node: not _is_cheap(node)))
    if _is_cheap(source) or not all(map(_is_cheap, steps)):
        return False
    work = [node for node in steps if not ir.is_view(node) and node.target is not ir.cast]
    if ir.is_heavy(source):
        # The derivative must read the source itself, and not just the result like ReLU's.
        held = (node for node in (source, *steps) if max(node.users) > first)
        return 0 < len(work) <= MAX_RECOMPUTED and any(node < work[0] for node in held)
    anchor = recomputer.anchor
    is_due = anchor and anchor >= first and ir.val(anchor).is_cpu
    if is_due and source not in recomputer.copies and (statistics := _statistics(source, first)):
        emit, (x, _, weight, bias, _) = program.emit, ir.op_behind(source).args
        centered = emit(aten.sub.Tensor, x, statistics[0])
        again = emit(aten.mul.Tensor, centered, recomputer.after_anchor(statistics[1]))
        again = emit(aten.mul.Tensor, again, weight) if weight else again
        again = emit(aten.add.Tensor, again, bias) if bias else again
        recomputer.copies[source] = program.laid_out_like(again, ir.val(source))
    return source in recomputer.copies


def _statistics(result: Any, first: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """For the result of a layer norm on a CPU: its mean and its scale, if those are held."""
    norm: Any = ir.op_behind(result)
    if norm.target is not aten.native_layer_norm.default or result.args[1]:
        return None
    items, x = {item.args[1]: item for item in norm.users}, ir.val(norm.args[0])
    is_held = len(items) == 3 and any(reader > first for reader in items[2].users)
    return (items[1], items[2]) if is_held and x.is_cpu and x.dtype == torch.float32 else None
