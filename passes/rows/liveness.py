"""Finds, backwards from the outputs, the rows that each op must compute.

1. An op computes the rows that its readers need, as far as those are not known to be zero. A sum
   over rows needs the rows whose terms are not zero.
2. It needs the same rows of its operands. An op without a rule needs them all.
3. Ops that are connected by values with missing rows run packed together, or not at all. They do
   if a matmul is among them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.placements import fineness, width_of
from amppass.passes.analysis.row_forms import Forms
from amppass.passes.analysis.row_ops import CHECKS, NLL, Form, items_of
from amppass.passes.analysis.row_slices import SPLITS, SPREADS, TAKES, Sliced
from amppass.passes.rows.attention import Attention, attention_at
from amppass.passes.rows.known import Known
from amppass.passes.rows.logits import rows_of_logits
from amppass.passes.rows.picks import Picks, rows_of_parts, rows_of_slice, slice_of_rows
from amppass.passes.rows.sets import (
    ALL,
    WHOLE,
    Rows,
    RowSet,
    Spread,
    intersection,
    is_fixed,
    is_within,
    keys_for,
    only,
    union,
)
from amppass.passes.rows.written_attention import Product, products_in
from amppass.passes.rows.zeros import Zeros

# By the number of an op's result.
Needs = dict[int, Rows]
_READ_MEMORY = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)


@dataclasses.dataclass
class Work:
    """An op runs on these rows. For a slice, they are those of its smaller tensor."""

    how: Form | Sliced | Attention
    set: RowSet


class Liveness:
    """With no `known` values, rows die only at slices, and their counts follow from the sizes."""

    def __init__(self, program: Program, known: Known | None) -> None:
        self._program, self.known, self._picks = program, known, Picks(program, known)
        self.products, self._forms = products_in(program, known), Forms(program)
        self.zeros = Zeros(program, known, self._forms, self.products, {})
        self._joint: dict[fx.Node, RowSet] = {}
        self._search()
        if joint := rows_of_logits(program, lambda x: self.work[x].set if x in self.work else ALL):
            self._joint = joint
            self._search()
        if widened := self._rows_of_forwards():
            self.zeros = Zeros(program, known, self._forms, self.products, widened)
            self._search()
        self._drop_cheap_regions()

    def _search(self) -> None:
        # By the softmax of an attention that is written out.
        self._queries: dict[fx.Node, RowSet] = {}
        self.work: dict[fx.Node, Work] = {}
        self.needs: dict[fx.Node, Rows] = {}
        # From each op to the operands of which it needs some rows only, and back.
        self._links: dict[fx.Node, set[fx.Node]] = collections.defaultdict(set)
        self._whole_reads: set[tuple[fx.Node, fx.Node]] = set()
        for node in reversed(self._program.graph.nodes):
            if node.target not in (operator.getitem, *CHECKS):
                self._visit(node)

    def reads_whole(self, reader: fx.Node, operand: fx.Node) -> bool:
        return (reader, operand) in self._whole_reads or reader not in self._kept

    def _rows_of_forwards(self) -> dict[fx.Node, RowSet]:
        """The derivative of an attention takes the rows of its forward, whose results it reads."""
        found = {}
        for node in self._program.find(ir.attention_backward):
            own, forward = self.work.get(node), self.work.get(ir.forward_of(node))  # type: ignore[arg-type]
            if own and forward and own.set != forward.set and is_within(own.set, forward.set):
                found[node] = forward.set
        return found

    def _need(self, reader: fx.Node, node: fx.Node, rows: Rows | None = None) -> None:
        rows = rows or WHOLE
        if rows.set != ALL:
            self._links[reader].add(ir.op_behind(node))
            self._links[ir.op_behind(node)].add(reader)
        else:
            self._whole_reads.add((reader, node))
        self.needs[node] = self._joined(self.needs.get(node), rows)

    def _joined(self, old: Rows | None, new: Rows) -> Rows:
        if old and old.placement != new.placement:
            return WHOLE
        rows = union(old.set, new.set) if old else new.set
        return Rows(new.placement, rows) if self._has_list(rows) else WHOLE

    def _has_list(self, rows: RowSet) -> bool:
        return rows != ALL and (self.known is not None or is_fixed(rows))

    def _visit(self, node: Any) -> None:
        items, needs = items_of(node), Needs()
        for item, index in items:
            if item in self.needs:
                needs[index] = self._joined(needs.get(index), self.needs[item])
        # A loss's derivative takes the total weight, but reads it only for a mean.
        if node.target in NLL and 0 in needs and not arguments(node)["reduction"]:
            needs.pop(1, None)
        is_checked = any(user.target in CHECKS for x, _ in items for user in x.users)
        if not needs and (is_checked or node in self.needs or ir.acts(node)):
            needs[0] = WHOLE
        if not needs:
            return
        if attention := attention_at(node, self.known):
            self._visit_attention(node, attention, needs.get(0, WHOLE))
        elif product := self.products.get(node):
            self._visit_product(node, product, needs[0])
        elif work := self._on_slice(node, needs) or self._on_rows(node, needs):
            # Run whole on operands that lack some rows, it is still right in those that count.
            if (joint := self._joint.get(node)) != ALL:
                work = self.work[node] = Work(work.how, union(joint or work.set, work.set))
            for operand, rows in _operands(node, work):
                self._need(node, operand, self._selected(node, operand, rows))
        else:
            for operand in value_inputs(node):
                self._need(node, operand, self._picked(node, operand, needs))
                if ir.packet(node) in _READ_MEMORY:
                    self._need(node, ir.base_of(operand))

    def _on_slice(self, node: Any, needs: Needs) -> Work | None:
        if node.target not in (*TAKES, *SPREADS):
            return None
        rows = needs[0] if node.target in TAKES else self.zeros.values.get(node.args[0], WHOLE)
        found = self._has_list(rows.set) and slice_of_rows(node, rows.placement)
        return Work(found, rows.set) if found else None

    def _on_rows(self, node: fx.Node, needs: Needs) -> Work | None:
        form, rows = self._wanted(node, needs)
        sparse = self.zeros.ops.get(node)
        if sparse and form == sparse.form:
            both = intersection(rows, sparse.set)
            rows = both if self._has_list(both) else rows
        elif sparse and self._has_list(sparse.set):
            # A view that is needed whole costs nothing, and has to share the memory of its base.
            is_finer = sparse.form.fineness() > form.fineness() if form else not ir.is_view(node)
            form, rows = sparse[:2] if is_finer else (form, rows)
        return Work(form, rows) if form and not self._is_mask(node, form) else None

    def _wanted(self, node: fx.Node, needs: Needs) -> tuple[Form | None, RowSet]:
        index, first = next(iter(needs.items()))
        form = self._forms.for_result(node, first.placement, index) if first.placement else None
        if not form or any(need.placement != form.results[i] for i, need in needs.items()):
            return None, ALL
        rows = functools.reduce(union, (need.set for need in needs.values()))
        return (form, rows) if self._has_list(rows) else (None, ALL)

    def _is_mask(self, node: fx.Node, form: Form) -> bool:
        """Labels and masks are small, and are computed whole to find the rows anyway."""
        if not (self.known and node in self.known and ir.dtype_of(node)):
            return False
        return not form.results[0] or width_of(ir.val(node).shape, form.results[0]) == 1

    def _picked(self, node: Any, operand: fx.Node, needs: Needs) -> Rows | None:
        """What an op that runs whole reads of an operand."""
        if node.target in TAKES and operand is node.args[0]:
            return rows_of_slice(node)
        if node.target in SPLITS and operand is node.args[0]:
            return rows_of_parts(node, needs)
        if node.target is aten.index.Tensor and operand not in node.args[1]:
            return self._picks.indexed(operand, node.args[1])
        return self._selected(node, operand, None)

    def _selected(self, node: fx.Node, operand: fx.Node, rows: Rows | None) -> Rows | None:
        """A `where` reads each of its values in the rows that take it."""
        found = [taken for value, taken in self._picks.selected(node) if value is operand]
        if len(found) != 1 or not found[0] or node.args.count(operand) > 1:
            return rows
        form = self._forms.for_result(node, found[0].placement)
        given = next((x for x in form.operands if x.node is operand), None) if form else None
        if not form or not given or given.shape or not given.placement:
            return rows
        # Rows of the same kind are packed already, and a further list would gain little.
        is_finer = not rows or fineness(given.placement) > fineness(rows.placement)
        return Rows(given.placement, found[0].set) if is_finer else rows

    def _visit_attention(self, node: Any, attention: Attention, need: Rows) -> None:
        q, k, v, mask = attention.args[:4]
        is_forward = node.target is ir.attention
        rows = need if is_forward else self.zeros.values.get(node.args[0], WHOLE)
        queries = Rows(attention.queries, rows.set if rows.placement == attention.queries else ALL)
        keys = Rows(attention.keys, keys_for(queries.set, attention.sight))
        if not is_forward:
            spread = (self.zeros.values.get(item) for item, index in items_of(node) if index)
            keys = next(filter(None, spread), keys)
        if queries.set != ALL and keys.set != ALL and is_within(queries.set, keys.set):
            self.work[node] = Work(attention, keys.set)
        for operand in (q, *node.args[: 2 * (not is_forward)]):
            self._need(node, operand, queries)
        for operand in (k, v):
            self._need(node, operand, keys)
        if mask:
            self._need(node, mask)

    def _visit_product(self, node: fx.Node, product: Product, need: Rows) -> None:
        """The matmul that makes the scores comes last, and serves the queries of all the others."""
        if product.gradient:
            queries = self.zeros.queries_with_gradient(product)
        elif product.result:
            queries = need.set if need.placement == product.result.placement else ALL
        else:
            queries = self._queries.get(product.softmax, ALL)
        self._queries[product.softmax] = union(self._queries.get(product.softmax, queries), queries)
        thin = {each.node: product.rows_of(each, queries) for each in product.operands}
        for operand in node.all_input_nodes:
            self._need(node, operand, thin.get(operand))

    def _drop_cheap_regions(self) -> None:
        heavy = [node for node in self.work if ir.is_heavy(node)]
        self._kept = ir.reachable(heavy, self._links.__getitem__)
        self.work = {node: self.work[node] for node in sorted(self._kept & self.work.keys())}


def _operands(node: Any, work: Work) -> list[tuple[fx.Node, Rows | None]]:
    if isinstance(how := work.how, Sliced):
        spread = Rows(how.whole, only(Spread(work.set, how.slice)))
        own = spread if node.target in TAKES else Rows(how.part, work.set)
        found: list[Any] = [(node.args[0], own)]
    else:
        assert isinstance(how, Form)
        found = [
            (x.node, Rows(x.placement, work.set) if x.placement and not x.shape else None)
            for x in how.operands
        ]
    return found + [(x, None) for x in node.all_input_nodes if not ir.dtype_of(x)]
