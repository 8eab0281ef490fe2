"""Keeps in fp32 the matmuls that feed stored state and no gradient.

Their rounding would stay in that state for good, as when a weight is made orthogonal again after
each update, or counts are summed by a matmul.

1. That holds for all that lead to a parameter, and for all outside a module's forward.
2. In a module it holds for the last one in front of the state, unless that applies a parameter.
   So a teacher's forward pass stays in 16 bits.
3. But not in fp16 where no check would see an overflow in time, which could store an infinity.

    copy_(w, mm(w, correction))      ->      the same, in fp32: it feeds stored state
"""

from __future__ import annotations

from torch import fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import after_gradients


def keep_state_exact(program: Program, is_fp16: bool, has_checks: bool) -> None:
    for_gradients, unwatched = ir.ancestors(*program.find(ir.gradient)), set[fx.Node]()
    if is_fp16:
        unwatched = after_gradients(program) if for_gradients and has_checks else {*program.nodes}

    def behind(values: list[fx.Node], only_nearest: bool = False) -> set[fx.Node]:
        found = ir.ancestors(
            *values, stop=lambda n: n in for_gradients or (only_nearest and ir.is_heavy(n))
        )
        return set(filter(ir.is_heavy, found - for_gradients))

    state = program.stored_values
    weights = [write.all_input_nodes[-1] for write in program.writes if _is_weight(write.args[0])]
    kept = behind(weights)
    kept |= {n for n in behind(state) if n in unwatched or not n.meta.get("nn_module_stack")}
    kept |= {n for n in behind(state, True) if not any(map(_is_weight, ir.factors(n)))}
    for node in kept:
        ir.notes(node).keep_in_fp32("it feeds stored state, and no gradient")


def _is_weight(operand: fx.node.Argument) -> bool:
    assert isinstance(operand, fx.Node)
    return ir.weight_behind(operand) is not None
