"""Tells Inductor what the trace has found out about sizes, since it works them out anew."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten


def state_known_sizes(program: Program) -> None:
    for node in program.nodes:
        value = ir.val(node)
        if ir.notes(node).equates_sizes and isinstance(node.args[0], fx.Node):
            with program.after(node.args[0]):
                message = "two sizes differ that were equal when the step was traced"
                program.add(aten._assert_scalar.default, (node.args[0], message), {}, None)
        is_size_input = node.op == "placeholder" and isinstance(value, torch.SymInt)
        if is_size_input and symbols.expression(value).is_number:
            _use_constant(node, int(value))


def _use_constant(size: fx.Node, value: Any) -> None:
    for user in list(size.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda arg: value if arg is size else arg
        )
