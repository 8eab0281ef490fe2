"""Finds the indices that are in range by the way they are made, as those of `topk` are."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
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
_INTEGERS = (torch.uint8, torch.int8, torch.int16, *_WIDE_INTEGERS)
# Of the arithmetic that is followed. A binary search among 256 values takes about 12 steps.
_MAX_DEPTH = 20


def index_bound(node: fx.Node) -> Any:
    """A size such that each element is below it and not negative, or None if none is known."""

    @functools.lru_cache(maxsize=None, typed=True)
    def bound(value: Any, depth: int) -> Any:
        if not isinstance(value, fx.Node):
            return value + 1 if type(value) is int and value >= 0 else None
        while _keeps_elements(value):
            value = value.args[0]
        if depth == _MAX_DEPTH or ir.dtype_of(value) not in _INTEGERS:
            return None
        found = _of_arithmetic(value, lambda operand: bound(operand, depth + 1))
        if found is not None and found <= torch.iinfo(ir.val(value).dtype).max + 1:
            return found
        return 256 if ir.dtype_of(value) == torch.uint8 else _of_positions(value)

    return bound(node, 0)


def _of_arithmetic(node: Any, bound: Callable[[Any], Any]) -> int | None:
    """As on the codes of a quantized tensor, which pick their values from a table."""

    def joined(join: Callable[[list[int]], int], *operands: Any) -> int | None:
        bounds = list(map(bound, operands))
        return join(bounds) if all(type(each) is int for each in bounds) else None

    op, args = ir.packet(node), node.args
    if op in (aten._to_copy, aten.scalar_tensor):
        return joined(max, args[0])
    if op in (aten.where, aten.stack, aten.cat) and len(args) > (op is aten.where):
        return joined(max, *(args[1:] if op is aten.where else args[0]))
    if op is aten.add and len(args) == 2 and not node.kwargs:
        return joined(lambda bounds: sum(bounds) - 1, *args)
    if op in (aten.bitwise_and, aten.__and__):
        return joined(max, args[1])
    if op in (aten.bitwise_right_shift, aten.__rshift__) and type(args[1]) is int:
        return joined(lambda bounds: ((bounds[0] - 1) >> args[1]) + 1, *args)
    if node.target is aten.clamp.default and (given := arguments(node))["min"] is None:
        return joined(min, args[0], given["max"])
    return None


def _of_positions(node: Any) -> Any:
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
