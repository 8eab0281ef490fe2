"""Where the rows of a matmul's result lie in a tensor that is computed from it.

Inside a loop every value is a matrix with those rows. Rows that a slice has left out, as a shift of
the labels does, are computed all the same, from zeros, and are dropped on the way out.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments


@dataclasses.dataclass(frozen=True)
class Slice:
    """Takes some of the rows, which it sees as a block of `outer * length * inner`."""

    # Comparing symbolic sizes would add guards, so two slices are compared by their text.
    text: str
    block: tuple[Any, Any, Any] = dataclasses.field(compare=False)
    bounds: tuple[Any, Any, int] = dataclasses.field(compare=False)
    kept: Any = dataclasses.field(compare=False)


class Frame(NamedTuple):
    """`dim` runs along a row, and is None if a row is one number. The others count the rows."""

    slices: tuple[Slice, ...]
    dim: int | None


def frame_of(value: Tensor, slices: tuple[Slice, ...], dim: int | None) -> Frame:
    return Frame(slices, None if dim is None or is_one(value.shape[dim]) else dim)


def is_one(size: Any) -> bool:
    return symbols.known_equal(size, 1)


def width_of(value: Tensor, frame: Frame) -> Any:
    return 1 if frame.dim is None else value.shape[frame.dim]


def rows_of(shape: Sequence[Any], dim: int | None) -> list[Any]:
    return [size for each, size in enumerate(shape) if each != dim]


def slice_at(node: fx.Node, along: int | None) -> Slice:
    """For a `slice` or its derivative, in a tensor whose rows run along this dimension."""
    given, values = arguments(node), (ir.val(node.args[0]), ir.val(node))
    whole, part = values if node.target is aten.slice.Tensor else values[::-1]
    dim = given["dim"] % whole.ndim
    sizes = [1 if each == along else size for each, size in enumerate(whole.shape)]
    block = math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])
    start, end, step = (given[name] for name in ("start", "end", "step"))
    bounds: Any = fx.map_arg((start or 0, 2**63 - 1 if end is None else end, step), ir.val)
    return Slice(repr((block, bounds)), block, bounds, part.shape[dim])


def as_matrix(program: Program, node: fx.Node, frame: Frame) -> fx.Node:
    emit, width = program.emit, width_of(ir.val(node), frame)
    if frame.dim is not None:
        node = emit(aten.movedim.int, node, frame.dim, -1)
    return _spread(program, node, frame.slices, width)


def from_matrix(program: Program, matrix: fx.Node, frame: Frame, like: Tensor) -> fx.Node:
    emit, width = program.emit, width_of(like, frame)
    for each in frame.slices:
        block = emit(aten.reshape.default, matrix, [*each.block, width])
        matrix = emit(aten.slice.Tensor, block, 1, *each.bounds)
    if frame.dim is None:
        return program.laid_out_like(emit(aten.reshape.default, matrix, list(like.shape)), like)
    node = emit(aten.reshape.default, matrix, [*rows_of(like.shape, frame.dim), width])
    return program.laid_out_like(emit(aten.movedim.int, node, -1, frame.dim), like)


def rows_taken(program: Program, slices: tuple[Slice, ...], device: torch.device) -> fx.Node:
    """A column that is true in the rows that the slices keep."""
    (outer, _, inner), kept = slices[-1].block, slices[-1].kept
    ones = program.emit(aten.ones.default, [outer, kept, inner], dtype=torch.bool, device=device)
    return _spread(program, ones, slices, 1)


def _spread(program: Program, node: fx.Node, slices: tuple[Slice, ...], width: Any) -> fx.Node:
    for each in reversed(slices):
        outer, _, inner = each.block
        part = program.emit(aten.reshape.default, node, [outer, each.kept, inner, width])
        node = program.emit(
            aten.slice_backward.default, part, [*each.block, width], 1, *each.bounds
        )
    return program.emit(aten.reshape.default, node, [-1, width])
