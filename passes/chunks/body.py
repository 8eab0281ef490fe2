"""Builds the graph that a loop runs on each chunk, backwards from the values that it must give."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.passes.chunks.frames import Frame, Slice, as_matrix, frame_of, rows_taken
from amppass.passes.chunks.rules import MixesRows, on_rows, result_of, summed_over_rows


class Exit(NamedTuple):
    """A small result that is made from logits. With a `source`, it sums the rows of that."""

    node: fx.Node
    frame: Frame
    source: fx.Node | None = None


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
            self.rows(matrix, frame_of(ir.val(matrix), (), 1))

    def outputs_for(self, exit: Exit) -> tuple[fx.Node, ...]:
        with self._standing_for(exit.node):
            if exit.source:
                return summed_over_rows(self, exit.node, exit.source, exit.frame)
            return (on_rows(self, exit.node, exit.frame),)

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

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.program.emit(op, *args, **kwargs)

    def rows(self, node: Any, frame: Frame, shape: Any = None) -> fx.Node:
        key = node, frame, repr(shape)
        if key not in self._values:
            self._values[key] = self._rows(node, frame, shape)
        return self._values[key]

    def _rows(self, node: Any, frame: Frame, shape: Any) -> fx.Node:
        value, outer = result_of(node), self._outer
        width = 1 if frame.dim is None else (shape or value.shape)[frame.dim]
        if type(width) is not int:
            raise MixesRows
        if shape is None and (node in self._dependent or width >= self._least_width):
            with contextlib.suppress(MixesRows), self._standing_for(node):
                return on_rows(self, node, frame)
        if not ir.dtype_of(node):
            raise MixesRows

        def make() -> fx.Node:
            whole = node if shape is None else outer.emit(aten.expand.default, node, shape)
            return as_matrix(outer, whole, frame)

        given = self._input(node.name, [self.size, width], value.dtype, value.device)
        self.split[given] = node, make
        return given

    def shared(self, node: Any) -> fx.Node:
        if node.target is aten.t.default:  # or the loop would copy a weight into the other layout
            return self.emit(node.target, self.shared(node.args[0]))
        if node not in self._values:
            value = ir.val(node)
            if not all(type(size) is int for size in value.shape):
                raise MixesRows
            self._values[node] = self._input(node.name, value.shape, value.dtype, value.device)
            self.common[self._values[node]] = node
        return self._values[node]

    def taken(self, slices: tuple[Slice, ...]) -> fx.Node:
        if slices not in self._values:
            device = self.program.device
            given = self._values[slices] = self._input(
                "is_taken", [self.size, 1], torch.bool, device
            )
            self.split[given] = None, functools.partial(rows_taken, self._outer, slices, device)
        return self._values[slices]

    @contextlib.contextmanager
    def _standing_for(self, node: fx.Node) -> Iterator[None]:
        """The later passes find a narrowed op's derivative in the body as they do in the step."""
        with self.program.before(self.program.output, like=node):
            inner, outer = ir.notes(self.program.origin), ir.notes(node)
            inner.forward_op, inner.narrowed = outer.forward_op, outer.narrowed
            yield
