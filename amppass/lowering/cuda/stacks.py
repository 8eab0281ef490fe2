"""Builds a short stack of scalars in one kernel. Inductor would launch one for each of them.

stack([a, b])      ->      where(arange(2) == 1, b, a)
"""

from __future__ import annotations

from typing import Any

from amppass import ir
from amppass.ir import Program, aten

MAX_SCALARS = 8


def select_instead_of_stacking(program: Program) -> None:
    emit = program.emit
    for stack in program.find(aten.stack.default):
        parts: Any = stack.args[0]
        kinds = {(ir.dtype_of(part), ir.val(part).ndim) for part in parts}
        if 1 < len(parts) <= MAX_SCALARS and kinds == {(ir.dtype_of(stack), 0)}:
            with program.before(stack):
                places = emit(aten.arange.default, len(parts), device=ir.val(stack).device)
                stacked = parts[0]
                for index, part in enumerate(parts[1:], 1):
                    stacked = emit(
                        aten.where.self, emit(aten.eq.Scalar, places, index), part, stacked
                    )
            stack.replace_all_uses_with(stacked)
    program.remove_dead_code()
