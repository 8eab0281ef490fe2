"""Makes the one flag that says whether every gradient is finite.

Each gradient is checked where it is marked: after it is unscaled, and before a hook or clipping
can hide an infinity. A graph with no backward pass gets no flag.

    g = gradient(x)      ->      g = gradient(x); finite = all(stack([finite_check(g), ...]))
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program, aten


def check_gradients(program: Program) -> None:
    checks = []
    for gradient in program.find(ir.gradient):
        with program.after(gradient):
            check = program.emit(ir.finite_check, gradient)
            checks.append(program.convert(check, device=program.device))
        said = ir.notes(checks[-1])
        said.blames, said.parameter = "gradient", ir.notes(gradient).parameter
    if checks:
        last = max(checks)  # nodes compare by their place in the graph
        with program.after(last):
            program.finite = program.emit(
                aten.all.default, program.emit(aten.stack.default, checks)
            )
