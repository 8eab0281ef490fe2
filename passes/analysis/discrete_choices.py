"""Which matmuls give the scores for a discrete choice that training depends on."""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterator

from torch import fx

from amppass import _torch, ir
from amppass.ir import Program
from amppass.ir.operands import is_plain_view, ops, under_views
from amppass.passes.analysis.gradient_flow import gradient_flow, value_inputs

_CHOICES = ops("topk sort argsort argmax argmin kthvalue")
# These are pooling, unless the step asks which element won.
_EXTREMES = ops("max min amax amin median mode cummax cummin")
_COMPARISONS = ops("eq ne ge le gt lt")
_ROUTES_GRADIENT = ops("scatter scatter_add gather")


def deciding_products(program: Program) -> dict[fx.Node, str]:
    """Each such matmul, convolution or attention, with the name of the choice."""
    candidates = [n for n in program.graph.nodes if _chooses(n) or ir.packet(n) in _EXTREMES]
    if not candidates:
        return {}
    influence = _Influence(program)
    order = {node: index for index, node in enumerate(program.graph.nodes)}
    return {
        product: str(choice.args[3])
        if choice.target is ir.opaque
        else _torch.op_name(choice.target)
        for choice in candidates
        if influence.is_choice(choice)
        for product in _nearest_products(choice, order)
    }


def _chooses(node: fx.Node) -> bool:
    return ir.packet(node) in _CHOICES or ir.notes(node).may_choose


class _Influence:
    def __init__(self, program: Program) -> None:
        self._flow = gradient_flow(program)
        # A seed is made in the shape of its backward pass's root.
        seeds = [seed.all_input_nodes[0] for seed in program.find(ir.seed)]
        roots = [root for seed in seeds for root in seed.all_input_nodes]
        if not seeds:  # with no loss to go by, a choice matters if the model goes on from it
            roots = [node for node in program.graph.nodes if ir.is_heavy(node)]
        self._on_loss = ir.reachable([*roots, *filter(None, [program.loss])], value_inputs)
        self._on_training = self._on_loss | ir.reachable(program.find(ir.gradient), value_inputs)

    def is_choice(self, node: fx.Node) -> bool:
        if node not in self._on_training:
            return False
        if _chooses(node):
            return True
        results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if 1 in results and any(map(self._uses_index, _users(results[1]))):
            return True
        return any(self._finds_winner(user, node) for user in _users(results.get(0, node)))

    def _uses_index(self, user: fx.Node) -> bool:
        """Pooling has its indices too, but only to send the gradient back."""
        is_backward = user in self._flow and ir.packet(user) in _ROUTES_GRADIENT
        return user in self._on_training and not is_backward

    def _finds_winner(self, user: fx.Node, extreme: fx.Node) -> bool:
        """As `scores == scores.amax()` does."""
        if ir.packet(user) not in _COMPARISONS or user not in self._on_loss:
            return False
        return under_views(extreme.all_input_nodes[0]) in map(under_views, user.all_input_nodes)


def _users(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _users(user) if is_plain_view(user) else [user]


def _is_float(node: fx.Node) -> bool:
    dtype = ir.dtype_of(node)
    return dtype.is_floating_point if dtype else isinstance(ir.val(node), (tuple, list))


def _nearest_products(choice: fx.Node, order: dict[fx.Node, int]) -> Iterator[fx.Node]:
    """The last products that the scores come from.

    One that also feeds another of them is not the last, so a residual stream is not followed.
    """
    pending, seen, wanted = [(-order[choice], choice)], {choice}, {choice}
    hidden: set[fx.Node] = set()
    while wanted:
        _, node = heapq.heappop(pending)  # after all that uses it
        is_wanted, inputs = node in wanted, value_inputs(node)
        wanted.discard(node)
        if is_wanted and ir.is_heavy(node):
            yield node
        if not is_wanted or ir.is_heavy(node) or node.target is ir.gradient:
            hidden.update(inputs)
            wanted.difference_update(inputs)
        else:
            inputs = list(filter(_is_float, inputs))
            wanted.update(arg for arg in inputs if arg not in hidden)
        for arg in inputs:
            if arg not in seen:
                seen.add(arg)
                heapq.heappush(pending, (-order[arg], arg))
