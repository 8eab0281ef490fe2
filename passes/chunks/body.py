"""Builds the graph that a loop runs on each chunk, backwards from the values that it must give."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.passes.analysis import placements
from amppass.passes.analysis.logits import Exit, Frame, slice_at
from amppass.passes.analysis.placements import Placement, first_axis, packed, packed_shape, width_of
from amppass.passes.analysis.row_ops import (
    Form,
    emit_on_rows,
    form_for_operand,
    form_for_result,
    reads_sizes,
)
from amppass.passes.analysis.row_slices import Slice
from amppass.passes.chunks.frames import as_matrix, flattened, rows_taken


class MixesRows(Exception):
    pass


class BodyBuilder:
    """It computes the `dependent` nodes itself, and any other that is as wide as the logits."""

    def __init__(
        self, program: Program, dependent: Collection[fx.Node], least_width: int, rows: int
    ) -> None:
        self._outer, self._dependent, self._least_width = program, dependent, least_width
        self.program = Program()
        self.program.device = program.device
        self._input = self.program.add_empty_input
        self.size = symbols.Symbols(self.program.shape_env).new(rows)
        self._values: dict[Any, fx.Node] = {}
        # By input: the node of the step that it is made from, if any, and what makes it.
        self.split: dict[fx.Node, tuple[fx.Node | None, Callable[[], fx.Node]]] = {}
        self.common: dict[fx.Node, fx.Node] = {}

    def count_rows_by(self, matrix: fx.Node) -> None:
        """Have an input that shows the number of rows, for the values that are made from none."""
        with self.program.before(self.program.output, like=matrix):
            self._rows(matrix, Frame((), first_axis(matrix)))

    def outputs_for(self, exit: Exit) -> tuple[fx.Node, ...]:
        """A result's rows as a matrix. For a sum, a chunk's term or the two factors of that."""
        node, frame, source = exit
        with self._standing_for(node):
            if not source:
                return (self._matrix(self._compute(node, frame), frame.placement),)
            form = form_for_operand(node, source, frame.placement)
            if not form or reads_sizes(node):
                raise MixesRows
            operands = self._operands(form, frame.slices)
            placed = [
                (x, given.placement) for x, given in zip(operands, form.operands, strict=True)
            ]
            terms = [
                self._without_left_out(x, frame.slices, rows) if rows else x for x, rows in placed
            ]
            if node.target is aten.mm.default:
                return tuple(
                    self._matrix(x, rows or ()) for x, (_, rows) in zip(terms, placed, strict=True)
                )
            return (emit_on_rows(self.program, node, form, terms, self.size),)

    def needs(self, outputs: Collection[fx.Node]) -> set[fx.Node]:
        """The nodes of the step that these values are computed from."""
        sources = {given: source for given, (source, _) in self.split.items()} | self.common
        return set(filter(None, map(sources.get, ir.ancestors(*outputs))))

    def finish(self, outputs: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """Emits the loop's operands into the step, and returns them."""
        program = self.program
        program.reduce_to(outputs)
        program.output.meta["stack_trace"] = outputs[0].meta["stack_trace"]
        split, common = (
            [given for given in each if given.users] for each in (self.split, self.common)
        )
        for given in program.inputs:
            if not given.users:
                program.graph.erase_node(given)
        for given in reversed([*split, *common]):
            if given is not (first := next(iter(program.graph.nodes))):
                first.prepend(given)
        program.use_graph(program.graph)
        return [self.split[given][1]() for given in split], [self.common[given] for given in common]

    def _rows(self, node: fx.Node, frame: Frame, shape: Any = None) -> fx.Node:
        """A chunk of a tensor, which is first broadcast to `shape` if that is given."""
        if (key := (node, frame, shape)) not in self._values:
            width = width_of(shape or ir.val(node).shape, frame.placement)
            if not width.is_number:
                raise MixesRows
            if shape is None and (node in self._dependent or width >= self._least_width):
                with contextlib.suppress(MixesRows), self._standing_for(node):
                    return self._values.setdefault(key, self._compute(node, frame))
            self._values[key] = self._given(node, frame, shape, int(width))
        return self._values[key]

    def _given(self, node: fx.Node, frame: Frame, shape: Any, width: int) -> fx.Node:
        value, outer = ir.val(node), self._outer

        def make() -> fx.Node:
            sizes = shape and placements.sizes_from(outer, shape)
            return as_matrix(
                outer, outer.emit(aten.expand.default, node, sizes) if sizes else node, frame
            )

        given = self._input(node.name, [self.size, width], value.dtype, value.device)
        self.split[given] = node, make
        return self._from_matrix(given, shape or value.shape, frame.placement)

    def _compute(self, node: Any, frame: Frame) -> fx.Node:
        op, index = node.args if node.target is operator.getitem else (node, 0)
        form = form_for_result(op, frame.placement, index)
        if not form:
            return self._compute_slice(node, frame)
        if ir.is_random(op) or reads_sizes(op):
            raise MixesRows
        if (op, frame.slices, form) not in self._values:
            operands = self._operands(form, frame.slices)
            self._values[op, frame.slices, form] = emit_on_rows(
                self.program, op, form, operands, self.size
            )
        result = self._values[op, frame.slices, form]
        return result if op is node else self.program.item(result, index)

    def _compute_slice(self, node: Any, frame: Frame) -> fx.Node:
        """A chunk has the rows that a slice leaves out as well, so only its derivative acts."""
        sliced, slices = slice_at(node, frame.placement, is_result=True), frame.slices
        if sliced and node.target is aten.slice_backward.default:
            part = self._rows(node.args[0], Frame((*slices, sliced.slice), sliced.part))
            return self._without_left_out(part, (*slices, sliced.slice), sliced.part)
        if not sliced or slices[-1:] != (sliced.slice,):
            raise MixesRows
        return self._rows(node.args[0], Frame(slices[:-1], sliced.whole))

    def _operands(self, form: Form, slices: tuple[Slice, ...]) -> list[fx.Node]:
        return [
            self._rows(node, Frame(slices, placement), shape) if placement else self._shared(node)
            for node, placement, shape in form.operands
        ]

    def _shared(self, node: Any) -> fx.Node:
        if node.target is aten.t.default:  # or the loop would copy a weight into the other layout
            return self.program.emit(node.target, self._shared(node.args[0]))
        if node not in self._values:
            value = ir.val(node)
            if not all(type(size) is int for size in value.shape):
                raise MixesRows
            self._values[node] = self._input(node.name, value.shape, value.dtype, value.device)
            self.common[self._values[node]] = node
        return self._values[node]

    def _without_left_out(
        self, node: fx.Node, slices: tuple[Slice, ...], rows: Placement
    ) -> fx.Node:
        if not slices:
            return node
        if slices not in self._values:
            device = self.program.device
            given = self._values[slices] = self._input("is_taken", [self.size], torch.bool, device)
            self.split[given] = None, functools.partial(rows_taken, self._outer, slices, device)
        return placements.kept_rows(
            self.program, node, packed(rows, self.size), self._values[slices]
        )

    def _matrix(self, node: fx.Node, placement: Placement) -> fx.Node:
        return flattened(self.program, node, packed(placement, self.size))

    def _from_matrix(self, matrix: fx.Node, shape: Any, placement: Placement) -> fx.Node:
        own = packed_shape(shape, placement, self.size)
        return placements.rows_back(self.program, matrix, packed(placement, self.size), own)

    @contextlib.contextmanager
    def _standing_for(self, node: fx.Node) -> Iterator[None]:
        """The later passes find a narrowed op's derivative in the body as they do in the step."""
        with self.program.before(self.program.output, like=node):
            inner, outer = ir.notes(self.program.origin), ir.notes(node)
            inner.forward_op, inner.narrowed = outer.forward_op, outer.narrowed
            yield
