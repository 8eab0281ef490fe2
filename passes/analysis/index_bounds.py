"""Finds the indices that are in range by the way they are made, as those of `topk` are."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import aten
from amppass.ir.operands import REARRANGEMENTS, arguments, is_plain_view, ops

# The result, or the second result, is a position along `dim`.
_POSITIONS = ops("argmax argmin argsort multinomial")
_VALUES_AND_POSITIONS = ops("topk sort max min kthvalue median nanmedian mode cummax cummin")
_WIDE_INTEGERS = (torch.int32, torch.int64)


def index_bound(node: Any) -> Any:
    """A size such that each element is below it and not negative, or None if none is known."""
    while _keeps_elements(node):
        node = node.args[0]
    if node.target in (aten.arange.default, aten.randperm.default):
        size = node.args[0]
        return ir.val(size) if isinstance(size, fx.Node) else size
    op = ir.op_behind(node)
    is_second = op is not node and node.args[1] == 1
    if ir.packet(op) not in (_VALUES_AND_POSITIONS if is_second else _POSITIONS):
        return None
    source, dim = ir.val(op.args[0]), arguments(op).get("dim", -1)
    return source.numel() if dim is None or not source.ndim else source.shape[dim]


def _keeps_elements(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_plain_view(node.all_input_nodes[0])
    if node.target is aten.add.Tensor:  # positions behind a cache that is empty
        return type(node.args[1]) is int and node.args[1] == 0
    if ir.packet(node) is aten._to_copy:
        return ir.dtype_of(node) in _WIDE_INTEGERS and ir.dtype_of(node.args[0]) in _WIDE_INTEGERS
    return is_plain_view(node) or ir.packet(node) in REARRANGEMENTS
