"""Moves the fp32 form of each 16-bit input down to its first reader.

A graph that runs op by op would otherwise hold all weights in fp32 from its start.

    w32 = follow(m, w); ...; zeros_like(w32); ...; w32 - g
        ->      ...; zeros_like(w, dtype=f32); ...; follow(m, w) - g
"""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program, aten


def widen_late(program: Program) -> None:
    end = min(program.writes, default=program.output)
    for node in program.nodes:
        if (stored := ir.widened_from(node)) and stored.op == "placeholder":
            for zeros in [user for user in node.users if user.target is aten.zeros_like.default]:
                zeros.args = (stored,)
                zeros.update_kwarg("dtype", ir.dtype_of(zeros))
            min([end, *node.users]).prepend(node)
