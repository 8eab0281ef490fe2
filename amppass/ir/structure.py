"""Tells whether two graphs compute the same."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from amppass.ir.nodes import val
from amppass.ir.program import Program


def calls_in(given: Sequence[fx.Node], nodes: Sequence[fx.Node]) -> dict[fx.Node, str]:
    """What each of the nodes computes from those `given` and the others, known by their places.

    That is the same for two graphs, or two parts of one, that differ in their names alone.
    """
    places = {node: f"%{place}" for place, node in enumerate([*given, *nodes])}
    places |= {node: val(node).key for node in nodes if hasattr(val(node), "key")}  # a `Body`
    return {n: repr((n.target, fx.map_arg((n.args, n.kwargs), places.__getitem__))) for n in nodes}


def structure_of(program: Program, *besides: Any) -> str:
    """Equal for two graphs that make the same calls on inputs of the same kind."""

    def kind(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return (value, value.stride(), value.storage_offset()) if is_tensor else value

    calls = calls_in(program.inputs, [n for n in program.graph.nodes if n.op != "placeholder"])
    described = [kind(val(node)) for node in program.inputs], list(calls.values()), besides
    return hashlib.sha256(repr(described).encode()).hexdigest()
