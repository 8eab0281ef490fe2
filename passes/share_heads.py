"""Hands an attention its keys and values as they were before the model repeated their heads.

In grouped-query attention, several heads of the queries share one of the keys. Models copy that
head for each of them, since not every kernel can share it. Those that can then need no copy, hold
less for the backward pass, and sum the gradients themselves.

    attention(q, repeat(k), repeat(v))      ->      attention(q, k, v, gqa=True)
"""

from __future__ import annotations

import collections
from typing import Any

from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten

# Repeating is an `expand` of this dimension in `[batch, heads, 1, length, width]`.
_GROUP = 2
_KEYS, _VALUES, _DROPOUT, _GQA = 1, 2, 4, 7
_ATTENTION_OPERANDS = 8


def share_heads(program: Program) -> None:
    derivatives = collections.defaultdict(list)
    for node in program.find(ir.attention_backward):
        derivatives[ir.forward_of(node)].append(node)
    for node in program.find(ir.attention):
        # With another kernel, a dropout could draw other numbers.
        if len(node.args) == _ATTENTION_OPERANDS and not node.args[_DROPOUT]:
            _share(program, node, derivatives[node])
    program.remove_dead_code()


def _share(program: Program, forward: fx.Node, backwards: list[fx.Node]) -> None:
    places = [
        (node, len(node.args) - _ATTENTION_OPERANDS + place)
        for node in (forward, *backwards)
        for place in (_KEYS, _VALUES)
    ]
    spread: list[Any] = [_expand_behind(node.args[place]) for node, place in places]
    if not all(spread) or len({symbols.formulas(ir.val(x).shape[1:3]) for x in spread}) > 1:
        return
    items = [item for node in backwards for item in node.users if item.args[1] and item.users]
    sums: list[Any] = [_sum_over_group(item, spread[0]) for item in items]
    if not all(sums):
        return
    for (node, place), expand in zip(places, spread, strict=True):
        with program.before(expand):
            node.update_arg(place, program.emit(aten.squeeze.dim, expand.args[0], _GROUP))
    for node in (forward, *backwards):
        node.update_arg(len(node.args) - _ATTENTION_OPERANDS + _GQA, True)
    for node in backwards:
        program.retype(node)
    for item, total in zip(items, sums, strict=True):
        with program.before(total):
            total.replace_all_uses_with(program.emit(aten.unsqueeze.default, item, _GROUP))


def _expand_behind(node: Any) -> fx.Node | None:
    """The `expand` that repeats each head, if the node only merges its heads and its repeats."""
    if node.target is not aten.reshape.default:
        return None
    expand = node.args[0].args[0] if node.args[0].target is aten.clone.default else node.args[0]
    if expand.target is not aten.expand.default or ir.val(expand).ndim != 5:
        return None
    batch, heads, group, *rest = ir.val(expand).shape
    is_repeat = symbols.known_equal(tuple(ir.val(expand.args[0]).shape), (batch, heads, 1, *rest))
    is_merged = symbols.known_equal(tuple(ir.val(node).shape), (batch, heads * group, *rest))
    return expand if is_repeat and is_merged else None


def _sum_over_group(gradient: fx.Node, expand: fx.Node) -> fx.Node | None:
    """The derivative of the repeat, if nothing else reads the gradient of the repeated heads."""
    split, *others = gradient.users
    if others or split.target is not aten.reshape.default or len(split.users) != 1:
        return None
    [total], shapes = split.users, [symbols.formulas(ir.val(x).shape) for x in (split, expand)]
    is_sum = total.target is aten.sum.dim_IntList and total.args[1:] == ([_GROUP], True)
    return total if is_sum and not total.kwargs and shapes[0] == shapes[1] else None
