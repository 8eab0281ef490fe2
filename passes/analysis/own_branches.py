"""Finds the branches that a rank can settle by itself."""

from __future__ import annotations

from amppass import ir
from amppass.ir import Program


def own_branches(program: Program) -> list[int]:
    """In a graph that communicates, the assumptions that do not depend on other ranks."""
    exchanges = program.exchanges
    shared = ir.descendants(
        program.graph, {node for node in exchanges if not ir.notes(node).syncs_buffers}
    )
    return [
        i for i, (node, _) in enumerate(program.assumptions) if exchanges and node not in shared
    ]
