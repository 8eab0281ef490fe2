"""Gives a node of the backward pass copies of the ops that its operand comes from.

1. A value is computed again in front of its first reader, and serves the later ones too.
2. Inductor would fuse such a copy with the forward's kernel, which reads the same tensor. So a copy
   can wait: it also reads one element of the anchor, which is the last matmul before it.
3. Under a limit on memory, any two loops that read one value are kept apart in the same way.

    h = gelu(a); ...; mm(g, h)      ->      h = gelu(a); ...; mm(g, gelu(where(g[0, 0] != 0, a, a)))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.passes.analysis.stored_values import is_alias, is_fusable


def is_anchor(node: fx.Node) -> bool:
    """Whether it is the first result of a kernel that Inductor fuses with nothing."""
    op = ir.op_behind(node)
    is_library = ir.is_heavy(op) or ir.is_attention_kernel(op) or op.target is ir.call
    is_first = is_library and (op is node or node.args[1] == 0)
    return bool(is_first and ir.dtype_of(node) and symbols.known_positive(ir.val(node).numel()))


class Recomputer:
    """It copies ops back to the values that `is_held` accepts. `waits` is for Inductor's graphs."""

    def __init__(self, program: Program, is_held: Callable[[fx.Node], bool], waits: bool) -> None:
        self._program, self._is_held, self._waits = program, is_held, waits
        self._flags: dict[fx.Node, fx.Node] = {}
        self.anchor: fx.Node | None = None
        self.copies: dict[fx.Node, fx.Node] = {}
        # All that the readers have needed, the held values included.
        self.read: set[fx.Node] = set()

    def readers(self, is_reader: Callable[[fx.Node], Any]) -> Iterator[fx.Node]:
        """Goes through the graph. What the caller emits for a reader comes in front of that."""
        for node in self._program.nodes:
            if is_reader(node):
                with self._program.before(node):
                    yield node
            if is_anchor(node):
                self.anchor = node

    def serve(self, reader: fx.Node, operand: fx.Node) -> None:
        for node in sorted(ir.ancestors(operand, stop=self._is_at_hand)):
            self.read.add(node)
            if not (self._is_at_hand(node) or is_alias(node)):
                self.copies[node] = self._copy(node, waits=self._waits and is_fusable(node))
        reader.replace_input_with(operand, self._operand(operand, waits=False))

    def keep_apart(self, reader: fx.Node) -> None:
        """Inductor would merge the loops that read one value, and hold all their results at once.

        So a loop waits for the matmul that takes the result of the last one before it.
        """
        for operand in reader.all_input_nodes if self._waits and is_fusable(reader) else ():
            is_large = ir.dtype_of(operand) and ir.val(operand).ndim > 1
            earlier = (each for each in operand.users if is_large and each < reader)
            loop = max(filter(is_fusable, earlier), default=None)
            if loop and (anchor := self._anchor_between(loop, reader)):
                reader.replace_input_with(operand, self._waiting(operand, anchor))

    def _anchor_between(self, loop: fx.Node, reader: fx.Node) -> fx.Node | None:
        if ir.notes(loop).phase == "backward":
            return max(filter(is_anchor, ir.descendants_before([loop], reader)), default=None)
        # A gradient among its operands already keeps it out of the forward pass.
        is_free = all(ir.notes(each).phase == "forward" for each in reader.all_input_nodes)
        return self.anchor if is_free else None

    def after_anchor(self, node: fx.Node, anchor: Any = None) -> fx.Node:
        """The same value, which Inductor cannot read until the anchor has run."""
        emit, anchor = self._program.emit, anchor or self.anchor
        if anchor not in self._flags:
            corner = anchor
            for _ in range(ir.val(corner).ndim):
                corner = emit(aten.select.int, corner, 0, 0)
            self._flags[anchor] = emit(_torch.materialized, emit(aten.ne.Scalar, corner, 0))
        if ir.is_fp8(dtype := ir.val(node).dtype):  # Inductor cannot select among such numbers
            bits = emit(aten.view.dtype, node, torch.uint8)
            return emit(aten.view.dtype, self.after_anchor(bits, anchor), dtype)
        return emit(aten.where.self, self._flags[anchor], node, node)

    def _is_at_hand(self, node: fx.Node) -> bool:
        is_size = isinstance(ir.val(node), symbols.SYMBOLIC)
        return is_size or node in self.copies or (not is_alias(node) and self._is_held(node))

    def _copy(self, node: Any, waits: bool) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: self._operand(arg, waits))
        if (args, kwargs) == (node.args, node.kwargs) and is_alias(node):
            return node
        copy = self._program.add(node.target, args, kwargs, ir.val(node))
        copy.meta = node.meta | {"phase": "backward"}
        return copy

    def _operand(self, node: fx.Node, waits: bool) -> fx.Node:
        if node in self.copies:
            return self.copies[node]
        if is_alias(node):
            return self._copy(node, waits)
        return self._waiting(node, self.anchor) if waits else node

    def _waiting(self, node: fx.Node, anchor: fx.Node | None) -> fx.Node:
        value = ir.val(node)
        if not (anchor and ir.dtype_of(node) and value.device == ir.val(anchor).device):
            return node
        same = self.after_anchor(node, anchor)
        return same if symbols.known_equal(ir.val(same).stride(), value.stride()) else node
