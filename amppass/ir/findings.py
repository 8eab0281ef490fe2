"""What a call tells the host about itself. It is one tensor, so that it takes one copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass.ir.nodes import val
from amppass.ir.notes import notes
from amppass.ir.ops import aten, first_true
from amppass.ir.program import Program


class Findings(NamedTuple):
    """A graph that does not look for one of these reports its default."""

    # The place among its `suspects` of the first that is not finite, or -1.
    first_cause: int = -1
    # Nothing stands in the way of the update.
    is_clean: bool = True
    # The loss scale can go no lower.
    is_at_floor: bool = True
    # No forward pass of the window has overflowed fp16.
    fits: bool = True
    # Which of its `suspects` was first to fail, counted from 1, and a value that failed it.
    offense: int = 0
    offender: float = 0.0
    # Which of its `suspects` has spoiled the results alone, counted from 1.
    overflow: int = 0

    @classmethod
    def read(cls, numbers: Sequence[float]) -> Findings:
        defaults: Any = cls()
        return cls(*(type(like)(number) for like, number in zip(defaults, numbers, strict=False)))


def suspects(program: Program, finding: str) -> list[fx.Node]:
    """The 0-d nodes among which a `first_true` searches for the finding of this name."""
    found: list[fx.Node] = []
    for search in (each for each in program.find(first_true) if notes(each).finds == finding):
        for group in search.all_input_nodes:
            while val(group).ndim and group.target is not aten.stack.default:
                group = group.all_input_nodes[0]
            found += group.all_input_nodes if val(group).ndim else [group]
    return found


def report_findings(program: Program, **found: fx.Node | None) -> None:
    """Add 0-d nodes to the report "findings", by the names of its fields."""
    index = program.signature.reports.get("findings")
    earlier: Any = () if index is None else program.outputs[index].args[0]
    parts = dict(zip(Findings._fields, earlier, strict=False))
    parts |= {name: node for name, node in found.items() if node}
    count = 1 + max(map(Findings._fields.index, parts))
    with program.after(max(parts.values())):
        numbers = [
            program.convert(parts[name], dtype=torch.float64)
            if name in parts
            else program.scalar(default, torch.float64, program.device)
            for name, default in zip(Findings._fields[:count], Findings(), strict=False)
        ]
        findings = program.emit(aten.stack.default, numbers)
    if index is None:
        program.report("findings", findings)
    else:
        program.set_output(index, findings)
