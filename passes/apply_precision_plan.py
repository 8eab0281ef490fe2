"""Marks the ops that the step has learned to widen or to scale, for the passes that follow.

1. An op to be widened gets the note `keep_fp32`, with the repair's cause. An attention or an RNN
   has one dtype both ways, so its forward is widened with its backward.
2. An op to be scaled gets the note `scaled`.
3. Left alone: outside fp16, what has only overflowed or underflowed its narrow range.

    y = mm(x, w)   # site "model.fc#1"      ->      y = mm(x, w)   # keep_fp32
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import PrecisionPlan, Program


def apply_precision_plan(program: Program, plan: PrecisionPlan, dtype: torch.dtype) -> None:
    repairs = plan.repairs
    if dtype != torch.float16:
        repairs = tuple(each for each in plan.audited if each.action == "widen")
    for node in filter(ir.is_heavy, program.graph.nodes if repairs else ()):
        for repair in (each for each in repairs if each.covers(node)):
            if repair.action == "scale":
                ir.notes(node).scaled = True
            elif repair.action == "widen":
                for each in filter(None, (node, ir.forward_of(node))):
                    ir.notes(each).keep_in_fp32(repair.cause)
