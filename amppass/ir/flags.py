"""Builds the nodes that combine bool flags."""

from __future__ import annotations

import torch
from torch import fx

from amppass.ir.nodes import val
from amppass.ir.ops import aten, collectives
from amppass.ir.program import Program


def agree(program: Program, flags: fx.Node, group: str) -> fx.Node:
    """Each flag, set if it is set on every rank."""
    votes = program.emit(aten.reshape.default, program.convert(flags, dtype=torch.int32), [-1])
    sent = program.emit(collectives.all_reduce.default, votes, "min", group)
    least = program.emit(collectives.wait_tensor.default, sent)
    least = program.emit(aten.reshape.default, least, list(val(flags).shape))
    return program.convert(least, dtype=torch.bool)


def first_true(program: Program, flags: fx.Node) -> fx.Node:
    """The place of the first flag that is set, or the number of flags if none is."""
    count = len(val(flags))
    places = program.emit(aten.arange.default, count, device=val(flags).device)
    unset = program.emit(aten.logical_not.default, flags)
    return program.emit(
        aten.min.default, program.emit(aten.masked_fill.Scalar, places, unset, count)
    )
