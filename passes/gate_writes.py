"""Withholds every change of state unless the gradients are finite and no operand has offended.

1. Each proposal becomes a select. A multiply would let a NaN through.
2. What stands in a skipped value's place was decided by capture: the old value, or zeros for a
   `.grad` that the step has cleared.
3. If the host looks at the findings before it goes on, an offense is no skip. The step's own state
   stays too, such as a window's sums, so that the call can raise or be repeated.

    copy_(p, propose(new, p))      ->      copy_(p, commit(finite, new, p))
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program, aten


def gate_writes(program: Program) -> None:
    flag = program.finite or program.accepted
    if program.finite and program.accepted:
        with program.after(max(program.finite, program.accepted)):
            flag = program.emit(aten.logical_and.default, program.finite, program.accepted)
    for proposal in program.find(ir.propose) if flag else ():
        with program.before(proposal):
            program.replace_uses(proposal, ir.commit, flag, *proposal.args)
        program.graph.erase_node(proposal)


def stop_on_offense(program: Program, has_retries: bool) -> None:
    host_waits = program.device.type == "cpu" or bool(program.assumptions) or has_retries
    # A rank cannot take back a call alone.
    if program.accepted and host_waits and not (program.groups or program.exchanges):
        program.stops_on_offense = True
        ir.hold_writes(program, program.accepted)
