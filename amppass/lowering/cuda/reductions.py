"""Spells out checks and norms as elementwise work and a plain sum or maximum.

1. That is the form that a multi-tensor kernel takes.
2. The overflow check of an activation is summed in rows first, or by channel if a batch norm
   reads it. Inductor can fuse that with the kernel that makes or reads the value, and the partial
   sums of all checks are added up in one launch.

    overflow_check(x)      ->      sum(sum(where(abs(x) >= limit, 1, 0), -1))
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.lowering.rewrites.tasks import is_parameter_shaped, parameter_shapes

# A shorter row would leave too many partial sums.
MIN_ROW = 128
_BATCH_NORM = aten._native_batch_norm_legit_functional.default


def spell_out_reductions(program: Program) -> None:
    shapes = parameter_shapes(program)
    for node in program.nodes:
        if node.target is not ir.overflow_check and node.target not in _RULES:
            continue
        x, is_weight = ir.val(node.args[0]), is_parameter_shaped(node.args[0], shapes)
        if x.device != program.device or not x.is_floating_point() or ir.val(node).ndim:
            continue
        with program.before(node):
            if node.target is ir.overflow_check:
                node.replace_all_uses_with(_overflow_check(program, node, is_weight))
            elif is_weight and (new := _RULES[node.target](program, node)):
                node.replace_all_uses_with(new)
    program.remove_dead_code()


def _overflow_check(program: Program, node: fx.Node, is_weight: bool) -> fx.Node:
    emit, (x, is_result) = program.emit, node.args
    program.origin["label"] = "overflow_check"
    size = emit(aten.abs.default, program.convert(x, dtype=torch.float32))  # type: ignore[arg-type]
    excess = emit(aten.ge.Scalar, size, ir.FP16_OVERFLOW)
    if is_result:
        terms = program.convert(excess, dtype=torch.float32)
    else:
        zero = program.scalar(0, torch.float32, program.device)
        terms = emit(aten.where.self, excess, emit(aten.mul.Tensor, size, 2.0**-64), zero)
    return emit(aten.sum.default, terms if is_weight else _partial_sums(program, terms, x))


def _partial_sums(program: Program, terms: fx.Node, checked: Any) -> fx.Node:
    emit, value = program.emit, ir.val(terms)
    readers = (reader for user in checked.users for reader in user.users)
    if any(reader.target is _BATCH_NORM for reader in readers):
        return emit(aten.sum.dim_IntList, terms, [0, *range(2, value.ndim)])
    order, row = symbols.dim_order(value), 1
    for dim in reversed(order[1:]):
        row = row * value.shape[dim] if symbols.hint(row) < MIN_ROW else row
    if symbols.hint(row) < MIN_ROW:
        return terms
    rows = emit(aten.reshape.default, emit(aten.permute.default, terms, order), [-1, row])
    return emit(aten.sum.dim_IntList, rows, [1])


def _finite_check(program: Program, node: Any) -> fx.Node:
    emit = program.emit
    is_finite = emit(aten.lt.Scalar, emit(aten.abs.default, node.args[0]), math.inf)
    spoiled = program.convert(emit(aten.logical_not.default, is_finite), dtype=torch.float32)
    return emit(aten.eq.Scalar, emit(aten.sum.default, spoiled), 0)


def _update_check(program: Program, node: Any) -> fx.Node:
    emit = program.emit
    is_finite, was_finite = (
        emit(aten.lt.Scalar, emit(aten.abs.default, x), math.inf) for x in node.args
    )
    spoiled = emit(aten.logical_and.default, was_finite, emit(aten.logical_not.default, is_finite))
    return emit(aten.sum.default, program.convert(spoiled, dtype=torch.float32))


def _norm(program: Program, node: Any) -> fx.Node | None:
    emit, x, order = program.emit, node.args[0], arguments(node)["ord"]
    if not ir.dtype_of(x) == ir.dtype_of(node) == torch.float32:
        return None
    if order == 2:
        return emit(aten.sqrt.default, emit(aten.sum.default, emit(aten.mul.Tensor, x, x)))
    op = {1: aten.sum.default, math.inf: aten.max.default}.get(order)
    return emit(op, emit(aten.abs.default, x)) if op else None


def _mean(program: Program, node: Any) -> fx.Node | None:
    total = program.emit(aten.sum.default, *node.args, **node.kwargs)
    is_wide = ir.dtype_of(node) == torch.float32
    return program.emit(aten.div.Tensor, total, ir.val(node.args[0]).numel()) if is_wide else None


_RULES: dict[Any, Any] = {
    ir.update_check: _update_check,
    ir.finite_check: _finite_check,
    aten.linalg_vector_norm.default: _norm,
    aten.mean.default: _mean,
}
