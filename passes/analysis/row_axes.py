"""Follows some rows of a tensor through the ops that treat each row by itself."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import aten

RESHAPES = frozenset({aten.reshape, aten.unsqueeze, aten.squeeze, aten._unsafe_view})
_ALIGNED = {aten.expand, aten.alias, aten.clone, aten._to_copy}
_ALIGNED |= {op.overloadpacket for op in (ir.cast, ir.scale, ir.unscale)}
_NORM, _NORM_BACKWARD = aten.native_layer_norm.default, aten.native_layer_norm_backward.default

# Dimensions with equal labels run in step, as in einsum. None marks one whose rows interact.
Labels = Sequence[Hashable]


class Rows(NamedTuple):
    """The rows from `start` to `end` along an axis of `length`.

    A reshape may have merged the axis with others: it lies in `dim`, and has a step of `inner`.
    """

    dim: int
    inner: int
    length: int
    start: int
    end: int

    def shrunk(self, shape: Sequence[int]) -> list[int]:
        size = shape[self.dim] // self.length * (self.end - self.start)
        return [*shape[: self.dim], size, *shape[self.dim + 1 :]]

    def unmerged(self, shape: Sequence[int], length: int) -> list[int]:
        """A full shape, with the axis as a dimension of this length behind `dim`."""
        outer = shape[self.dim] // (self.length * self.inner)
        return [*shape[: self.dim], outer, length, self.inner, *shape[self.dim + 1 :]]

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> Rows | None:
        if 0 in old:
            return None
        step = self.inner * math.prod(old[self.dim + 1 :])
        for dim, size in enumerate(new):
            inner, rest = divmod(step, math.prod(new[dim + 1 :]))
            if not rest and size % (inner * self.length) == 0:
                return self._replace(dim=dim, inner=inner)
        return None


class Cut(NamedTuple):
    """An op on some rows alone: those of its arguments by position, and of its result if any."""

    arguments: dict[int, Rows]
    result: Rows | None


def cut_at(node: fx.Node, position: int | None, rows: Rows) -> Cut | None:
    """From the rows of one argument, or of the result. None if they cannot be kept apart."""
    if ir.packet(node) in RESHAPES:
        old, new = ir.val(node.args[0]).shape, ir.val(node).shape
        pair = (
            (rows.reshaped(new, old), rows) if position is None else (rows, rows.reshaped(old, new))
        )
        return Cut({0: pair[0]}, pair[1]) if pair[0] and pair[1] else None
    labels = _labels(node)
    if not labels or position not in labels or (label := labels[position][rows.dim]) is None:
        return None
    found = {p: rows._replace(dim=each.index(label)) for p, each in labels.items() if label in each}
    return Cut({p: each for p, each in found.items() if p is not None}, found.get(None))


def _labels(node: fx.Node) -> dict[int | None, Labels] | None:
    """By the position of an argument, and under None for the result."""
    op, args = ir.packet(node), _values(node.args)
    if op is operator.getitem:
        source: Any = node.args[0]
        if source.target is _NORM or (source.target is _NORM_BACKWARD and args[1] == 0):
            return dict.fromkeys((0, None), range(ir.val(node).ndim))
        return None
    if node.target in (_NORM, _NORM_BACKWARD):
        count = len(args[1 if node.target is _NORM else 2])
        leading = [*range(args[0].ndim - count), *[None] * count]
        return dict.fromkeys((None, 0) if node.target is _NORM else (None, 0, 1, 3, 4), leading)
    if (
        not ir.dtype_of(node)
        or ir.is_random(node)
        or not isinstance(node.target, _torch.OpOverload)
    ):
        return None
    shape = ir.val(node).shape
    dims: list[Any] = list(range(len(shape)))
    if op is aten.mm:
        return {0: (0, "inner"), 1: ("inner", 1), None: dims}
    if op is aten.addmm:
        return {0: _aligned(args[0], shape), 1: (0, None), 2: (None, 1), None: dims}
    if op in (aten.t, aten.transpose, aten.permute):
        return {0: dims, None: ir.dim_order_after(node)}
    if op in (aten.sum, aten.mean) and args[1:] and args[1]:
        every = range(args[0].ndim)
        reduced = {every[dim] for dim in args[1]}
        kept = [
            None if d in reduced else d for d in every if args[2:3] == [True] or d not in reduced
        ]
        # A mean over some rows is not their share of the mean over all.
        return {0: [None if d in reduced and op is aten.mean else d for d in every], None: kept}
    if op in _ALIGNED or ir.is_pointwise(node):
        tensors = {p: x for p, x in enumerate(args) if isinstance(x, torch.Tensor)}
        return {None: dims, **{p: _aligned(x, shape) for p, x in tensors.items()}}
    return None


def _values(args: Sequence[Any]) -> list[Any]:
    return [ir.val(arg) if isinstance(arg, fx.Node) else arg for arg in args]


def _aligned(operand: torch.Tensor, shape: Sequence[int]) -> Labels:
    """A dimension that is broadcast has no rows to cut."""
    dims = range(len(shape) - operand.ndim, len(shape))
    return [d if size == shape[d] else None for d, size in zip(dims, operand.shape, strict=True)]
