"""Tells whether two graphs compute the same."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import fx

from amppass.ir.nodes import val
from amppass.ir.program import Program


def structure_of(program: Program) -> str:
    """Equal for two graphs that differ in their names alone."""
    index = {node: position for position, node in enumerate(program.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            value = val(node)
            is_tensor = isinstance(value, torch.Tensor)
            return (value, value.stride(), value.storage_offset()) if is_tensor else value
        return node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{index[arg]}")

    return hashlib.sha256(repr(list(map(describe, index))).encode()).hexdigest()
