"""Has each 0-d result computed once.

Inductor would inline it into the loops that use it, so that Adam's bias correction, two float64
powers and a root, ran again for every element of every parameter.
"""

from __future__ import annotations

from typing import Any

from amppass import _torch, ir
from amppass.ir import Program


def _is_computed_scalar(node: Any) -> bool:
    is_stored = ir.is_view(node) and ir.packet(ir.base_of(node)) is ir.aten.empty
    return getattr(ir.val(node), "ndim", None) == 0 and not is_stored


def compute_scalars_once(program: Program) -> None:
    for node in program.nodes:
        if node.op == "call_function" and node.all_input_nodes and _is_computed_scalar(node):
            loops = [user for user in node.users if getattr(ir.val(user), "ndim", 0)]
            loops = [
                user
                for user in loops
                if not ir.is_view(user) and ir.packet(user) is not ir.aten.stack
            ]
            if loops:
                with program.after(node):
                    stored = program.emit(_torch.materialized, node)
                for user in loops:
                    user.replace_input_with(node, stored)
