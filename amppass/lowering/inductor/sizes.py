"""Sizes that Inductor works out anew: what the trace knows of them, and what it cannot take."""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments, ops

_MEAN, _SUM = 1, 2
_LOSS_GRADIENTS = ops(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward "
    "binary_cross_entropy_backward"
)


def has_sizes_from_data(program: Program) -> bool:
    return any(map(_has_size_from_data, program.nodes))


def _has_size_from_data(node: fx.Node) -> bool:
    return isinstance(ir.val(node), torch.Tensor) and _torch.depends_on_data(ir.val(node))


def divide_means_by_count(program: Program) -> None:
    """Torch would multiply by `1 / count`, and cannot compile a float of a size from the data."""
    for node in program.nodes:
        if ir.packet(node) in _LOSS_GRADIENTS and _has_size_from_data(node):
            given = arguments(node)
            if given["reduction"] == _MEAN:
                with program.before(node):
                    count = ir.val(node).numel()
                    share = program.emit(aten.div.Tensor, given["grad_output"], count)
                node.args = tuple((given | {"grad_output": share, "reduction": _SUM}).values())
                node.kwargs = {}


def state_known_sizes(program: Program) -> None:
    for node in program.nodes:
        value = ir.val(node)
        if ir.notes(node).equates_sizes and isinstance(node.args[0], fx.Node):
            with program.after(node.args[0]):
                message = "two sizes differ that were equal when the step was traced"
                program.add(aten._assert_scalar.default, (node.args[0], message), {}, None)
        is_size_input = node.op == "placeholder" and isinstance(value, torch.SymInt)
        if is_size_input and symbols.expression(value).is_number:
            program.use_constant(node, int(value))
