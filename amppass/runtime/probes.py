"""Probes: graphs that run a part of a call, and write and send nothing.

Each function cuts a program down to one. Those that show what went wrong are given a program that
has not been cast, and so run in fp32. All stop short of whatever depends on another rank.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import gradient_flow, value_inputs
from amppass.passes.analysis.own_branches import own_branches
from amppass.passes.check_operands import check_other_operands

# What would overflow if it grew by this much is likely to soon, and each repair costs a compile.
HEADROOM = 1.1
# By node, in the graph's order: the largest magnitude that a probe has found there.
Magnitudes = dict[fx.Node, float]


def _out_of_reach(program: Program) -> set[fx.Node]:
    program.keep_own_buffers()
    return ir.descendants(program.graph, set(program.exchanges))


def branch_probe(program: Program) -> list[int]:
    """The output has the answers of this rank's own branches. Returns which branches those are."""
    if own := own_branches(program):
        program.keep_own_buffers()
        with program.epilogue():
            answers = [
                program.convert(program.assumptions[i][0], device=program.device) for i in own
            ]
            program.reduce_to([program.emit(aten.stack.default, answers)])
    return own


def overflow_probe(program: Program, sites: set[str], branch: int | None) -> list[fx.Node]:
    """Returns an op for each output: the `overflow_check` of one of its values, with headroom.

    It stops at a branch on tensor data, if the number of one is given.
    """
    end = program.output if branch is None else program.assumptions[branch][0]
    excluded, ops, checks = _out_of_reach(program) | gradient_flow(program), [], []
    for op in (node for node in program.nodes if node < end):
        for value in [*ir.factors(op), op] if ir.notes(op).site in sites else ():
            if value not in excluded and ir.dtype_of(value):
                with program.after(value):
                    grown = program.emit(aten.mul.Tensor, value, HEADROOM)
                    checks.append(program.emit(ir.overflow_check, grown, False))
                ops.append(op)
    program.reduce_to(checks)
    return ops


def operand_probe(program: Program) -> None:
    """The output says whether every operand of this rank's own is within its op's limits."""
    excluded = _out_of_reach(program)
    program.reduce_to([], [n for n in program.nodes if ir.limits_of(n) and n not in excluded])
    check_other_operands(program)
    with program.epilogue():
        program.reduce_to([program.accepted or program.scalar(True, torch.bool, program.device)])


def _size(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude. It is NaN if any element is."""
    return x.abs().amax() if x.numel() else x.new_zeros(()).abs()


def _holds_numbers(node: fx.Node) -> bool:
    dtype = ir.dtype_of(node) or torch.bool
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return is_inexact and ir.val(node).layout == torch.strided and not ir.is_unwritten(node)


def _measure(program: Program, wanted: set[fx.Node], also: Sequence[fx.Node] = ()) -> list[fx.Node]:
    """Returns a node for each of the first outputs, which holds its `_size`."""
    excluded, sizes = _out_of_reach(program), []
    reached = [node for node in program.nodes if node not in excluded]
    nodes = [node for node in reached if node in wanted and _holds_numbers(node)]
    for node in nodes:
        with program.after(node):
            sizes.append(program.add(_size, (node,), {}, None))
    # A draw that nothing here needs still moves the generator for those that follow it.
    program.reduce_to([*sizes, *also], list(filter(ir.is_random, reached)))
    return nodes


def forward_probe(program: Program) -> list[fx.Node]:
    assert program.loss
    return _measure(program, ir.ancestors(program.loss))


def backward_probe(program: Program) -> list[fx.Node]:
    for node in gradient_flow(program):
        ir.notes(node).in_flow = True
    return _measure(program, ir.ancestors(*program.find(ir.gradient)))


def anomaly_probe(program: Program) -> tuple[list[fx.Node], list[tuple[int, fx.Node, int]]]:
    """The outputs are what `detect_anomaly` checks, and then the answers of these assumptions."""
    excluded = _out_of_reach(program)
    guesses = [(i, *pair) for i, pair in enumerate(program.assumptions) if pair[0] not in excluded]
    checked = {node for node in program.nodes if ir.notes(node).anomaly}
    return _measure(program, checked, [node for _, node, _ in guesses]), guesses


def first_spoiled(sizes: Magnitudes) -> fx.Node | None:
    """An infinity that the step means, as in a mask, is passed over until it makes a NaN."""
    meant: set[fx.Node] = set()
    for node, size in sizes.items():
        literals = (arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, float))
        is_given = node.op != "call_function" and ir.notes(node).role != "parameter"
        is_meant = is_given or any(map(math.isinf, literals)) or meant & {*node.all_input_nodes}
        if math.isnan(size) or (math.isinf(size) and not is_meant):
            return node
        if math.isinf(size):
            meant.add(node)
    return None


def spoiled_derivative(sizes: Magnitudes) -> tuple[fx.Node, fx.Node] | None:
    """Where a gradient stops being finite, and the first such value that this is computed from.

    The search goes back from the gradient, since a NaN that is masked on its way does no harm.
    """
    spoiled = [node for node, size in sizes.items() if not math.isfinite(size)]
    carriers = [node for node in spoiled if ir.notes(node).in_flow]
    # A hook may have hidden it from the parameter.
    ends = [node for node in spoiled if node.target is ir.gradient] + carriers
    if not ends:
        return None
    derivative = _origin(ends[0], set(carriers))
    return derivative, _origin(derivative, set(spoiled))


def _origin(node: fx.Node, among: set[fx.Node]) -> fx.Node:
    while True:
        sources = value_inputs(node)
        if node.target is operator.getitem:
            sources = value_inputs(sources[0])
        if among.isdisjoint(sources):
            return node
        node = min(among.intersection(sources))


def largest_product(sizes: Magnitudes) -> tuple[fx.Node, float] | None:
    """The heavy op of the backward pass that takes or gives the largest gradient, and its size."""
    flow = {node: size for node, size in sizes.items() if ir.notes(node).in_flow}
    found = [
        (op, size)
        for node, size in flow.items()
        for op in [
            *(node.all_input_nodes if node.target is operator.getitem else [node]),
            *node.users,
        ]
        if ir.is_heavy(op)
    ]
    return max(found, key=operator.itemgetter(1), default=None)
