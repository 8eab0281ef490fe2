"""Marks the ops that the step has learned to widen or to scale, for the passes that follow.

1. An op to be widened gets the note `keep_fp32`, with the repair's cause. An attention or an RNN
   has one dtype both ways, so its forward is widened with its backward.
2. An op to be scaled gets the note `scaled`, and one that is to leave fp8 gets `not_fp8`.
3. Left alone: outside fp16, what has only overflowed or underflowed its narrow range.

    y = mm(x, w)   # site "model.fc#1"      ->      y = mm(x, w)   # keep_fp32
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import PrecisionPlan, Program
from amppass.ir.precision_plan import OVERFLOW


def apply_precision_plan(
    program: Program, plan: PrecisionPlan, dtype: torch.dtype, fp8: bool = False
) -> None:
    repairs = plan.repairs
    if dtype != torch.float16:
        repairs = tuple(each for each in plan.audited if each.action != "scale")
    for node in filter(ir.is_heavy, program.graph.nodes if repairs else ()):
        for repair in (each for each in repairs if each.covers(node)):
            if repair.action == "scale":
                ir.notes(node).scaled = True
            elif repair.action == "leave_fp8" and fp8 and not ir.notes(node).keep_fp32:
                ir.notes(node).not_fp8 = repair.cause
            elif repair.action == "widen":
                ir.notes(node).is_repaired |= repair.cause != OVERFLOW
                for each in filter(None, (node, ir.forward_of(node))):
                    ir.notes(each).keep_in_fp32(repair.cause)
