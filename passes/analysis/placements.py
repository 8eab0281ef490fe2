"""Where the rows of a batch lie in a tensor, and the shape that some of those rows have.

The tokens of a batch are the rows of `[B, T, H]`, of `[B * T, H]` and of `[B, heads, T, d]` alike.
A tensor that holds R of them is *packed*. It keeps its dimensions, with 1 in place of B and R in
place of T, so an op needs no other arguments for it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten


class Axis(NamedTuple):
    """It counts rows. Its dimension may hold other factors too, and `inner` of them come behind."""

    dim: int
    inner: sympy.Expr
    length: sympy.Expr


# From the axis whose index changes slowest to the one whose index changes fastest.
Placement = tuple[Axis, ...]
_ONE = sympy.Integer(1)


def formula(size: Any) -> sympy.Expr:
    """Two sizes that are equal in every call have equal formulas, and comparing adds no guard."""
    return _expanded(symbols.settled(size)) if isinstance(size, torch.SymInt) else sympy.S(size)


_expanded = functools.lru_cache(4096)(sympy.expand)


def product(factors: Iterable[sympy.Expr]) -> sympy.Expr:
    return _expanded(math.prod(factors, start=_ONE))


@functools.lru_cache(4096)
def quotient(whole: sympy.Expr, part: sympy.Expr) -> sympy.Expr | None:
    """None unless the division is known to leave no remainder."""
    above, below = sympy.fraction(sympy.together(sympy.cancel(whole / part)))
    return _expanded(above) if part != 0 and below == 1 else None


def along(shape: Sequence[Any], dims: Iterable[int]) -> Placement:
    """The rows are counted by these whole dimensions."""
    axes = (Axis(dim, _ONE, formula(shape[dim])) for dim in dims)
    return tuple(axis for axis in axes if axis.length != 1)


def first_axis(node: fx.Node) -> Placement:
    return (Axis(0, _ONE, formula(ir.val(node).shape[0])),)


def row_count(placement: Placement) -> sympy.Expr:
    return product(axis.length for axis in placement)


def fineness(placement: Placement) -> int:
    """It is larger if the rows are tokens than if they are whole sequences."""
    count = row_count(placement)
    return int(count.xreplace(dict.fromkeys(count.free_symbols, 1000)))


def reshaped(placement: Placement, old: Sequence[Any], new: Sequence[Any]) -> Placement | None:
    """None if the new shape cuts across an axis."""
    return _reshaped(placement, tuple(map(formula, old)), tuple(map(formula, new)))


@functools.lru_cache(4096)
def _reshaped(placement: Placement, old: Any, new: Any) -> Placement | None:
    # Each run of adjacent axes, as its step through the flattened tensor and its length.
    runs: list[tuple[Any, Any]] = []
    for dim, inner, length in reversed(placement):
        step = product([inner, *old[dim + 1 :]])
        if runs and product(runs[-1]) == step:
            runs[-1] = runs[-1][0], product([runs[-1][1], length])
        else:
            runs.append((step, length))
    axes: list[Axis] = []
    for step, length in runs:
        for dim in reversed(range(len(new))):
            start = quotient(step, product(new[dim + 1 :]))
            room = start and quotient(new[dim], start)
            if length == 1 or not room or room == 1:
                continue
            taken = length if quotient(room, length) else room
            if not (length := quotient(length, taken)):
                return None
            axes.insert(0, Axis(dim, start, taken))
            step = product([step, taken])
        if length != 1:
            return None
    return tuple(axes)


def packed(placement: Placement, count: Any) -> Placement:
    """The one axis that is left in a tensor that holds `count` rows."""
    *others, (dim, inner, _) = placement
    behind = (x.length for x in others if x.dim == dim and quotient(inner, _end(x)))
    return (Axis(dim, quotient(inner, product(behind)), formula(count)),)


def _end(axis: Axis) -> sympy.Expr:
    return product([axis.inner, axis.length])


def packed_shape(shape: Sequence[Any], placement: Placement, count: Any) -> list[sympy.Expr]:
    sizes = list(map(formula, shape))
    for axis in placement:
        sizes[axis.dim] = quotient(sizes[axis.dim], axis.length)
    sizes[placement[-1].dim] = product([sizes[placement[-1].dim], formula(count)])
    return sizes


def width_of(shape: Sequence[Any], placement: Placement) -> sympy.Expr:
    """The number of elements in a row."""
    return product(packed_shape(shape, placement, 1))


def sizes_from(program: Program, formulas: Iterable[sympy.Expr]) -> list[Any]:
    return [symbols.size_from(program.shape_env, each) for each in formulas]


def reshape(program: Program, node: fx.Node, shape: Sequence[sympy.Expr]) -> fx.Node:
    if list(map(formula, ir.val(node).shape)) == list(shape):
        return node
    return program.emit(aten.reshape.default, node, sizes_from(program, shape))


def rows_first(program: Program, node: fx.Node, placement: Placement) -> fx.Node:
    """The tensor with all its rows in its first dimension."""
    factors, order = _apart(list(map(formula, ir.val(node).shape)), placement)
    moved = program.permuted(reshape(program, node, factors), order)
    features = [factors[place] for place in order[len(placement) :]]
    return reshape(program, moved, [row_count(placement), *features])


def rows_back(
    program: Program, node: fx.Node, placement: Placement, shape: Sequence[sympy.Expr]
) -> fx.Node:
    """Undoes `rows_first`, for a tensor of this shape."""
    factors, order = _apart(shape, placement)
    apart = reshape(program, node, [factors[place] for place in order])
    moved = program.permuted(apart, [*map(order.index, range(len(order)))])
    return reshape(program, moved, shape)


def kept_rows(
    program: Program, node: fx.Node, placement: Placement, is_kept: fx.Node, number: int = 0
) -> fx.Node:
    """The tensor with this number in the rows for which the vector `is_kept` is false."""
    value, rows = ir.val(node), rows_first(program, node, placement)
    column = program.emit(aten.reshape.default, is_kept, [-1, *[1] * (ir.val(rows).ndim - 1)])
    other = program.scalar(number, value.dtype, value.device)
    kept = program.emit(aten.where.self, program.convert(column, device=value.device), rows, other)
    return rows_back(program, kept, placement, list(map(formula, value.shape)))


def _apart(shape: Sequence[sympy.Expr], placement: Placement) -> tuple[list[Any], list[int]]:
    """A shape in which each axis is a dimension, and the order that puts those in front."""
    factors: list[tuple[Any, Axis | None]] = []
    for dim, size in enumerate(shape):
        axes = [axis for axis in placement if axis.dim == dim]
        while axes:
            axis = next(
                a for a in axes if all(quotient(a.inner, _end(b)) for b in axes if b is not a)
            )
            factors += [(quotient(size, _end(axis)), None), (axis.length, axis)]
            size = axis.inner
            axes.remove(axis)
        factors.append((size, None))
    factors = [(size, axis) for size, axis in factors if axis or size != 1]
    rest = [place for place, (_, axis) in enumerate(factors) if not axis]
    owners = [axis for _, axis in factors]
    return [size for size, _ in factors], [*map(owners.index, placement), *rest]
