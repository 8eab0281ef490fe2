"""Which code suits each tensor of an optimizer's state, by what the captured graph does with it.

One that a root is taken of, or that cannot be negative, needs no sign. A rounding error must fade,
and must be small beside what the value is used for. State for which that fails stays in fp32.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.ir.operands import arguments, ops
from amppass.ir.precision_plan import POSITIVE, ROOTED, SIGNED
from amppass.passes.analysis.gradient_flow import SHAPE_ONLY, value_inputs

_COPIES = ops("clone _to_copy copy") | {ir.propose.overloadpacket}
_SUMS = ops("add sub addcmul addcdiv")
# If their other operands are scalars, these pass a value on by itself.
_RESCALINGS = _COPIES | ops("mul div add clamp clamp_min clamp_max where")
_NEVER_NEGATIVE = ops("abs exp sqrt rsqrt zeros zeros_like ones_like")
_POSITIVE_OF_POSITIVES = _COPIES | ops("add mul div addcmul lerp minimum reciprocal pow full_like")


class Slot(NamedTuple):
    """One tensor of the state. It has no old value in the call that creates it."""

    old: fx.Node | None
    new: fx.Node | None


def slots_of(program: Program) -> dict[str, Slot]:
    """By name. Counters and other scalars are not among them."""
    olds = {ir.notes(node).state_name: node for node in program.inputs}
    news = {
        ir.notes(w.all_input_nodes[0]).state_name: w.all_input_nodes[-1] for w in program.writes
    }
    news |= {ir.notes(node).state_name: node for node in program.outputs}
    values = {name: proposal.all_input_nodes[0] for name, proposal in news.items() if name}
    return {name: Slot(olds.get(name), values.get(name)) for name in olds | news if name}


def codes_for(program: Program) -> dict[str, str]:
    """By name, a code or the reason for none. State that this graph does not update is left out."""
    slots, reader = slots_of(program), _Reader(program)
    return {name: reader.code_of(old, new) for name, (old, new) in slots.items() if new}


def _is_scalar(arg: Any) -> bool:
    return not isinstance(arg, fx.Node) or not getattr(ir.val(arg), "ndim", 0)


def _tensors_read(node: fx.Node) -> list[fx.Node]:
    return [arg for arg in value_inputs(node) if not _is_scalar(arg)]


def is_elementwise(node: fx.Node) -> bool:
    return ir.is_pointwise(node) or ir.is_view(node) or ir.packet(node) in _COPIES | SHAPE_ONLY


def _takes_root(node: fx.Node) -> bool:
    exponent = node.args[1] if ir.packet(node) is aten.pow else 1
    is_fraction = isinstance(exponent, float) and not exponent.is_integer()
    return is_fraction or ir.packet(node) in (aten.sqrt, aten.rsqrt, aten.log)


def _divisor(node: fx.Node) -> Any:
    place = {aten.div: 1, aten.addcdiv: 2, aten.reciprocal: 0}.get(ir.packet(node))
    return None if place is None else node.args[place]


def _rescales(node: fx.Node, value: fx.Node) -> bool:
    if ir.is_view(node) or ir.packet(node) is aten.maximum:
        return True
    is_alone = _tensors_read(node) == [value] and node.args.count(value) == 1
    return ir.packet(node) in _RESCALINGS and is_alone and _divisor(node) is not value


def _keeps_sign(node: fx.Node, value: fx.Node) -> bool:
    """So the value cannot be negative if the node's root is taken. A clamp or a sum hides that."""
    is_factor = ir.packet(node) in _COPIES | {aten.mul, aten.div} or ir.is_view(node)
    others = (arg for arg in node.args if arg is not value)
    return is_factor and _rescales(node, value) and all(_is_positive(x, (), True) for x in others)


def _adds_to(old: fx.Node | None, new: fx.Node) -> bool:
    while new is not old and ir.packet(new) in _COPIES | _SUMS and value_inputs(new):
        new = value_inputs(new)[0]
    return new is old


def _is_positive(arg: Any, assumed: Any, trusts_scalars: bool) -> bool:
    if not isinstance(arg, fx.Node):
        return not isinstance(arg, (int, float)) or arg >= 0
    op, check = ir.packet(arg), functools.partial(_is_positive, trusts_scalars=trusts_scalars)
    if arg in assumed or op in _NEVER_NEGATIVE or (trusts_scalars and _is_scalar(arg)):
        return True
    if op is aten.maximum:
        return any(check(each, assumed) for each in arg.args)
    if op is aten.pow and arg.args[1] == 2:
        return True
    if op not in _POSITIVE_OF_POSITIVES and not ir.is_view(arg):
        return False
    given = list(arguments(arg).values())
    factors = {aten.mul: given[:2], aten.addcmul: given[1:3]}.get(op)
    squared = factors[0] if factors and factors[0] is factors[1] else None
    return all(each is squared or check(each, assumed) for each in given)


class _Reader:
    def __init__(self, program: Program) -> None:
        written = (w for w in program.writes if ir.weight_behind(w.all_input_nodes[0]))
        self._weights = {node for node in program.inputs if ir.notes(node).role == "parameter"}
        self._weights |= {write.all_input_nodes[-1].all_input_nodes[0] for write in written}
        self._state = {node for node in program.inputs if ir.notes(node).role == "optimizer"}
        self._holds_weight = functools.cache(self._is_made_of_weight)

    def code_of(self, old: fx.Node | None, new: fx.Node) -> str:
        if ir.dtype_of(new) != torch.float32 and ir.notes(new).in_optimizer:
            return "its optimizer keeps it in another dtype than float32"
        if self._holds_weight(new):
            return "it is a copy or an average of weights"
        made_from = ir.ancestors(new, stop=lambda node: not is_elementwise(node))
        if any(map(self._mixes_elements, made_from)):
            return "it is not updated element by element"
        own = [new, *filter(None, [old])]
        scaled = ir.reachable(own, lambda x: (user for user in x.users if _rescales(user, x)))
        if any(
            not _is_positive(x, self._state | scaled, True) for x in self._delicate(own, scaled)
        ):
            return "a difference with it is a divisor, or has its root taken"
        if rooted := {node for node in scaled if any(map(_takes_root, node.users))}:
            alike = ir.reachable(own, lambda x: (n for n in x.users if _keeps_sign(n, x)))
            is_sure = rooted & alike or _is_positive(new, {old}, trusts_scalars=True)
            return ROOTED if is_sure else "it may be negative, and a root is taken of a part of it"
        if _is_positive(new, {old}, trusts_scalars=False):
            return POSITIVE
        if any(_divisor(user) is node for node in scaled for user in node.users):
            return "it divides, and may have either sign"
        if _adds_to(old, new):
            return "it is a sum that never decays, so its rounding errors would add up"
        return SIGNED

    def _mixes_elements(self, node: fx.Node) -> bool:
        is_own = ir.notes(node).in_optimizer and not _is_scalar(node)
        return is_own and not is_elementwise(node) and bool(value_inputs(node))

    def _is_made_of_weight(self, node: fx.Node) -> bool:
        if node in self._weights:
            return True
        said = ir.notes(node)
        if not is_elementwise(node) or not (said.phase == "update" or said.in_optimizer):
            return False
        # What is added to a gradient is a decay, and small.
        first = node.args[0] if ir.packet(node) in _SUMS else None
        if isinstance(first, fx.Node) and self._has_gradient(first):
            return self._holds_weight(first)
        return any(map(self._holds_weight, _tensors_read(node)))

    def _has_gradient(self, node: fx.Node) -> bool:
        sources = ir.ancestors(node, stop=lambda each: not is_elementwise(each))
        return any(n.target is ir.gradient or ir.notes(n).role == "grad" for n in sources)

    def _delicate(self, own: list[fx.Node], scaled: set[fx.Node]) -> Iterator[fx.Node]:
        """The divisors and radicands that it goes into, together with other tensors."""

        def onward(node: fx.Node) -> Iterator[fx.Node]:
            users = (user for user in node.users if node in value_inputs(user))
            return (user for user in users if is_elementwise(user) and user not in self._weights)

        for node in ir.reachable(own, onward) - scaled:
            if any(_takes_root(user) or _divisor(user) is node for user in node.users):
                yield node
