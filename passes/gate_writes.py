"""Withholds every change of state unless the gradients are finite and no operand has offended.

1. Each proposal becomes a select. A multiply would let a NaN through.
2. What stands in a skipped value's place was decided by capture: the old value, or zeros for a
   `.grad` that the step has cleared.
3. A log moves on a skipped call too, as the Python counter beside it does. It takes a value that is
   not finite only if it is a sum, which would otherwise be too small without a sign of it.
4. If the host looks at the findings before it goes on, an offense is no skip. The step's own state
   stays too, such as a window's sums, so that the call can raise or be repeated.

    copy_(p, propose(new, p))      ->      copy_(p, commit(finite, new, p))
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.logs import logs_of


def gate_writes(program: Program, has_retries: bool = False) -> None:
    flag = program.finite or program.accepted
    if program.finite and program.accepted:
        with program.after(max(program.finite, program.accepted)):
            flag = program.emit(aten.logical_and.default, program.finite, program.accepted)
    program.has_gate = bool(flag)
    logs = logs_of(program) if program.finite else {}
    for proposal in program.find(ir.propose) if flag else ():
        with program.before(proposal):
            gate = flag
            if proposal in logs:
                new = None if logs[proposal] else proposal.all_input_nodes[0]
                gate = _gate_of_log(program, new, has_retries and not program.defers_skip)
            program.replace_uses(proposal, ir.commit, gate, *proposal.args)
        program.graph.erase_node(proposal)


def _gate_of_log(program: Program, checked: fx.Node | None, may_retry: bool) -> fx.Node:
    emit, moves = program.emit, program.scalar(True, torch.bool, program.device)
    if may_retry:
        moves = program.state_input("is_last_attempt", torch.bool)
    if checked:
        sound = emit(aten.all.default, emit(aten.isfinite.default, checked))
        moves = emit(aten.logical_and.default, moves, program.convert(sound, device=program.device))
    gate = emit(aten.logical_or.default, program.finite, moves)
    return emit(aten.logical_and.default, gate, program.accepted) if program.accepted else gate


def stop_on_offense(program: Program, has_retries: bool) -> None:
    is_alone = not (program.groups or program.exchanges)  # a rank cannot take back a call alone
    if program.accepted and is_alone and program.host_waits(has_retries):
        program.stops_on_offense = True
        ir.hold_writes(program, program.accepted)
