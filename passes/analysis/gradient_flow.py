"""Which nodes carry a gradient on its way from a seed to a parameter."""

from __future__ import annotations

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten

# These take nothing but a shape, a dtype and a device from their first argument.
SHAPE_ONLY = frozenset(
    {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like}
    | {aten.randn_like, aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones}
    | {
        aten.new_full,
        aten.zero,
        aten.fill,
        aten.copy,
        aten.sym_size,
        aten.sym_numel,
        ir.bernoulli.overloadpacket,
    }
    # Whichever factor this picks is divided out again.
    | {ir.range_factor.overloadpacket}
)


def value_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values the node depends on."""
    if ir.packet(node) not in SHAPE_ONLY:
        return node.all_input_nodes
    found: list[fx.Node] = []
    fx.map_arg((node.args[1:], node.kwargs), found.append)
    return found


def made_from(program: Program, starts: set[fx.Node], ends: set[fx.Node]) -> set[fx.Node]:
    """What depends on the values of `starts`, other than by way of `ends`."""

    def reads(node: fx.Node) -> list[fx.Node]:
        return node.all_input_nodes if ir.packet(node) is aten.sym_size else value_inputs(node)

    return ir.descendants(program.graph, starts - ends, ends.__contains__, reads)


def mixes(node: fx.Node) -> bool:
    """Whether an element of its result can depend on several of an operand's."""
    value = ir.val(node)
    if ir.base_of(node) is not node or not value_inputs(node):
        return False
    operands = [x for x in map(ir.val, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    if not isinstance(value, torch.Tensor):
        return bool(operands) and isinstance(value, (tuple, list))
    size = symbols.hint(value.numel())
    return ir.is_heavy(node) or any(symbols.hint(x.numel()) > size for x in operands)


def gradient_flow(program: Program) -> set[fx.Node]:
    seeds = [*program.find(ir.seed), *program.find(ir.scale)]
    return ir.descendants(program.graph, seeds, lambda n: n.target is ir.gradient, value_inputs)


def final_gradients(program: Program) -> set[fx.Node]:
    """The gradients of parameters that no later backward pass depends on."""
    gradients = program.find(ir.gradient)
    feeds_another = ir.ancestors(*(node.all_input_nodes[0] for node in gradients))
    return {node for node in gradients if ir.notes(node).parameter and node not in feeds_another}


def after_gradients(program: Program) -> set[fx.Node]:
    """All that comes behind the last gradient, or depends on any."""
    gradients = program.find(ir.gradient)
    last = max(gradients, default=program.output)
    return ir.descendants(program.graph, {*gradients, *(n for n in program.nodes if n > last)})
