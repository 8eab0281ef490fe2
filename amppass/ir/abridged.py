"""What a pass must do differently, since the graph that it gets may be abridged."""

from __future__ import annotations

from typing import Any

from torch import fx

from amppass.ir.notes import notes
from amppass.ir.omission import MIDDLE
from amppass.ir.program import Program


def layers_behind(program: Program, node: fx.Node) -> int:
    """How many nodes of the full graph it stands for. A sum of costs must count it so often."""
    layer = notes(node).layer
    return 1 + (program.omissions[layer.stack].layers if layer and layer.side == MIDDLE else 0)


def note_carried(program: Program, node: fx.Node, finding: Any) -> None:
    """For what an analysis derives from a node's operands, if it can grow from layer to layer.

    The layers of an abridged graph then count as alike only if it has stopped growing.
    """
    if program.omissions and node.op != "placeholder":
        notes(node).carried += (finding,)
