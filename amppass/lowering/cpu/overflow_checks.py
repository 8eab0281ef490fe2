"""Has a CPU check a value for overflow in the loop that reads it anyway.

Inductor's C++ backend fuses a reduction into an earlier loop, but not into a later one. The loop
that narrows a value is made when a matmul needs it, so the check goes behind that matmul.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program


def _is_watched_on_cpu(program: Program) -> bool:
    return program.device.type == "cpu" and bool(program.find(ir.overflow_check))


def place_overflow_checks(program: Program) -> None:
    if not _is_watched_on_cpu(program):
        return
    waiting: list[fx.Node] = []
    for node in program.nodes:
        if node.target is ir.overflow_check:
            waiting.append(node)
        elif ir.is_heavy(node) or ir.is_attention_kernel(node):
            for check in reversed(waiting):
                if all(user > node for user in check.users):
                    node.append(check)
            waiting = []


def watch_settings(program: Program) -> dict[str, Any]:
    """Reordering would move each check to the stack of all, too far away to be fused."""
    return {"reorder_for_locality": False} if program.find(ir.overflow_check) else {}
