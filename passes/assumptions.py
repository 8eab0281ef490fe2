"""Makes a wrong guess about a branch harmless.

1. The graph reports the value that each branch on tensor data really saw.
2. If one differs from what the trace assumed, every write keeps its old value.
3. The first `trusted` assumptions pass unchecked. The runtime has their answers from another
   graph, whose rounding may differ, and the two must not send it back and forth.
4. A rank cannot repeat a call alone once it has sent something. So its own branches are settled
   beforehand by `branch_probe`, and on the others all ranks agree whether to repeat the call.

    copy_(p, new)      ->      copy_(p, commit(all(seen == assumed), new, p))
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import Program, aten


def _own_branches(program: Program) -> list[int]:
    """In a graph that communicates, the assumptions that do not depend on other ranks."""
    exchanges = program.exchanges
    shared = ir.descendants(
        program.graph, {node for node in exchanges if "syncs_buffers" not in node.meta}
    )
    return [
        i for i, (node, _) in enumerate(program.assumptions) if exchanges and node not in shared
    ]


def check_assumptions(program: Program) -> None:
    emit, device, own = program.emit, program.device, _own_branches(program)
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
        for write in program.writes:
            target, value = write.args
            write.update_arg(1, emit(ir.commit, holds, value, target))


def branch_probe(program: Program) -> tuple[Program, list[int]] | None:
    """A graph that sends and writes nothing and answers this rank's own branches, and which."""
    own = _own_branches(program)
    if not own:
        return None
    probe = program.copy()
    probe.keep_own_buffers()
    with probe.epilogue():
        answers = [probe.convert(probe.assumptions[i][0], device=probe.device) for i in own]
        stacked = probe.emit(aten.stack.default, answers)
    probe.reduce_to([stacked])
    return probe, own
