"""The lists of rows in a packed graph, and the gathers that move a value from one to another.

A list is an input that has the numbers of its rows in order. Behind them may come *fillers*, marked
by -1, which bring it to a size that a graph can take. A filler is computed as a copy of the first
row, so it is as finite as that, and it is set to zero before it is added to anything.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.passes.analysis.placements import (
    Placement,
    first_axis,
    formula,
    kept_rows,
    packed,
    packed_shape,
    product,
    rows_back,
    rows_first,
    sizes_from,
)
from amppass.passes.rows.sets import ALL, RowSet, Spread, atom_of

# Torch takes a size that changes to be 2 or more, so a number that may be less is sent with this.
LEAST_SIZE = 2


class RowList:
    """`numbers` has a row in the place of each filler. Without `is_real`, there are none."""

    def __init__(
        self, program: Program, numbers: fx.Node, is_real: fx.Node | None, total: Any
    ) -> None:
        self._program, self.numbers, self.is_real, self._total = program, numbers, is_real, total
        self.count = ir.val(numbers).shape[0]

    @functools.cached_property
    def places(self) -> fx.Node:
        """For each of all rows, its place in the list, or -1."""
        program, emit, numbers = self._program, self._program.emit, self.numbers
        [total] = sizes_from(program, [self._total])
        if self.is_real:  # the fillers go to a spare place at the end
            numbers = kept_rows(program, numbers, first_axis(numbers), self.is_real, -1)
        absent = program.make(aten.full.default, numbers, [total + 1], -1)
        own = program.make(aten.arange.default, numbers, self.count)
        places = emit(aten.index_put.default, absent, [numbers], own)
        return emit(aten.slice.Tensor, places, 0, 0, total)

    def gather(self, whole: fx.Node, placement: Placement) -> fx.Node:
        rows = _select(self._program, rows_first(self._program, whole, placement), self.numbers)
        return self._in_place(rows, ir.val(whole), placement)

    def gather_from(
        self, source: RowList, node: fx.Node, like: Tensor, placement: Placement, zeros: bool
    ) -> fx.Node:
        """From a tensor that is packed by another list. See `unpack` for the rows that it lacks."""
        places = _select(self._program, source.places, self.numbers)
        return self._in_place(source._at(places, node, placement, zeros), like, placement)

    def unpack(self, node: fx.Node, like: Tensor, placement: Placement, zeros: bool) -> fx.Node:
        """The other rows are `zeros`, or else copies of the first, on which any op stays finite."""
        program, rows = self._program, self._at(self.places, node, placement, zeros)
        whole = rows_back(program, rows, placement, list(map(formula, like.shape)))
        return program.laid_out_like(whole, like)

    def with_fillers(self, node: fx.Node, placement: Placement, number: int) -> fx.Node:
        """A packed tensor with this number in its fillers."""
        own = packed(placement, self.count)
        return kept_rows(self._program, node, own, self.is_real, number) if self.is_real else node

    def _at(self, places: fx.Node, node: fx.Node, placement: Placement, zeros: bool) -> fx.Node:
        program = self._program
        rows = rows_first(program, node, packed(placement, self.count))
        found = _select(program, rows, program.emit(aten.clamp_min.default, places, 0))
        if not zeros:
            return found
        is_there = program.emit(aten.ge.Scalar, places, 0)
        return kept_rows(program, found, first_axis(found), is_there)

    def _in_place(self, rows: fx.Node, like: Tensor, placement: Placement) -> fx.Node:
        shape = packed_shape(like.shape, placement, self.count)
        return rows_back(self._program, rows, packed(placement, self.count), shape)


def _select(program: Program, rows: fx.Node, numbers: fx.Node) -> fx.Node:
    numbers = program.convert(numbers, device=ir.val(rows).device)
    return program.emit(aten.index_select.default, rows, 0, numbers)


class Lists:
    """Each list is emitted where it is first needed."""

    def __init__(self, program: Program, totals: dict[RowSet, Any], multiple: int) -> None:
        self._program, self._lists = program, dict[Any, RowList]()
        self._inputs, self._taken = {}, set(_sizes_in(program)) if totals else set()
        for rows, total in totals.items():
            typical = symbols.hint(*sizes_from(program, [total])) // (2 * multiple)
            count = multiple * self.new_size(typical)
            self._inputs[rows] = self.add_input("rows", [count], torch.int64)

    def new_size(self, typical: int) -> torch.SymInt:
        """Torch would tie two sizes together if it compared them and found them equal."""
        hint = sympy.nextprime(max(typical, LEAST_SIZE))
        while hint in self._taken:
            hint = sympy.nextprime(hint)
        self._taken.add(hint)
        return symbols.own_size(self._program.shape_env, int(hint))

    def add_input(self, name: str, shape: Any, dtype: torch.dtype | None) -> fx.Node:
        """Without a dtype, `shape` is a size, and the input is that number."""
        program = self._program
        with program.before(program.output):
            if dtype:
                node = program.add_empty_input(name, shape, dtype, program.device)
            else:
                node = program.add_input(name, shape)
        ir.notes(node).role, ir.notes(node).source = "rows", node.name
        return node

    def count_of(self, rows: RowSet) -> Any:
        return ir.val(self._inputs[rows]).shape[0]

    def of(self, rows: RowSet, total: Any) -> RowList:
        if (rows, total) not in self._lists:
            self._lists[rows, total] = RowList(self._program, *self._emit(rows, total), total)
        return self._lists[rows, total]

    def _emit(self, rows: RowSet, total: Any) -> tuple[fx.Node, fx.Node | None]:
        program, emit = self._program, self._program.emit
        if given := self._inputs.get(rows):
            first = emit(aten.clamp_min.default, emit(aten.slice.Tensor, given, 0, 0, 1), 0)
            is_real = emit(aten.ge.Scalar, given, 0)
            return emit(aten.where.self, is_real, given, first), is_real
        every = emit(aten.arange.default, *sizes_from(program, [total]), device=program.device)
        if rows == ALL:
            return every, None
        atom = atom_of(rows)
        assert isinstance(atom, Spread) and product(atom.slice.block) == total
        base = self.of(atom.base, atom.slice.count)
        return _select(program, atom.slice.take(program, every), base.numbers), base.is_real


def _sizes_in(program: Program) -> Iterator[int]:
    values = {id(value): value for value in map(ir.val, program.nodes)}
    for value in _torch.pytree.tree_leaves(list(values.values())):
        if isinstance(value, (Tensor, torch.SymInt)):
            yield from map(symbols.hint, value.shape if isinstance(value, Tensor) else [value])
