"""Graphs that run the forward of a skipped call again in fp32, to show what went wrong.

They are cut from a program that has not been cast. They write nothing and send nothing, so they
stop short of whatever depends on another rank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.flow import gradient_flow

# What would overflow if it grew by this much is likely to soon, and each repair costs a compile.
HEADROOM = 1.1
_UNWRITTEN = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}


def _out_of_reach(program: Program) -> set[fx.Node]:
    program.keep_own_buffers()
    return ir.descendants(program.graph, set(program.exchanges))


def overflow_probe(program: Program, sites: set[str], branch: int | None) -> list[fx.Node]:
    """Returns an op for each output: the `overflow_check` of one of its values, with headroom.

    It stops at a branch on tensor data, if the number of one is given.
    """
    end = program.output if branch is None else program.assumptions[branch][0]
    excluded, ops, checks = _out_of_reach(program) | gradient_flow(program), [], []
    for op in (node for node in program.nodes if node < end):
        for value in [*ir.factors(op), op] if op.meta.get("site") in sites else ():
            if value not in excluded and ir.dtype_of(value):
                with program.after(value):
                    grown = program.emit(aten.mul.Tensor, value, HEADROOM)
                    checks.append(program.emit(ir.overflow_check, grown, False))
                ops.append(op)
    program.reduce_to(checks)
    return ops


def origin_probe(program: Program) -> list[fx.Node]:
    """Returns a node for each output, which says whether it holds a NaN and an infinity."""
    assert program.loss
    history, checks = ir.ancestors(program.loss) - _out_of_reach(program), []
    nodes = [
        node
        for node in program.nodes
        if node in history
        and (ir.dtype_of(node) or torch.bool).is_floating_point
        and ir.packet(node) not in _UNWRITTEN
    ]
    for node in nodes:
        with program.after(node):
            found = (program.emit(op, node) for op in (aten.isnan.default, aten.isinf.default))
            flags = [program.emit(aten.any.default, each) for each in found]
            checks.append(program.emit(aten.stack.default, flags))
    program.reduce_to(checks)
    return nodes


def first_spoiled(nodes: list[fx.Node], answers: Sequence[Sequence[bool]]) -> fx.Node | None:
    """An infinity that the step means, as in a mask, is passed over until it makes a NaN."""
    meant: set[fx.Node] = set()
    for node, (has_nan, has_inf) in zip(nodes, answers, strict=True):
        literals = (arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, float))
        is_given = node.op != "call_function" and node.meta.get("role") != "parameter"
        is_meant = is_given or any(map(math.isinf, literals)) or meant & {*node.all_input_nodes}
        if has_nan or (has_inf and not is_meant):
            return node
        if has_inf:
            meant.add(node)
    return None
