"""Reads each gradient once, for its finite check and for its norm.

1. One sum serves both: that of the squares, in which an infinite element counts as minus infinity.
   It is negative or NaN if an element is not finite, and plus infinity if only the norm overflows.
2. The sums are stacked, so that the roots and the comparisons are one op each.

    finite_check(g), vector_norm(g)      ->      s = sum_of_squares(g); s >= 0, sqrt(abs(s))
"""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten

# On a CPU, Inductor keeps a sum of more than `MAX_ROW` terms in memory, not in a register, which is
# several times as slow. So a large gradient is summed in rows first.
MIN_ROW, MAX_ROW, MIN_ROWS = 64, 4096, 32


def _is_euclidean_norm(node: fx.Node) -> bool:
    return (
        node.target is aten.linalg_vector_norm.default
        and node.args[1:] in ((), (2,))
        and not node.kwargs
    )


def share_reductions(program: Program) -> None:
    emit, sums = program.emit, {}
    checks = [n for n in program.find(ir.finite_check) if ir.dtype_of(n.args[0]) == torch.float32]
    checks = [check for check in checks if ir.val(check).device == program.device]
    for check in checks:
        gradient = check.all_input_nodes[0]
        norms = [node for node in gradient.users if _is_euclidean_norm(node) and node > check]
        with program.before(check):
            program.origin["label"] = "finite_check_norm" if norms else "finite_check"
            is_finite = emit(aten.lt.Scalar, emit(aten.abs.default, gradient), math.inf)
            if norms:
                spoiled = emit(aten.neg.default, emit(aten.abs.default, gradient))
                squares = emit(aten.mul.Tensor, gradient, gradient)
            else:
                spoiled, squares = (
                    program.scalar(n, torch.float32, program.device) for n in (-1, 0)
                )
            total = _sum(program, emit(aten.where.self, is_finite, squares, spoiled))
        sums[total] = check, norms
    if not sums:
        return
    last = max(sums)
    with program.after(last):
        stacked = emit(aten.stack.default, list(sums))
        all_checks, all_norms = _verdict(program, stacked), _norm(program, stacked)
    for index, (total, (check, norms)) in enumerate(sums.items()):
        for old, make, vector in [
            (check, _verdict, all_checks),
            *((n, _norm, all_norms) for n in norms),
        ]:
            is_needed_early = min(old.users, default=program.output) < vector
            with program.after(total if is_needed_early else vector):
                new = (
                    make(program, total)
                    if is_needed_early
                    else emit(aten.select.int, vector, 0, index)
                )
            old.replace_all_uses_with(new)
    _index_instead_of_stacking(program, (all_checks, all_norms))
    program.remove_dead_code()


def _sum(program: Program, terms: fx.Node) -> fx.Node:
    emit, value = program.emit, ir.val(terms)
    count = value.numel()
    is_long = value.is_cpu and type(count) is int and count >= MIN_ROWS * MAX_ROW
    if is_long and (row := math.gcd(count, MAX_ROW)) >= MIN_ROW:
        ordered = emit(aten.permute.default, terms, symbols.dim_order(value))
        terms = emit(aten.sum.dim_IntList, emit(aten.reshape.default, ordered, [-1, row]), [1])
    return emit(aten.sum.default, terms)


def _verdict(program: Program, total: fx.Node) -> fx.Node:
    return program.emit(aten.ge.Scalar, total, 0)


def _norm(program: Program, total: fx.Node) -> fx.Node:
    return program.emit(aten.sqrt.default, program.emit(aten.abs.default, total))


def _index_instead_of_stacking(program: Program, vectors: tuple[fx.Node, ...]) -> None:
    for stack in program.find(aten.stack.default):
        parts = list(map(operator.attrgetter("args"), stack.args[0]))  # type: ignore[arg-type]
        for vector in vectors:
            if all(len(args) == 3 and args[0] is vector for args in parts):
                stack.replace_all_uses_with(_picked(program, stack, vector, [a[2] for a in parts]))


def _picked(program: Program, stack: fx.Node, vector: fx.Node, order: list[int]) -> fx.Node:
    """Indexing would keep Inductor from fusing, so it is left out where it changes nothing."""
    everything = list(range(len(ir.val(vector))))
    ignores_order = all(map(_is_euclidean_norm, stack.users))
    if (sorted(order) if ignores_order else order) == everything:
        return vector
    with program.before(stack):
        indices = program.add_constant(torch.tensor(order, device=program.device))
        return program.emit(aten.index.Tensor, vector, [indices])
