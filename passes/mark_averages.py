"""Marks the gradients that `process_group` asks to have averaged over the ranks.

Capture has marked those that `DistributedDataParallel` would average. This pass marks every other
gradient of a parameter, and `insert_all_reduces` later replaces the marks with collectives.

    g = gradient(x)      ->      g = average(gradient(x), group, ranks)
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import final_gradients


def mark_averages(program: Program, group: str, ranks: int) -> None:
    final = final_gradients(program)
    for node in program.find(ir.gradient):
        wanted = node in final or (ir.notes(node).parameter and ir.notes(node).accumulates)
        if wanted and not ir.notes(node).in_ddp:
            with program.after(node):
                mean = program.replace_uses(node, ir.average, node, group, ranks)
            ir.notes(mean).averages = ir.notes(node).parameter
    program.groups.setdefault(group, ranks)
