"""Has the backward pass compute again all that it reads of the forward, but for some held values.

1. A value is computed again in front of its first reader, and serves the later ones too.
2. Inductor must store just the held values. So those that it might inline are `materialized`, and
   the backward pass gets copies of all elementwise work on them.
3. Inductor would fuse such a copy with the forward's kernel, which reads the same tensor. So the
   copy also reads one element of the last matmul before it.

    h = gelu(a); ...; mm(g, h)      ->      h = gelu(a); ...; mm(g, gelu(where(g[0, 0] != 0, a, a)))
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.lowering.memory.choice import can_repeat, is_backward, lasting_values
from amppass.lowering.memory.kernels import is_alias, is_elementwise, is_fusable, readers
from amppass.lowering.memory.timeline import Footprint


def apply_masks_separately(program: Program) -> None:
    """A dropout's result can then be computed again from its mask."""
    for node in program.find(aten.native_dropout.default):
        given: Any = node.args
        x, share, trains = given
        items = {item.args[1]: item for item in node.users}
        if len(items) == 2 and trains and isinstance(share, float) and share < 1:
            mask = next((n for n in items[1].users if n.target is _torch.materialized), items[1])
            for early in dict.fromkeys([mask, items[1]]):  # the result may be used in front of them
                node.append(early)
            with program.after(items[0]):
                kept = program.emit(aten.mul.Tensor, x, mask)
                program.replace_uses(items[0], aten.mul.Tensor, kept, 1 / (1 - share))
    program.remove_dead_code()


def recompute(program: Program, fused: bool, dropped: Collection[int]) -> None:
    """`dropped` are the places in the graph of the values that are no longer held."""
    footprint, nodes = Footprint(program, fused), program.nodes
    held, fixed = lasting_values(footprint)
    kept = set(held).difference(nodes[place] for place in dropped) | fixed
    copier = _Copier(program, kept, fused)
    for node in nodes:
        if is_backward(node) and not is_alias(node):
            with program.before(node):
                for arg in node.all_input_nodes:
                    node.replace_input_with(arg, copier.value_for(node, arg))
        copier.note_passed(node)
    program.remove_dead_code()
    for node in sorted(n for n in copier.read - fixed if fused and _might_be_inlined(n)):
        with program.after(node):
            program.replace_uses(node, _torch.materialized, node)


def _might_be_inlined(node: fx.Node) -> bool:
    forward = (each for each in readers(node) if not is_backward(each))
    return is_elementwise(node) and all(map(is_fusable, forward))


class _Copier:
    def __init__(self, program: Program, kept: set[fx.Node], fused: bool) -> None:
        self._program, self._kept, self._fused = program, kept, fused
        self._copies: dict[fx.Node, fx.Node] = {}
        self._anchor: fx.Node | None = None
        self._flag: fx.Node | None = None
        # The held values that the backward pass reads.
        self.read: set[fx.Node] = set()

    def note_passed(self, node: fx.Node) -> None:
        op, value = ir.op_behind(node), ir.val(node)
        is_library = ir.is_heavy(op) or ir.is_attention_kernel(op) or op.target is ir.call
        is_first = op is node or node.args[1] == 0
        if is_library and is_first and ir.dtype_of(node) and symbols.known_positive(value.numel()):
            self._anchor, self._flag = node, None

    def value_for(self, reader: fx.Node, arg: fx.Node) -> fx.Node:
        for node in sorted(ir.ancestors(arg, stop=self._is_at_hand)):
            if node in self._kept:
                self.read.add(node)
            elif not (self._is_at_hand(node) or is_alias(node)):
                self._copies[node] = self._copy(node, waits=self._fused and is_fusable(node))
                # A multi-tensor kernel would make a weight's copy at the start of the step.
                ir.notes(node).recomputed = True
        return self._operand(arg, waits=False)

    def _is_at_hand(self, node: fx.Node) -> bool:
        if node in self._kept or node in self._copies:
            return True
        is_size = isinstance(ir.val(node), symbols.SYMBOLIC)
        return is_size or not (is_alias(node) or can_repeat(node))

    def _copy(self, node: Any, waits: bool) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: self._operand(arg, waits))
        if (args, kwargs) == (node.args, node.kwargs) and is_alias(node):
            return node
        copy = self._program.add(node.target, args, kwargs, ir.val(node))
        copy.meta = node.meta | {"phase": "backward", "recomputed": True}
        return copy

    def _operand(self, node: fx.Node, waits: bool) -> fx.Node:
        if node in self._copies:
            return self._copies[node]
        if is_alias(node):
            return self._copy(node, waits)
        value, anchor = ir.val(node), self._anchor
        if not (waits and anchor and ir.dtype_of(node) and value.device == ir.val(anchor).device):
            return node
        emit = self._program.emit
        if not self._flag:
            for _ in range(ir.val(anchor).ndim):
                anchor = emit(aten.select.int, anchor, 0, 0)
            self._flag = emit(_torch.materialized, emit(aten.ne.Scalar, anchor, 0))
        same = emit(aten.where.self, self._flag, node, node)
        return same if symbols.known_equal(ir.val(same).stride(), value.stride()) else node
