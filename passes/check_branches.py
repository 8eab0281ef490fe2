"""Makes a wrong guess about a branch harmless.

1. The graph reports the value that each branch on tensor data really saw.
2. If one differs from what the trace assumed, every write keeps its old value.
3. The first `trusted` assumptions pass unchecked. The runtime has their answers from another
   graph, whose rounding may differ, and the two must not send it back and forth.
4. A rank cannot repeat a call alone once it has sent something. So its own branches are settled
   beforehand by `runtime.probes`, and on the others all ranks agree whether to repeat the call.

    copy_(p, new)      ->      copy_(p, commit(all(seen == assumed), new, p))
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.own_branches import own_branches


def check_branches(program: Program) -> None:
    emit, device, own = program.emit, program.device, own_branches(program)
    if len(own) == len(program.assumptions):
        return
    trusted = program.state_input("trusted", torch.int64)
    groups = dict.fromkeys(arg for node in program.exchanges for arg in ir.group_of(node))
    with program.epilogue():
        seen = [
            program.scalar(assumed, torch.int64, device)
            if i in own
            else program.convert(node, device=device)
            for i, (node, assumed) in enumerate(program.assumptions)
        ]
        assumed = program.add_constant(
            torch.tensor([v for _, v in program.assumptions], device=device)
        )
        same = emit(aten.eq.Tensor, emit(aten.stack.default, seen), assumed)
        waived = emit(aten.lt.Tensor, emit(aten.arange.default, len(seen), device=device), trusted)
        holds = emit(aten.all.default, emit(aten.logical_or.default, same, waived))
        for group in groups:
            holds = ir.agree(program, holds, group)
        program.report(
            "branches", emit(aten.stack.default, [*seen, program.convert(holds, dtype=torch.int64)])
        )
    ir.hold_writes(program, holds)
