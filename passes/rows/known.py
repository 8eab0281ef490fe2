"""The values that follow from the batch alone, so that they can be computed before the step."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.placements import formula

_GIVEN = ("argument", "state", "buffer", "number", "constant", None)


class Known:
    def __init__(self, program: Program) -> None:
        # For each, the first node that computes the same. Each layer may make the mask again.
        self.first: dict[fx.Node, fx.Node] = {}
        # Those that may differ between two batches of one shape.
        self.varying: set[fx.Node] = set()
        seen: dict[Any, fx.Node] = {}
        for node in program.graph.nodes:
            if (key := self._key(node)) is not None:
                self.first[node] = seen.setdefault(key, node)
                is_batch = ir.notes(node).role in ("argument", "state") and ir.dtype_of(node)
                if is_batch or not self.varying.isdisjoint(value_inputs(node)):
                    self.varying.add(node)

    def __contains__(self, node: Any) -> bool:
        return node in self.first

    def _key(self, node: fx.Node) -> Any:
        value = ir.val(node)
        if isinstance(value, symbols.SYMBOLIC) and not _torch.depends_on_data(value):
            return (
                symbols.expression(value)
                if all(map(self.__contains__, value_inputs(node)))
                else None
            )
        if node.op == "placeholder":
            return node if ir.notes(node).role in _GIVEN else None
        if node.op == "get_attr":
            return node if isinstance(value, Tensor) else None
        is_plain = getattr(node.target, "namespace", None) == "aten"
        if not (is_plain or node.target in (operator.getitem, ir.cast)) or value is None:
            return None
        if ir.is_heavy(node) or ir.is_random(node) or ir.is_unwritten(node) or ir.is_write(node):
            return None
        if not all(each in self.first for each in value_inputs(node)):
            return None
        if any(x not in self.first and _has_data_size(x) for x in node.all_input_nodes):
            return None
        if _is_copy(node):
            return self._key(self.first[node.all_input_nodes[0]])
        return node.target, repr(
            fx.map_arg((node.args, node.kwargs), lambda x: self.first.get(x, x))
        )


def _has_data_size(node: fx.Node) -> bool:
    return bool(ir.dtype_of(node)) and _torch.depends_on_data(ir.val(node).shape)


def _is_copy(node: fx.Node) -> bool:
    if ir.packet(node) not in (aten.clone, aten.alias, aten.detach, aten.slice):
        return False
    old, new = (list(map(formula, ir.val(x).shape)) for x in (node.args[0], node))
    return old == new


def forget_shape_operand(program: Program, node: fx.Node) -> None:
    """An op such as `zeros_like` gets an empty tensor, so that its operand need not be computed."""
    if not node.args or not ir.dtype_of(like := node.args[0]) or like in value_inputs(node):
        return
    value = ir.val(like)
    if (
        node.target is ir.range_factor
        or value.layout != torch.strided
        or _torch.depends_on_data(value.shape)
    ):
        return
    with program.before(node):
        if node.target is aten.sym_size.int:
            size = program.size_node(value.shape[arguments(node)["dim"]])
            if size is not node:
                program.use_constant(node, size)
        else:
            node.update_arg(0, empty_like(program, value))


def empty_like(program: Program, like: Tensor) -> fx.Node:
    """It has the same order in memory, which a random draw follows."""
    where = {"dtype": like.dtype, "device": like.device}
    return program.emit(aten.empty_permuted.default, like.shape, symbols.dim_order(like), **where)
