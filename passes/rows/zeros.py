"""Finds, forwards, the rows outside which a value is zero.

Zeros start at an ignored label, at a mask, and at the derivative of a slice or an index. They pass
through each op that treats every row by itself and is homogeneous in them, as a derivative is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.row_forms import Forms
from amppass.passes.analysis.row_ops import Form, Operand, items_of, reshaped_operand
from amppass.passes.analysis.row_slices import SPREADS
from amppass.passes.analysis.scale_degrees import ZEROS, Degrees, is_homogeneous
from amppass.passes.rows.attention import attention_at
from amppass.passes.rows.known import Known
from amppass.passes.rows.picks import PRODUCTS, Picks, rows_of_parts, rows_of_slice, slice_of_rows
from amppass.passes.rows.sets import (
    ALL,
    WHOLE,
    Rows,
    RowSet,
    Spread,
    intersection,
    keys_for,
    only,
    union,
)
from amppass.passes.rows.written_attention import Product


class Sparse(NamedTuple):
    """An op whose results, or whose terms of a sum, are zero outside these rows."""

    form: Form
    set: RowSet
    # Zeros in the rows of its operands are enough to make them so.
    inherits: bool


class Zeros:
    """`widened` gives the derivative of an attention more rows than its gradient would."""

    def __init__(
        self,
        program: Program,
        known: Known | None,
        forms: Forms,
        products: Mapping[fx.Node, Product],
        widened: Mapping[fx.Node, RowSet],
    ) -> None:
        self.values: dict[fx.Node, Rows] = {}
        self.ops: dict[fx.Node, Sparse] = {}
        self._known, self._picks, self._widened = known, Picks(program, known), widened
        self._all_zero, self._products, self._forms = Degrees(), products, forms
        for node in program.graph.nodes:
            if node.op == "call_function" and node.target is not operator.getitem:
                self._visit(node)

    def _visit(self, node: Any) -> None:
        if node.target not in (ir.scale, ir.unscale) and self._all_zero.derive(node) == ZEROS:
            self._all_zero[node] = ZEROS
        elif node.target is ir.attention_backward:
            self._visit_attention(node)
        elif product := self._products.get(node):
            if (result := product.result) and product.gradient:
                own = product.rows_of(result, self.queries_with_gradient(product))
                self.values |= {node: own} if own.set != ALL else {}
        elif rows := self._around_zeros(node):
            self.values[node] = rows
        elif found := self._sparse(node):
            self.ops[node] = found
            for item, index in items_of(node):
                if placement := found.form.results[index]:
                    self.values[item] = Rows(placement, found.set)

    def queries_with_gradient(self, product: Product) -> RowSet:
        assert product.gradient
        rows = self.values.get(product.gradient.node, WHOLE)
        return rows.set if rows.placement == product.gradient.placement else ALL

    def _visit_attention(self, node: Any) -> None:
        attention, rows = attention_at(node, self._known), self.values.get(node.args[0])
        if not attention:
            return
        queries = rows.set if rows and rows.placement == attention.queries else ALL
        keys = self._widened.get(node) or keys_for(queries, attention.sight)
        for item, index in items_of(node):
            rows = Rows(attention.keys, keys) if index else Rows(attention.queries, queries)
            if rows.set != ALL:
                self.values[item] = rows

    def _around_zeros(self, node: Any) -> Rows | None:
        """For the derivative of a slice, a split or an index."""
        if node.target is aten.index_put.default and self._all_zero[node.args[0]] == ZEROS:
            return self._picks.indexed(node, node.args[1])
        if node.target is aten.cat.default:
            parts = ((i, x) for i, x in enumerate(node.args[0]) if not self._is_zero(x))
            return rows_of_parts(node, {i: self.values.get(x, WHOLE) for i, x in parts})
        if node.target not in SPREADS:
            return None
        if not (rows := self.values.get(node.args[0])):
            return rows_of_slice(node)
        found = slice_of_rows(node, rows.placement)
        return found and Rows(found.whole, only(Spread(rows.set, found.slice)))

    def _sparse(self, node: fx.Node) -> Sparse | None:
        given = [(x, self.values[x]) for x in value_inputs(node) if x in self.values]
        forms = (self._forms.for_operand(node, x, rows.placement) for x, rows in given)
        own = list(self._own(node))
        # Of two ways to count rows, such as by sequence and by token, the finer one says more.
        form = max(filter(None, [*forms, *(x for x, _ in own)]), key=Form.fineness, default=None)
        if not form:
            return None
        placed = {x: rows.set for x, rows in given if Operand(x, rows.placement) in form.operands}
        if placed and ir.packet(node) in ir.MATMULS and not form.results[0]:
            # Whatever it adds to the sum, each term is a product.
            return Sparse(form, functools.reduce(intersection, placed.values()), inherits=True)
        inherited = self._inherited(node, placed)
        sets = [inherited, *(rows for other, rows in own if other == form)]
        rows = functools.reduce(intersection, sets)
        return Sparse(form, rows, inherited != ALL) if rows != ALL else None

    def _own(self, node: fx.Node) -> Any:
        """Yields the forms in which the op itself makes zeros, each with the other rows."""
        if labelled := self._picks.labelled(node):
            operand, rows = labelled
            yield self._forms.for_operand(node, operand, rows.placement), rows.set
        found = []
        if ir.packet(node) in PRODUCTS:
            found = [self._picks.masked(node, each) for each in node.all_input_nodes]
        elif selected := self._picks.selected(node):
            found = [
                rows
                for (_, rows), (other, _) in zip(selected, selected[::-1], strict=True)
                if self._is_zero(other)
            ]
        for rows in filter(None, found):
            yield self._forms.for_result(node, rows.placement), rows.set

    def _is_zero(self, value: Any) -> bool:
        return self._all_zero[value] == ZEROS if isinstance(value, fx.Node) else value == 0

    def _inherited(self, node: fx.Node, given: dict[fx.Node, RowSet]) -> RowSet:
        """A product is zero where one factor is, and a sum where all terms are."""
        if alone := [rows for x, rows in given.items() if self._is_homogeneous(node, [x])]:
            return functools.reduce(intersection, alone)
        is_sum = len(given) > 1 and self._is_homogeneous(node, list(given))
        return functools.reduce(union, given.values()) if is_sum else ALL

    def _is_homogeneous(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        # That holds for integers and bools too.
        if ir.packet(node) in (*PRODUCTS, aten.sum) or reshaped_operand(node):
            return True
        return is_homogeneous(node, operands, filter(self._is_zero, node.all_input_nodes))
