"""Computes only the rows that the step uses, as when a classifier reads one token of many.

1. The gradient of a slice is zero in all other rows, and so is all that is homogeneous in it.
   Those ops run on the slice's rows alone.
2. So does an op whose readers all take just these rows, back to the last op that mixes rows.
3. A dropout still draws for every row, so that the random numbers stay the same.

    select(gelu(mm(x, w)), 0, i)      ->      gelu(mm(x[i : i + 1], w))[0]
"""

from __future__ import annotations

import collections
import heapq
import operator
from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.row_axes import RESHAPES, Cut, Rows, cut_at
from amppass.passes.analysis.scale_degrees import Degrees

# Picking rows copies them, which pays only if it leaves out enough.
MAX_SHARE = 0.5
_PICKS = (aten.select.int, aten.slice.Tensor)
_SPREADS = (aten.select_backward.default, aten.slice_backward.default)
_REINTERPRETATIONS = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)


def leave_out_unused_rows(program: Program) -> None:
    if program.shape_env.var_to_range or any(map(program.find, _REINTERPRETATIONS)):
        return
    ends = collections.defaultdict(list)
    for node in sorted(node for op in (*_PICKS, *_SPREADS) for node in program.find(op)):
        if rows := _rows_of(node):
            ends[rows].append(node)
    for rows, nodes in ends.items():
        cuts = _Search([n for n in nodes if n.users and _rows_of(n) == rows], rows).cuts
        if any(map(ir.is_heavy, cuts)):
            _Rewrite(program, cuts).run()


def _rows_of(node: Any) -> Rows | None:
    whole, *args = node.args
    shape = ir.val(whole if node.target in _PICKS else node).shape
    dim, *bounds = (args if node.target in _PICKS else args[1:]) or [0]
    every = range(shape[dim])
    if node.target in (_PICKS[0], _SPREADS[0]):
        taken = every[bounds[0] :][:1]
    else:
        taken = every[slice(*[*bounds, None, None][:3])]
    if taken.step != 1 or 0 in shape or not 0 < len(taken) <= MAX_SHARE * len(every):
        return None
    return Rows(range(len(shape))[dim], 1, len(every), taken.start, taken.stop)


class _Search:
    """Finds the ops that can be cut to the rows of some slices, and of their gradients."""

    def __init__(self, ends: list[fx.Node], rows: Rows) -> None:
        self.cuts = {n: Cut({0: rows}, None) if n.target in _PICKS else Cut({}, rows) for n in ends}
        self._follow_zeros([node for node in ends if node.target in _SPREADS])
        self._follow_needs([arg for node in self.cuts for arg in node.all_input_nodes])
        for node in sorted(self.cuts):
            if node.target in (operator.getitem, *_PICKS) and node.args[0] not in self.cuts:
                del self.cuts[node]

    def _follow_zeros(self, spreads: list[fx.Node]) -> None:
        degrees = Degrees(dict.fromkeys(spreads, 1))
        pending = sorted(user for node in spreads for user in node.users)
        while pending:
            node = heapq.heappop(pending)
            sparse = {
                position: self.cuts[arg].result
                for position, arg in enumerate(node.args)
                if isinstance(arg, fx.Node) and degrees[arg]
            }
            cut = sparse and node not in self.cuts and cut_at(node, *next(iter(sparse.items())))  # type: ignore[arg-type]
            if not cut or not sparse.items() <= cut.arguments.items():
                continue
            if node.target in (ir.scale, ir.unscale) or degrees.derive(node) in (1, 2):
                self.cuts[node] = cut
                if cut.result:
                    degrees[node] = 1
                    for user in node.users:
                        heapq.heappush(pending, user)

    def _follow_needs(self, pending: list[fx.Node]) -> None:
        while pending:
            node = pending.pop()
            if node in self.cuts or not (rows := self._needed(node)):
                continue
            if dropout := _dropout_of(node):
                pending.append(dropout.all_input_nodes[0])
            elif cut := cut_at(node, None, rows):
                self.cuts[node] = cut
                pending += node.all_input_nodes

    def _needed(self, node: fx.Node) -> Rows | None:
        """The rows that all of its readers have been cut to."""
        found: set[Rows | None] = set()
        for user in node.users:
            if user.target is ir.overflow_check or node not in value_inputs(user):
                continue
            if user.target is aten.native_dropout.default:
                found |= {self._needed(item) for item in user.users if _dropout_of(item)}
            elif user in self.cuts and node not in user.kwargs.values():
                rows = self.cuts[user].arguments
                found |= {rows.get(p) for p, arg in enumerate(user.args) if arg is node}
            else:
                return None
        return found.pop() if len(found) == 1 else None


def _dropout_of(node: Any) -> fx.Node | None:
    is_first = node.target is operator.getitem and node.args[1] == 0
    return node.args[0] if is_first and node.args[0].target is aten.native_dropout.default else None


class _Rewrite:
    def __init__(self, program: Program, cuts: dict[fx.Node, Cut]) -> None:
        self._program, self._cuts = program, cuts
        # By what stands for a tensor in full: some of its rows.
        self._parts: dict[tuple[fx.Node, Rows], fx.Node] = {}

    def run(self) -> None:
        for node in sorted(self._cuts):
            rows = self._cuts[node].result
            with self._program.before(node):
                whole = part = self._on_rows(node)
                if ir.dtype_of(node):
                    whole = self._spread(part, rows, ir.val(node).shape) if rows else part
                    whole = self._program.laid_out_like(whole, ir.val(node))
            part.meta = node.meta | {"val": ir.val(part)}
            for user in list(node.users):
                user.replace_input_with(node, part if user.target is ir.overflow_check else whole)
            if rows:
                self._parts[whole, rows] = part
        self._program.remove_dead_code()

    def _on_rows(self, node: fx.Node) -> fx.Node:
        emit, cut, value = self._program.emit, self._cuts[node], ir.val(node)
        args = [
            self._pick(arg, cut.arguments[p]) if p in cut.arguments else arg
            for p, arg in enumerate(node.args)
        ]
        if node.target in (*_PICKS, *_SPREADS) or ir.packet(node) in {*RESHAPES, aten.expand}:
            op = node.target if ir.packet(node) is aten.expand else aten.reshape.default
            return emit(op, args[0], cut.result.shrunk(value.shape) if cut.result else value.shape)
        return emit(node.target, *args, **node.kwargs)

    def _pick(self, node: Any, rows: Rows) -> fx.Node:
        if (node, rows) not in self._parts:
            emit, shape = self._program.emit, ir.val(node).shape
            apart = emit(aten.reshape.default, node, rows.unmerged(shape, rows.length))
            part = emit(aten.slice.Tensor, apart, rows.dim + 1, rows.start, rows.end)
            # The kernel of layer norm's derivative ignores the strides of its statistics.
            part = emit(aten.contiguous.default, part)
            self._parts[node, rows] = emit(aten.reshape.default, part, rows.shrunk(shape))
        return self._parts[node, rows]

    def _spread(self, part: fx.Node, rows: Rows, shape: Any) -> fx.Node:
        """Zeros around the rows."""
        emit = self._program.emit
        apart = emit(aten.reshape.default, part, rows.unmerged(shape, rows.end - rows.start))
        padding = [0, 0] * (len(shape) - rows.dim) + [rows.start, rows.length - rows.end]
        return emit(aten.reshape.default, emit(aten.constant_pad_nd.default, apart, padding), shape)
