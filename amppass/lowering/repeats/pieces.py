"""Says which nodes each piece of a graph computes, and which run between the pieces.

1. A value that Inductor would store belongs to the piece that it lies in. Any other is computed
   again by each piece that reads it, as Inductor would inline it. So pieces exchange only what is
   in memory anyway.
2. A launch that writes in place and a collective run between two pieces, where they keep their
   order. So do the allocations and the copies that prepare their operands.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
from typing import Any

from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.lowering.repeats.cuts import piece_numbers
from amppass.passes.analysis.gradient_flow import SHAPE_ONLY
from amppass.passes.analysis.stored_values import is_alias, kernels_of, readers
from amppass.passes.rows.known import forget_shape_operand

# A stack has an operand for each parameter, and Inductor would write a kernel for each operand.
MIN_WIDE_STACK = 32
_ALLOCATIONS = (aten.empty_permuted.default, aten.empty_strided.default, aten.zeros.default)


@dataclasses.dataclass
class Stretch:
    """Stored values that follow one another."""

    nodes: list[fx.Node]
    # Otherwise they run between two pieces.
    is_piece: bool


class Pieces:
    def __init__(self, program: Program) -> None:
        numbers = piece_numbers(program)
        for node in program.nodes:
            if _has_like(node) and numbers[node.all_input_nodes[0]] != numbers[node]:
                forget_shape_operand(program, node)
        self._nodes = program.nodes
        self._places = {node: place for place, node in enumerate(self._nodes)}
        # By each node that runs between pieces, the launch in front of which it does.
        self._between = self._find_between()
        # The inputs of the graph, and all values that are computed only once.
        self.stored = self._find_stored(program)
        self._last_reads = self._store_across_writes()
        self.stretches = self._find_stretches(piece_numbers(program))

    def is_last_read(self, node: fx.Node) -> bool:
        """Whether the node may take over the memory of its first operand."""
        base = ir.base_of(node.all_input_nodes[0])
        is_own = base.op == "call_function" and not ir.is_collective(base)
        return is_own and node in self._between and self._last_reads[base] == self._places[node]

    def _find_between(self) -> dict[fx.Node, fx.Node]:
        between: dict[fx.Node, fx.Node] = {}
        launch: fx.Node | None = None
        for node in reversed(self._nodes):
            if _is_launch(node):
                launch = between[node] = node
                between |= {item: node for item in node.users if item.target is operator.getitem}
            elif launch and _prepares(node) and min(readers(node), default=None) in between:
                between[node] = launch
        return between

    def _find_stored(self, program: Program) -> set[fx.Node]:
        stored = {node for node in kernels_of(program, fused=True) if not _is_free(node)}
        stored.update(self._between)
        for node in (*self._between, program.output):
            stored.update(base for base in map(ir.base_of, node.all_input_nodes) if _holds(base))
        written = {base for node in self._nodes for base in written_by(node)}
        for node in self._nodes:
            is_drawn = ir.is_random(ir.op_behind(node))
            has_own_size = not _holds(node) and _torch.depends_on_data(_sizes_of(node))
            if is_drawn or has_own_size or _is_part_of_an_input(node, written):
                stored.add(node)
        return stored - {program.output}

    def _store_across_writes(self) -> dict[fx.Node, int]:
        """A value cannot be computed again once its operand has been overwritten.

        Returns where each value is last read, directly or through values that are not stored.
        """
        writes, last_reads = collections.defaultdict(list), dict[fx.Node, int]()
        for node in reversed(self._nodes):
            place = last_reads.setdefault(node, self._places[node])
            for base in written_by(node):
                writes[base].append(self._places[node])
            bases = () if is_alias(node) else map(ir.base_of, node.all_input_nodes)
            is_overwritten = any(at < place for base in bases for at in writes.get(base, ()))
            if is_overwritten and not _sizes_of(node):
                self.stored.update([node], (n for n in node.users if ir.op_behind(n) is node))
            is_read_here = node in self.stored and not is_alias(node)
            for operand in node.all_input_nodes:
                at = self._places[node] if is_read_here else place
                last_reads[operand] = max(last_reads.get(operand, 0), at)
        return last_reads

    def _find_stretches(self, numbers: dict[fx.Node, int]) -> list[Stretch]:
        groups: dict[tuple[int, int], list[fx.Node]] = collections.defaultdict(list)
        keys: dict[fx.Node, tuple[int, int]] = {}
        launches = 0
        for node in self._nodes:
            launches += self._between.get(node) is node
            keys[node] = keys.get(ir.op_behind(node), (2 * launches, numbers[node]))
        for node in self._nodes:
            if launch := self._between.get(node):
                groups[keys[launch][0] - 1, 0].append(node)
            elif node in self.stored and node.op == "call_function" and not is_alias(node):
                groups[keys[node]].append(node)
        return [Stretch(groups[key], is_piece=key[0] % 2 == 0) for key in sorted(groups)]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The values whose memory the node writes."""
    if not isinstance(node.target, _torch.OpOverload) or not _torch.schema(node.target).is_mutable:
        return []
    given, found = arguments(node), list[fx.Node]()
    for each in _torch.schema(node.target).arguments:
        if each.alias_info and each.alias_info.is_write:
            fx.map_arg(given[each.name], found.append)
    return list(map(ir.base_of, found))


def _has_like(node: fx.Node) -> bool:
    """Whether it takes only the shape of its first operand, which it must not keep alive."""
    return ir.packet(node) in SHAPE_ONLY and ir.packet(node) is not aten.sym_size


def _is_launch(node: Any) -> bool:
    if node.target is aten.stack.default:
        return len(node.args[0]) >= MIN_WIDE_STACK and not ir.val(node.args[0][0]).ndim
    return ir.is_collective(node) or (bool(written_by(node)) and not ir.is_write(node))


def _prepares(node: fx.Node) -> bool:
    if node.target is aten.clone.default:
        return not node.kwargs and symbols.is_contiguous(ir.val(node.args[0]))
    return ir.is_unwritten(node) or node.target in _ALLOCATIONS


def _holds(node: fx.Node) -> bool:
    return isinstance(ir.val(node), Tensor)


def _is_free(node: fx.Node) -> bool:
    """Memory that nothing writes, or a result of an op that is no tensor."""
    is_item = node.target is operator.getitem and not _holds(node)
    return is_item or ir.is_unwritten(node) or node.target is aten.empty_permuted.default


def _sizes_of(node: fx.Node) -> list[Any]:
    return [value] if isinstance(value := ir.val(node), symbols.SYMBOLIC) else []


def _is_part_of_an_input(node: Any, written: set[fx.Node]) -> bool:
    """A piece is given such a part as it is, so that it need not know which one it has."""
    if node.target not in (aten.slice.Tensor, aten.select.int):
        return False
    base = ir.base_of(node)
    is_given = base.op == "placeholder" or ir.is_collective(base)
    is_fixed = base not in written and not _torch.depends_on_data(ir.val(node))
    return is_given and is_fixed and symbols.is_contiguous(ir.val(node))
