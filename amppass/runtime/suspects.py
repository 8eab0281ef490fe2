"""What the numbers in a graph's reports stand for."""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program, SkipCause


class Suspects:
    def __init__(self, program: Program) -> None:
        # Those of `Findings.first_cause`, `Findings.overflow` and `Findings.offense`.
        self.causes = list(map(SkipCause.of, ir.suspects(program, "first_cause")))
        self.results = list(map(SkipCause.of, ir.suspects(program, "overflow")))
        self.checks: list[ir.OperandCheck] = [
            ir.notes(each).check for each in ir.suspects(program, "offense")
        ]
        # The names of the parameters in the report "spoiled".
        index = program.signature.reports.get("spoiled")
        checked = [] if index is None else program.outputs[index].all_input_nodes
        self.weights = [ir.notes(each).parameter for each in checked]

    @property
    def watched_sites(self) -> set[str]:
        return {site for cause in (*self.causes, *self.results) for site in cause.sites}
