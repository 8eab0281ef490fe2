"""Makes a tensor of a number that differs from layer to layer, so that the layers are alike.

Stochastic depth gives each layer a rate of its own, and GPT-2 can scale by the layer's number.

    a = div(x, 0.9); b = div(y, 0.8)      ->      a = div(x, constant0); b = div(y, constant1)
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten

# One line that has fewer values than this has as many kinds of layer.
MIN_VALUES = 4
_ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div)
_DRAWS = (ir.bernoulli, aten.bernoulli.p)


def make_numbers_operands(program: Program) -> None:
    by_line = collections.defaultdict(list)
    for node in filter(_takes_a_number, program.graph.nodes):
        by_line[node.target, node.meta["stack_trace"]].append(node)
    for nodes in by_line.values():
        for node in nodes if len({each.args[1] for each in nodes}) >= MIN_VALUES else ():
            with program.before(node):
                _replace(program, node)
            program.graph.erase_node(node)


def _takes_a_number(node: fx.Node) -> bool:
    """A 0-d operand would get the dtype of the tensor that stands for the number."""
    is_known = ir.packet(node) in _ARITHMETIC or node.target in _DRAWS
    if not (is_known and len(node.args) == 2 and type(node.args[1]) is float and not node.kwargs):
        return False
    dtype = ir.dtype_of(node.args[0])
    return bool(dtype and dtype.is_floating_point and ir.val(node).ndim)


def _replace(program: Program, node: Any) -> None:
    (x, number), value = node.args, ir.val(node)
    wide = torch.promote_types(value.dtype, torch.float32)
    given = program.add_constant(torch.tensor(number, dtype=wide, device=value.device))
    if node.target in _DRAWS:
        is_kept = program.emit(
            aten.lt.Tensor, program.emit(aten.rand_like.default, x, dtype=wide), given
        )
        new = program.convert(is_kept, dtype=value.dtype)
    else:
        new = program.emit(ir.packet(node).Tensor, x, given)
    new.meta = node.meta | {"val": ir.val(new)}
    node.replace_all_uses_with(new)
