"""Finds the attention that a step has as matmuls and a softmax, and the rows of its operands.

A model may write it so, and torch does for a dropout on a CPU. Its scores stay padded. But a hidden
key has a weight of zero, and a query without a gradient gives its scores none. So the matmuls need
the same rows of their other operands as a fused attention would.

    p = softmax(bmm(q, k) + mask); out = bmm(p, v)
"""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.placements import Placement, along, formula, reshaped
from amppass.passes.analysis.row_ops import CHECKS, is_elementwise
from amppass.passes.analysis.scale_degrees import is_homogeneous
from amppass.passes.rows.known import Known
from amppass.passes.rows.sets import Rows, RowSet, Sight, keys_for

_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_BACKWARD = aten._softmax_backward_data.default
_COPIES = (
    aten._to_copy,
    aten.clone,
    aten.contiguous,
    aten.alias,
    aten.detach,
    ir.cast.overloadpacket,
)


class Side(enum.Enum):
    QUERIES = enum.auto()
    KEYS = enum.auto()


class Thin(NamedTuple):
    """An operand or a result that has a row for each query or each key, unlike the scores."""

    node: fx.Node
    side: Side
    placement: Placement


class Product(NamedTuple):
    """One of the attention's matmuls, forward or backward."""

    softmax: fx.Node
    sight: Sight
    operands: tuple[Thin, ...]
    result: Thin | None
    # In the backward pass, the gradient of the attention's result.
    gradient: Thin | None

    def rows_of(self, thin: Thin, queries: RowSet) -> Rows:
        is_keys = thin.side is Side.KEYS
        return Rows(thin.placement, keys_for(queries, self.sight) if is_keys else queries)


class _Unlike(Exception):
    """Something else reads a value that would be wrong in its dead rows."""


def products_in(program: Program, known: Known | None) -> dict[fx.Node, Product]:
    found: dict[fx.Node, Product] = {}
    for softmax in (node for op in _SOFTMAXES for node in program.find(op)) if known else ():
        value = ir.val(softmax)
        if (
            known
            and value.ndim == 4
            and softmax.args[1] in (-1, 3)
            and 1 not in map(formula, value.shape[2:])
        ):
            try:
                products = _Search(softmax, known).products
            except _Unlike:
                continue
            found |= products if found.keys().isdisjoint(products) else {}
    return found


class _Search:
    def __init__(self, softmax: Any, known: Known) -> None:
        self._softmax, self._known, self._shape = softmax, known, ir.val(softmax).shape
        scores = self._from_matmul(softmax.args[0])
        self._sight = self._sight_in(scores)
        self.products: dict[fx.Node, Product] = {}
        self._add_scoring(scores[-1], None)
        weights = self._follow(softmax, None)
        exact = set[fx.Node]()
        for node in weights:
            for user in _readers(node):
                if user.target is _BACKWARD and user.args[1] is node is not user.args[0]:
                    exact |= self._add_backward(user, weights[node])
                elif user not in weights and user not in self.products:
                    raise _Unlike
        _require_no_other_readers(scores, {softmax, *exact})

    def _add_backward(self, backward: Any, is_transposed: bool) -> set[fx.Node]:
        """Returns the gradients of the scores, which are right in every row."""
        chain = self._from_matmul(backward.args[0], is_homogeneous)
        if is_transposed or backward.args[2] not in (-1, ir.val(backward).ndim - 1):
            raise _Unlike
        _require_no_other_readers(chain, {backward})
        gradient = self._thin(chain[-1].all_input_nodes[0], Side.QUERIES, 1)
        self._add_scoring(chain[-1], gradient)
        return set(self._follow(backward, gradient))

    def _from_matmul(self, node: fx.Node, accepts: Callable[..., bool] | None = None) -> list[Any]:
        """The node, and the values that it is made from element by element, back to a `bmm`."""
        if node.target is aten.bmm.default:
            return [node]
        for operand in value_inputs(node) if self._keeps_places(node) else ():
            if operand not in self._known and self._is_like_scores(operand):
                try:
                    if accepts is None or accepts(node, [operand]):
                        return [node, *self._from_matmul(operand, accepts)]
                except _Unlike:
                    continue
        raise _Unlike

    def _sight_in(self, scores: list[Any]) -> Sight:
        """Behind the mask, nothing may bring a hidden score back.

        A second mask could, since a query sees all its keys if finite numbers hide them all.
        """
        sights, is_plain = list[Sight | None](), True
        for node, source in itertools.pairwise(scores):
            is_usable = is_plain and ir.val(node).ndim == 4
            sights += [each if is_usable else None for each in self._masks_in(node, source)]
            is_plain = is_plain and (_only_masks(node) or ir.is_view(node))
        if len(sights) != 1 or not sights[0]:
            raise _Unlike
        return sights[0]

    def _masks_in(self, node: Any, besides: fx.Node) -> Iterator[Sight | None]:
        """A model may put its mask into a bias first. None stands for one that is not known."""
        grid = formula(self._shape[0]), formula(self._shape[2]), formula(self._shape[3])
        first, op = self._known.first, ir.packet(node)
        if node is besides or not ir.dtype_of(node):
            return
        if node in first:
            yield Sight(first[node], False, grid)
        elif op in (aten.where, aten.masked_fill):
            mask, *values = node.args if op is aten.where else (node.args[i] for i in (1, 2, 0))
            numbers = list(map(_number, values))
            fill = tuple(each or 0.0 for each in numbers)
            is_known = mask in first and numbers.count(None) == 1
            yield Sight(first[mask], False, grid, fill) if is_known else None
            for value in (x for x, number in zip(values, numbers, strict=True) if number is None):
                yield from self._masks_in(value, besides)
        elif _only_masks(node):
            for operand in node.all_input_nodes:
                yield from self._masks_in(operand, besides)

    def _follow(self, start: fx.Node, gradient: Thin | None) -> dict[fx.Node, bool]:
        """The values that are zero wherever this one is, and whether each is transposed."""
        found, pending = {start: False}, [start]
        while pending:
            node = pending.pop()
            for user in _readers(node):
                is_flipped = _swaps_last_dims(user)
                if user.target is aten.bmm.default:
                    self._add_weighing(user, node, found[node], gradient)
                elif is_flipped or (self._keeps_places(user, node) and _keeps_zeros(user, node)):
                    found[user] = found[node] != is_flipped
                    pending.append(user)
        return found

    def _add_scoring(self, matmul: Any, gradient: Thin | None) -> None:
        left, right = matmul.args
        operands = self._thin(left, Side.QUERIES, 1), self._thin(right, Side.KEYS, 2)
        self.products[matmul] = Product(self._softmax, self._sight, operands, None, gradient)

    def _add_weighing(
        self, matmul: Any, scores: fx.Node, is_transposed: bool, gradient: Thin | None
    ) -> None:
        is_left = matmul.args[0] is scores
        if matmul in self.products or matmul.args[0] is matmul.args[1]:
            raise _Unlike
        sides = (Side.KEYS, Side.QUERIES)[:: 1 if is_left != is_transposed else -1]
        other, result = (
            self._thin(node, side, 1 if is_left else 2)
            for node, side in zip((matmul.args[is_left], matmul), sides, strict=True)
        )
        # The weights are summed over the queries for the gradient of the values alone.
        gradient = gradient or (other if other.side is Side.QUERIES else None)
        self.products[matmul] = Product(self._softmax, self._sight, (other,), result, gradient)

    def _thin(self, node: fx.Node, side: Side, dim: int) -> Thin:
        shape = ir.val(node).shape
        apart = [*self._shape[:2], *shape[1:]]
        if not (placement := reshaped(along(apart, (0, dim + 1)), apart, shape)):
            raise _Unlike
        return Thin(node, side, placement)

    def _is_like_scores(self, node: fx.Node) -> bool:
        """With the heads in a dimension of their own, or merged with the batch."""
        sizes = list(map(formula, self._shape))
        own = list(map(formula, ir.val(node).shape)) if ir.dtype_of(node) else None
        return own in (sizes, [(sizes[0] * sizes[1]).expand(), *sizes[2:]])

    def _keeps_places(self, node: fx.Node, operand: fx.Node | None = None) -> bool:
        if node.target is operator.getitem:
            return not node.args[1]
        if node.target is aten.native_dropout.default:
            return True
        is_same = is_elementwise(node) or ir.packet(node) in (
            aten.reshape,
            aten._unsafe_view,
            *_COPIES,
        )
        if operand is None or not ir.dtype_of(node):
            return is_same and self._is_like_scores(node)
        sizes = [
            [formula(n) for n in (x.numel(), *x.shape[-2:])] for x in map(ir.val, (node, operand))
        ]
        return is_same and sizes[0] == sizes[1]


def _only_masks(node: fx.Node) -> bool:
    is_sum = node.target is aten.add.Tensor and not node.kwargs
    return is_sum or ir.packet(node) in (aten.where, aten.masked_fill, *_COPIES)


def _number(value: Any) -> float | None:
    if ir.dtype_of(value) and ir.packet(value) in (aten.scalar_tensor, aten.full):
        value = value.args[ir.packet(value) is aten.full]
    return float(value) if isinstance(value, (int, float)) else None


def _readers(node: fx.Node) -> list[fx.Node]:
    """Of its values. A dropout's mask does not depend on those."""
    users = (user for user in node.users if node in value_inputs(user))
    is_dropout = node.target is aten.native_dropout.default
    return [x for x in users if x.target not in CHECKS and not (is_dropout and x.args[1])]


def _keeps_zeros(node: fx.Node, operand: fx.Node) -> bool:
    return node.target is aten.native_dropout.default or is_homogeneous(node, [operand])


def _swaps_last_dims(node: fx.Node) -> bool:
    if ir.packet(node) not in (aten.transpose, aten.permute):
        return False
    *outer, rows, columns = range(ir.val(node).ndim)
    return ir.dim_order_after(node) == [*outer, columns, rows]


def _require_no_other_readers(chain: list[fx.Node], allowed: set[fx.Node]) -> None:
    if any(user not in chain and user not in allowed for x in chain for user in _readers(x)):
        raise _Unlike
