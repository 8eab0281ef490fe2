"""Converts a gradient after it has been rearranged, so that its reader can do the conversion.

A kernel outside Inductor's graph can then read the 16-bit gradient, and no wide copy is stored.

    t(cast(g, f32))      ->      cast(t(g), f32)
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten

ROUNDINGS = (ir.cast, _torch.rounded)
CONVERSIONS = (*ROUNDINGS, ir.unscale)
_REARRANGEMENTS = (aten.t, aten.transpose, aten.permute, aten.reshape)


def stored_narrow(program: Program, value: fx.Node, dtype: Any) -> fx.Node:
    """Left to itself, Inductor would store the value in fp32 and narrow it in each reader."""
    return program.emit(_torch.materialized, program.emit(ir.cast, value, dtype))


def convert_last(program: Program, values: Iterable[fx.Node]) -> None:
    for value in sorted(values):
        chain, source = [], value
        while source.target in CONVERSIONS or ir.packet(source) in _REARRANGEMENTS:
            chain.append(source)
            source = source.all_input_nodes[0]
        # The sort is stable, so each kind keeps its order.
        wanted = sorted(reversed(chain), key=lambda node: node.target in CONVERSIONS)
        if wanted == chain[::-1] or ir.val(source).element_size() > ir.val(value).element_size():
            continue
        with program.before(value):
            for node in wanted:
                source = program.emit(node.target, source, *node.args[1:])
        value.replace_all_uses_with(source)
    program.remove_dead_code()
