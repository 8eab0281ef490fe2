"""A changing int as a sum of terms, which shows that `i + 4` is 4 more than `i`."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.capture.symbolic.expressions import Expr
from amppass.ir import aten

# The factor of each term, and the constant under the key None. A term is an `Expr`, or a node with
# the selects that take one element out of it.
Terms = dict[Any, int]

_SIGNS = {operator.add: 1, operator.sub: -1, aten.add.Tensor: 1, aten.sub.Tensor: -1}
_PRODUCTS = (operator.mul, aten.mul.Tensor)
_IDENTITIES = (int, aten._to_copy.default, aten.clone.default)


def terms_of(value: Any, inputs: Mapping[fx.Node, Expr], selects: tuple[Any, ...] = ()) -> Terms:
    """`inputs` are the nodes that carry host expressions."""
    term: Any
    if isinstance(value, Expr):
        if value.node and value.kind is int:
            return terms_of(value.node, inputs)
        function, args, term = value.function, value.args, value
    elif not isinstance(value, fx.Node):
        return {None: int(value)}
    elif value in inputs:
        return terms_of(inputs[value], inputs)
    else:
        function, args, term = value.target, value.args, (value, selects)
        if function is aten.select.int:
            return terms_of(args[0], inputs, (args[1:], *selects))
        if function is aten.reshape.default and not _rank(value):  # of a single element
            return terms_of(args[0], inputs)
        if "alpha" in value.kwargs or not all(_has_shape_of(value, arg) for arg in args):
            return {term: 1}
    is_linear = function in _SIGNS or function in _PRODUCTS or function in _IDENTITIES
    if not (is_linear and all(_is_whole(inputs.get(arg, arg)) for arg in args)):
        return {term: 1}
    parts = [terms_of(arg, inputs, selects if _rank(arg) else ()) for arg in args]
    if function in _SIGNS:
        return added(parts[0], parts[1], _SIGNS[function])
    if function in _IDENTITIES:
        return parts[0]
    for factor, other in (parts, parts[::-1]):
        if factor.keys() <= {None}:
            return added({}, other, factor.get(None, 0))
    return {term: 1}


def added(a: Terms, b: Terms, factor: int) -> Terms:
    total = {term: a.get(term, 0) + factor * b.get(term, 0) for term in a | b}
    return {term: n for term, n in total.items() if n}


def bounds(terms: Terms) -> tuple[int, int] | None:
    """The least and the greatest value, if every term is drawn from a known range."""
    low = high = terms.get(None, 0)
    for term, factor in terms.items():
        if term is not None:
            if not (drawn := isinstance(term, tuple) and _range_of_draw(ir.base_of(term[0]))):
                return None
            ends = [factor * end for end in drawn]
            low, high = low + min(ends), high + max(ends)
    return low, high


def _range_of_draw(node: fx.Node) -> tuple[int, int] | None:
    if ir.packet(node) not in (aten.randint, aten.randperm):
        return None
    ends: list[Any] = [0, *(arg for arg in node.args if not isinstance(arg, (list, tuple)))][-2:]
    return (ends[0], ends[1] - 1) if all(type(end) is int for end in ends) else None


def _rank(arg: Any) -> int:
    return getattr(ir.val(arg), "ndim", 0) if isinstance(arg, fx.Node) else 0


def _has_shape_of(node: fx.Node, arg: Any) -> bool:
    if not _rank(arg) or _rank(arg) != _rank(node):
        return not _rank(arg)
    return symbols.known_equal(tuple(ir.val(arg).shape), tuple(ir.val(node).shape))


def _is_whole(arg: Any) -> bool:
    if isinstance(arg, fx.Node):
        return ir.dtype_of(arg) in (torch.int64, torch.int32) or type(ir.val(arg)) is torch.SymInt
    return issubclass(arg.kind if isinstance(arg, Expr) else type(arg), numbers.Integral)
