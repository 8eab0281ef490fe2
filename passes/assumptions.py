"""Makes a wrong guess about a branch harmless.

1. The graph reports the value that each branch on tensor data really saw.
2. If one differs from what the trace assumed, every write keeps its old value.
3. The first `trusted` assumptions pass unchecked. The runtime has their answers from another
   graph, whose rounding may differ, and the two must not send it back and forth.

    copy_(p, new)      ->      copy_(p, commit(all(seen == assumed), new, p))
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import Program, aten


def check_assumptions(program: Program) -> None:
    if not program.assumptions:
        return
    emit, device = program.emit, program.device
    trusted = program.state_input("trusted", torch.int64)
    with program.epilogue():
        seen = emit(
            aten.stack.default, [program.convert(n, device=device) for n, _ in program.assumptions]
        )
        assumed = program.add_constant(
            torch.tensor([v for _, v in program.assumptions], device=device)
        )
        order = emit(aten.arange.default, len(program.assumptions), device=device)
        right = emit(aten.eq.Tensor, seen, assumed), emit(aten.lt.Tensor, order, trusted)
        holds = emit(aten.all.default, emit(aten.logical_or.default, *right))
        program.report("branches", seen)
        for write in program.writes:
            target, value = write.args
            write.update_arg(1, emit(ir.commit, holds, value, target))
