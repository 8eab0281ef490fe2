"""Removes what only the earlier passes needed.

1. Markers and plain copies go. One that an output rests on stays as a clone, so that two results
   do not come to share memory.
2. The outputs that one pass held for another go.
3. Dead code goes. Random draws stay, since they advance the generator.

    h = mul(gradient(clone(x)), y)      ->      h = mul(x, y)
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from amppass import ir
from amppass.ir import Program, aten


def clean_up(program: Program) -> None:
    program.drop_held_outputs()
    program.remove_dead_code()
    drop_copies(program, markers=(ir.seed, ir.gradient, ir.propose))


def drop_copies(program: Program, markers: Collection[Any] = ()) -> None:
    # A write's value counts too: it must not be a view of an input that is written first.
    handed_out = {program.output, *program.writes}
    for node in reversed(program.nodes):
        is_marker = node.target in markers
        if not (is_marker or ir.is_plain_copy(node)):
            if ir.is_view(node) and not handed_out.isdisjoint(node.users):
                handed_out.add(node)
        elif handed_out.isdisjoint(node.users):
            program.bypass(node)
        elif is_marker:
            with program.before(node):
                program.replace_uses(node, aten.clone.default, node.args[0])
            program.graph.erase_node(node)
    program.remove_dead_code()
