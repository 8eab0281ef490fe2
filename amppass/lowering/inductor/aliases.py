"""Keeps apart the outputs that Inductor merges because their values are equal.

Two averages that start as clones of one weight would otherwise share memory from then on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from amppass import _torch


def with_separate_outputs(run: _torch.Boxed, bases: list[str]) -> _torch.Boxed:
    """`bases` names the node that owns each output's memory.

    What is merged is the same in every call, so the first one shows what to copy.
    """
    merged: list[int] | None = None

    def run_and_separate(inputs: list[Any]) -> Sequence[Any]:
        nonlocal merged
        results = list(run(inputs.copy()))
        if merged is None:
            owners = {_torch.storage_address(x): "" for x in inputs if isinstance(x, Tensor)}
            merged = [
                index
                for index, (result, name) in enumerate(zip(results, bases, strict=True))
                if owners.setdefault(_torch.storage_address(result), name) != name
            ]
        for index in merged:
            results[index] = results[index].clone()
        return results

    return run_and_separate
