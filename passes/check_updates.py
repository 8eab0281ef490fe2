"""Notices when the update turns a finite weight into one that is not, from finite gradients.

AdamW with `eps=0` does that to a row of an embedding that no batch has used.

1. Each parameter that the step writes is checked, in the loop that computes its new value.
2. The update is not withheld, since that would take a second pass over all weights and state.
   The runtime warns instead.

    copy_(p, new)      ->      spoiled = stack([update_check(new, p), ...]); copy_(p, new)
"""

from __future__ import annotations

from typing import Any

from amppass import ir, symbols
from amppass.ir import Program, aten


def check_updates(program: Program) -> None:
    checks = []
    for write in program.writes:
        weight, new = write.all_input_nodes[0], write.all_input_nodes[-1]
        value: Any = ir.val(weight)
        is_weight = ir.notes(weight).role == "parameter" and value.is_floating_point()
        if program.finite and is_weight and symbols.known_positive(value.numel()):
            new = new.all_input_nodes[0] if new.target is ir.propose else new
            with program.after(new):
                check = program.emit(ir.update_check, new, weight)
                checks.append(program.convert(check, device=program.device))
            ir.notes(checks[-1]).parameter = ir.notes(weight).source
    if checks:
        with program.epilogue():
            program.report("spoiled", program.emit(aten.stack.default, checks))
