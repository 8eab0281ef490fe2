"""Withholds every change of state unless the flag is set.

1. Each proposal becomes a select. A multiply would let a NaN through.
2. What stands in a skipped value's place was decided by capture: the old value, or zeros for a
   `.grad` that the step has cleared.

    copy_(p, propose(new, p))      ->      copy_(p, commit(finite, new, p))
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program


def gate_writes(program: Program) -> None:
    if program.finite is None:
        return
    for proposal in program.find(ir.propose):
        with program.before(proposal):
            program.replace_uses(proposal, ir.commit, program.finite, *proposal.args)
        program.graph.erase_node(proposal)
