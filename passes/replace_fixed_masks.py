"""Replaces an attention mask that is the same in every call, if a flag can say what it says.

`transformers` writes its causal mask out whenever it is traced. A kernel then reads the mask and
computes every score, where `is_causal` lets it skip half of them.

1. A mask that depends on no input, no random draw and no changing size is computed here, once.
2. If it hides nothing it goes, and if it hides just the future it becomes the flag.

    attention(q, k, v, tril(ones), causal=False)      ->      attention(q, k, v, None, causal=True)
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program

# A larger mask would take too long to compute, and too much of the host's memory.
MAX_ELEMENTS = 2**28


def replace_fixed_masks(program: Program) -> None:
    flag_for: Any = functools.cache(functools.partial(_causal_flag, program))
    for op, position in ir.MASK_POSITIONS.items():
        for node in program.find(op):
            mask, causal = node.args[position], node.args[position + 2]
            if mask is None or causal:
                continue
            queries, keys = (ir.val(arg).shape[2] for arg in node.args[position - 3 : position - 1])
            is_square = type(queries) is type(keys) is int and queries == keys
            if is_square and (flag := flag_for(mask, keys)) is not None:
                node.update_arg(position, None)
                node.update_arg(position + 2, flag)


def _causal_flag(program: Program, mask: fx.Node, length: int) -> bool | None:
    """None if neither value of the flag does what the mask does."""
    nodes = sorted(ir.ancestors(mask, stop=lambda node: node.op == "placeholder"))
    if not all(map(_is_fixed, nodes)):
        return None
    value = _computed(program, nodes)
    seen = value if value.dtype == torch.bool else value == 0
    if value.dtype != torch.bool and not (seen | (value == -math.inf)).all():
        return None
    if seen.all():
        return False
    return (
        True
        if (seen == torch.ones(length, length, dtype=torch.bool, device="cpu").tril()).all()
        else None
    )


def _is_fixed(node: fx.Node) -> bool:
    is_aten = getattr(node.target, "namespace", None) == "aten" or node.target is ir.cast
    value = ir.val(node)
    if not (is_aten or node.op == "get_attr") or not isinstance(value, Tensor):
        return False
    is_small = type(value.numel()) is int and value.numel() <= MAX_ELEMENTS
    return is_small and not ir.is_random(node) and "empty" not in _torch.op_name(node.target)


def _computed(program: Program, nodes: list[fx.Node]) -> Tensor:
    """The value of the last node, on the CPU."""
    values: dict[fx.Node, Tensor] = {}

    def on_cpu(arg: Any) -> Any:
        is_device = isinstance(arg, torch.device)
        return (
            values[arg] if isinstance(arg, fx.Node) else torch.device("cpu") if is_device else arg
        )

    for node in nodes:
        if node.op == "get_attr":
            values[node] = program.constants[str(node.target)].cpu()
        else:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), on_cpu)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[nodes[-1]]
