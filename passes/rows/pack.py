"""Runs each op on its live rows alone, packed one behind another.

1. Each set of rows that `liveness` finds gets a list. A value stays packed from op to op, and is
   gathered only where the list changes, as it does from the tokens to the labelled ones.
2. An op that mixes rows gets its operands back in their full shape.
3. An attention runs on packed sequences if its `Layout` allows that.
4. A dropout still draws for every row, so that the random numbers stay the same.
5. Without a `Packing`, the graph takes no lists. It then leaves out only what a slice drops.

    nll(mm(h, w), labels)      ->      nll(mm(h[rows], w), labels[rows])
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.passes.analysis import placements
from amppass.passes.analysis.placements import (
    first_axis,
    kept_rows,
    packed,
    packed_shape,
    row_count,
    sizes_from,
)
from amppass.passes.analysis.row_ops import (
    CHECKS,
    NLL,
    NLL_BACKWARD,
    Form,
    Operand,
    emit_on_rows,
    items_of,
)
from amppass.passes.analysis.row_slices import SPREADS, TAKES, Sliced
from amppass.passes.rows.attention import Attention
from amppass.passes.rows.demands import Demands, Layout, Packing, rows_in
from amppass.passes.rows.known import Known, empty_like, forget_shape_operand
from amppass.passes.rows.lists import LEAST_SIZE, Lists, RowList
from amppass.passes.rows.liveness import Liveness
from amppass.passes.rows.picks import rows_of_slice
from amppass.passes.rows.sets import Rows, RowSet, Spread, is_within, only

# The rows of an fp8 matmul are the length of the dot products in its weight's gradient.
FP8_MULTIPLE = 16


def pack_rows(program: Program, packing: Packing | None = None) -> None:
    if packing or any(rows_of_slice(node) for op in TAKES + SPREADS for node in program.find(op)):
        liveness = Liveness(program, Known(program) if packing else None)
        if liveness.work:
            _Packer(program, liveness, packing or Packing((), 1)).run()


class _Packed(NamedTuple):
    node: fx.Node
    rows: Rows
    has_zero_fillers: bool


class _Sequences(NamedTuple):
    """The inputs that tell a packed attention about a batch."""

    offsets: fx.Node
    before: fx.Node
    after: fx.Node
    sees: fx.Node | None


class _Packer:
    def __init__(self, program: Program, liveness: Liveness, packing: Packing) -> None:
        self._program, self._liveness, self._zeros = program, liveness, liveness.zeros
        demands = Demands(program, liveness)
        self._lists = Lists(program, demands.lists, packing.multiple)
        self._sequences: dict[fx.Node, _Sequences] = {}
        for nodes, layout in zip(demands.attentions.values(), packing.layouts, strict=True):
            if layout is not Layout.PADDED:
                self._sequences |= dict.fromkeys(nodes, self._sequences_for(nodes[0], layout))
        # All by the node of the old graph.
        self._packed: dict[fx.Node, _Packed] = {}
        self._whole: dict[fx.Node, fx.Node] = {}
        self._taken: dict[Any, fx.Node] = {}
        self._kernels: dict[fx.Node | None, list[fx.Node]] = {}

    def _sequences_for(self, node: fx.Node, layout: Layout) -> _Sequences:
        lists, work = self._lists, self._liveness.work[node]
        offsets = lists.add_input("offsets", [lists.new_size(16)], torch.int32)
        before, after = (lists.add_input(x, lists.new_size(64), None) for x in ("before", "after"))
        if layout is Layout.PACKED:
            return _Sequences(offsets, before, after, None)
        sees = lists.add_input("sees", [lists.count_of(work.set)], torch.bool)
        return _Sequences(offsets, before, after, sees)

    def run(self) -> None:
        program, replaced = self._program, dict[fx.Node, None]()
        end = next(iter(program.writes), program.output)
        for node in program.nodes:
            work = self._liveness.work.get(node)
            with program.before(min(node, end), like=node):
                if node.target is operator.getitem and node.args[0] in replaced:
                    pass
                elif work and isinstance(work.how, Form):
                    self._pack_op(node, work.how, work.set)
                elif work and isinstance(work.how, Sliced):
                    self._pack_slice(node, work.how, work.set)
                elif work and isinstance(work.how, Attention) and node in self._sequences:
                    self._pack_attention(node, work.how, work.set)
                else:
                    self._leave_whole(node)
                    continue
            replaced[node] = None
        for node in reversed(replaced):
            program.graph.erase_node(node)
        program.remove_dead_code()

    def _leave_whole(self, node: fx.Node) -> None:
        if node.target in CHECKS and (found := self._packed.get(node.args[0])):  # type: ignore[arg-type]
            node.update_arg(0, found.node)
        for operand in node.all_input_nodes[:1]:
            if operand in self._packed or operand not in self._liveness.needs:
                forget_shape_operand(self._program, node)
        for operand in node.all_input_nodes:
            if (whole := self._whole_of(operand)) is not operand:
                node.replace_input_with(operand, whole)

    def _list(self, rows: Rows) -> RowList:
        return self._lists.of(rows.set, row_count(rows.placement))

    def _whole_of(self, node: fx.Node) -> fx.Node:
        if node not in self._whole and (found := self._packed.get(node)):
            own, zeros = self._list(found.rows), self._has_zeros(node, found.rows)
            self._whole[node] = own.unpack(found.node, ir.val(node), found.rows.placement, zeros)
        return self._whole.get(node, node)

    def _take(self, node: fx.Node, rows: Rows, shape: tuple[Any, ...] | None = None) -> fx.Node:
        """These rows of a value. If it is known to be zero elsewhere, so are its fillers."""
        if (key := (node, rows, shape)) in self._taken:
            return self._taken[key]
        program, own, found = self._program, self._list(rows), self._packed.get(node)
        if shape:
            sizes = sizes_from(program, shape)
            whole = program.emit(aten.expand.default, self._whole_of(node), sizes)
            return self._taken.setdefault(key, own.gather(whole, rows.placement))
        if found and found.rows == rows:
            taken = found.node
        elif found and found.rows.placement == rows.placement:
            zeros = self._has_zeros(node, rows) and not is_within(rows.set, found.rows.set)
            source = self._list(found.rows)
            taken = own.gather_from(source, found.node, ir.val(node), rows.placement, zeros)
        else:
            taken = own.gather(self._whole_of(node), rows.placement)
        is_clean = found and found.rows == rows and found.has_zero_fillers
        if self._has_zeros(node, rows) and not is_clean:
            taken = own.with_fillers(taken, rows.placement, 0)
        return self._taken.setdefault(key, taken)

    def _has_zeros(self, node: fx.Node, rows: Rows) -> bool:
        return node in self._zeros.values and self._zeros.values[node].placement == rows.placement

    def _operand(self, node: fx.Node, given: Operand, rows: RowSet) -> fx.Node:
        if not given.placement:
            return self._whole_of(given.node)
        own = Rows(given.placement, rows)
        taken = self._take(given.node, own, given.shape)
        if node.target in NLL | NLL_BACKWARD and given.node is arguments(node)["target"]:
            ignored = arguments(node)["ignore_index"]
            return self._list(own).with_fillers(taken, given.placement, ignored)
        return taken

    def _pack_op(self, node: fx.Node, form: Form, rows: RowSet) -> None:
        program, own = self._program, self._lists.of(rows, rows_in(self._liveness.work[node]))
        operands = [self._operand(node, each, rows) for each in form.operands]
        if node.target is aten.native_dropout.default:
            results = self._dropout(node, operands[0], Rows(form.results[0] or (), rows))
        else:
            new = emit_on_rows(program, node, form, operands, own.count)
            if new not in operands:
                new.meta = node.meta | {"val": ir.val(new)}
            said = ir.notes(new)
            if said.fp8 and not symbols.known_equal(own.count % FP8_MULTIPLE, 0):
                said.fp8, said.not_fp8 = False, "it runs on the few rows of a slice"
            results = {i: new if x is node else program.item(new, i) for x, i in items_of(node)}
        sparse = self._zeros.ops.get(node)
        inherits = sparse is not None and sparse.form == form and sparse.inherits
        is_clean = inherits or node.target in NLL_BACKWARD
        for item, index in items_of(node):
            if placement := form.results[index]:
                self._packed[item] = _Packed(results[index], Rows(placement, rows), is_clean)
            else:
                self._whole[item] = program.laid_out_like(results[index], ir.val(item))

    def _dropout(self, node: Any, operand: fx.Node, rows: Rows) -> dict[int, fx.Node]:
        program, (given, share, trains) = self._program, node.args
        ones = program.emit(aten.ones_like.default, empty_like(program, ir.val(given)))
        draw = program.emit(node.target, ones, share, trains)
        is_kept = self._list(rows).gather(program.item(draw, 1), rows.placement)
        gain = 1.0 if trains is False else 1 / (1 - share) if share < 1 else 0.0
        dropped = program.emit(aten.native_dropout_backward.default, operand, is_kept, gain)
        return {0: dropped, 1: is_kept}

    def _pack_slice(self, node: Any, sliced: Sliced, rows: RowSet) -> None:
        """Both lists have the same rows in the same order, so only the shape changes."""
        pair = Rows(sliced.whole, only(Spread(rows, sliced.slice))), Rows(sliced.part, rows)
        (before, after), program = pair if node.target in TAKES else pair[::-1], self._program
        count, taken = self._list(before).count, self._take(node.args[0], before)
        flat = placements.rows_first(program, taken, packed(before.placement, count))
        shape = packed_shape(ir.val(node).shape, after.placement, count)
        new = placements.rows_back(program, flat, packed(after.placement, count), shape)
        self._packed[node] = _Packed(new, after, self._has_zeros(node.args[0], before))

    def _pack_attention(self, node: Any, attention: Attention, live: RowSet) -> None:
        program, emit, rows = self._program, self._program.emit, Rows(attention.queries, live)
        offsets, *window, sees = self._sequences[node]

        def by_row(operand: fx.Node) -> fx.Node:
            heads_first = emit(aten.squeeze.dim, self._take(operand, rows), 0)
            return emit(aten.contiguous.default, emit(aten.transpose.int, heads_first, 0, 1))

        def seeing(value: fx.Node) -> fx.Node:
            return kept_rows(program, value, first_axis(value), sees) if sees else value

        *qkv, _, dropout, _, scale = attention.args[:7]
        reach = (emit(operator.sub, each, LEAST_SIZE) for each in window)
        sequences = offsets, ir.val(qkv[0]).shape[2], *reach, dropout, scale
        if node.target is ir.attention:
            kernel = emit(ir.packed_attention, *map(by_row, qkv), *sequences)
            self._kernels[node] = [program.item(kernel, index) for index in range(3)]
            results = [seeing(self._kernels[node][0])]
        else:
            tensors = seeing(by_row(node.args[0])), *map(by_row, qkv)
            saved = self._kernels[ir.forward_of(node)]
            kernel = emit(ir.packed_attention_backward, *tensors, *saved, *sequences)
            results = [program.item(kernel, index) for index in range(3)]
        new, old = ir.notes(kernel), ir.notes(node)
        new.site, new.precision = old.site, old.precision
        for item, index in items_of(node):
            result = emit(aten.unsqueeze.default, emit(aten.transpose.int, results[index], 0, 1), 0)
            self._packed[item] = _Packed(result, rows, node.target is ir.attention_backward)
