"""Keeps apart the outputs that Inductor merges because their values are equal.

Two averages that start as clones of one weight would otherwise share memory from then on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from amppass import _torch, ir


def _root(node: fx.Node) -> fx.Node:
    while ir.is_view(node):
        node = node.all_input_nodes[0]
    return node


def with_separate_outputs(
    run: Callable[..., Sequence[Any]], outputs: list[fx.Node]
) -> Callable[..., Sequence[Any]]:
    """What is merged is the same in every call, so the first one shows what to copy."""
    roots = [_root(node).name for node in outputs]
    merged: list[int] | None = None

    def run_and_separate(*inputs: Any) -> Sequence[Any]:
        nonlocal merged
        results = list(run(*inputs))
        if merged is None:
            owners = {_torch.storage_address(x): "" for x in inputs if isinstance(x, Tensor)}
            merged = [
                index
                for index, (result, root) in enumerate(zip(results, roots, strict=True))
                if owners.setdefault(_torch.storage_address(result), root) != root
            ]
        for index in merged:
            results[index] = results[index].clone()
        return results

    return run_and_separate
