"""Gives no op an operand that would trip its own check, such as a label that is out of range.

1. The op gets a safe operand, in which a harmless value stands for each one beyond `ir.limits`.
   An op that does nothing but check goes.
2. One of those values is kept as the offender, which is minus infinity if there is none.
3. An offender in front of the last gradient skips the call, for its window and on all ranks. Any
   offender holds back the writes. The first one joins the findings, and the host acts on it.
4. What is computed from gradients that are not finite offends nobody: that call is skipped anyway.
5. Left alone: indices that are in range by the way they are made.

    embedding(w, ids)      ->      bad = ~(0 <= ids < n); embedding(w, where(bad, 0, ids))
                                   offender = max(where(bad, ids, -inf))
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Limit, OperandCheck, Program, aten, limits_of
from amppass.ir.operands import arguments
from amppass.passes.analysis.gradient_flow import gradient_flow
from amppass.passes.analysis.index_bounds import index_bound


def check_operands_of_gradients(program: Program) -> None:
    """It runs before the verdict, which then covers these ops."""
    if not (finite := program.finite):
        return
    if offenders := _keep_offenders(program, [node for node in program.nodes if node < finite]):
        with program.after(max(finite, *offenders)):
            accepted = _none_of(program, program.emit(aten.stack.default, offenders))
            program.finite = program.emit(aten.logical_and.default, finite, accepted)


def check_other_operands(program: Program) -> None:
    _keep_offenders(program, program.nodes)
    if not (found := [node for node in program.nodes if ir.notes(node).check]):
        return
    emit = program.emit
    with program.after(found[-1]):
        offenders = emit(aten.stack.default, found)
        program.accepted = _none_of(program, offenders)
        offends = emit(aten.ne.Scalar, offenders, -math.inf)
        others = emit(aten.logical_not.default, emit(ir.only_first, offends))
        value = emit(aten.sum.default, emit(aten.masked_fill.Scalar, offenders, others, 0))
        first = emit(ir.first_true, [offends])
        ir.notes(first).finds, number = "offense", emit(aten.add.Tensor, first, 1)
    ir.report_findings(program, offense=number, offender=value)


def make_operands_safe(program: Program) -> None:
    """Rule 1 alone, for a graph that writes nothing."""
    list(_replace_operands(program, program.nodes))


def _none_of(program: Program, offenders: fx.Node) -> fx.Node:
    return program.emit(aten.all.default, program.emit(aten.eq.Scalar, offenders, -math.inf))


def _keep_offenders(program: Program, nodes: list[fx.Node]) -> list[fx.Node]:
    if not any(map(limits_of, nodes)):
        return []
    emit, graph, finite, offenders = program.emit, program.graph, program.finite, []
    rounded = ir.descendants(graph, {node for node in graph.nodes if ir.notes(node).narrowed})
    from_gradients = ir.descendants(graph, gradient_flow(program))
    for node, limit, operand, values, fails in _replace_operands(program, nodes):
        if ir.notes(node).recomputed:  # the forward pass has seen the same values
            continue
        offender = _one_of(program, values, fails)
        if finite and operand in from_gradients:
            with program.before(max(offender, finite).next, like=node):
                is_skipped = emit(aten.logical_not.default, finite)
                offender = emit(aten.masked_fill.Scalar, offender, is_skipped, -math.inf)
        name, where = _torch.op_name(node.target), ir.line_of(node)
        ir.notes(offender).check = OperandCheck(name, limit, where, operand in rounded)
        offenders.append(offender)
    return offenders


def _one_of(program: Program, values: fx.Node, fails: fx.Node) -> fx.Node:
    emit, is_narrow = program.emit, ir.dtype_of(values) in (torch.float32, *ir.HALF_DTYPES)
    dtype = torch.float32 if is_narrow else torch.float64
    lowest, device = torch.finfo(dtype).min, ir.val(values).device
    bounded = emit(aten.clamp_min.default, program.convert(values, dtype=dtype), lowest)
    kept = emit(aten.where.self, fails, bounded, program.scalar(-math.inf, dtype, device))
    if not symbols.known_positive(ir.val(kept).numel()):  # nothing has no maximum
        flat = emit(aten.reshape.default, kept, [ir.val(kept).numel()])
        kept = emit(aten.constant_pad_nd.default, flat, [0, 1], -math.inf)
    largest = emit(aten.max.default, kept)
    return program.convert(largest, dtype=torch.float64, device=program.device)


def _replace_operands(
    program: Program, nodes: list[fx.Node]
) -> Iterator[tuple[fx.Node, Limit, fx.Node, fx.Node, fx.Node]]:
    """Yields each new test: its op, its limit, the operand, the measured values and which fail.

    Meanwhile, the program inserts in front of that op.
    """
    safe: dict[Any, fx.Node] = {}
    for node in nodes:
        limits = [] if ir.notes(node).has_safe_operands else limits_of(node)
        given = arguments(node) if limits else {}
        for limit in limits:
            operand = limit.operand(arguments(node))
            # A derivative shares the test of its forward op.
            key = operand, repr(limit._replace(argument="", position=None))
            if key not in safe and not _is_met(limit, operand):
                with program.before(node):
                    values, fails = limit.test(program.emit, operand)
                    like = ir.val(operand)
                    substitute = program.scalar(limit.substitute, like.dtype, like.device)
                    safe[key] = program.emit(aten.where.self, fails, substitute, operand)
                    ir.notes(safe[key]).is_made_safe = True
                    yield node, limit, limit.operand(given), values, fails
            _give(node, limit, safe.get(key, operand))
        if limits and ir.val(node) is None:
            program.graph.erase_node(node)
        elif limits:
            ir.notes(node).has_safe_operands = True


def _is_met(limit: Limit, operand: fx.Node) -> bool:
    if symbols.known_equal(ir.val(operand).numel(), 0):
        return True
    bound = index_bound(operand) if issubclass(limit.error, IndexError) else None
    return bound is not None and symbols.known_positive(limit.high + 2 - bound)


def _give(node: fx.Node, limit: Limit, operand: fx.Node) -> None:
    given: Any = arguments(node)
    new: Any = operand
    if limit.position is not None:
        new = list(given[limit.argument])
        new[limit.position] = operand
    if limit.argument in node.kwargs:
        node.update_kwarg(limit.argument, new)
    else:
        node.update_arg(list(given).index(limit.argument), new)
