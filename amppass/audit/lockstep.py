"""Keeps the ranks in step while each audits its own batch on sharded weights.

A run gathers weights, so no rank can make one alone, yet each rank's search decides how many it
needs. So every run starts with a vote, and a rank that is done runs along while any other asks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program


def anyone_runs(program: Program, wants_to: bool) -> bool:
    vote = torch.tensor([int(wants_to)], device=program.device)
    for group in map(_torch.process_group, program.groups):
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MAX, group)
    return bool(vote)


@contextlib.contextmanager
def finishing_exchanges(program: Program, inputs: Sequence[Any]) -> Iterator[set[fx.Node]]:
    """The run adds each node that it has made. If it fails, the rest are made with NaN."""
    made: set[fx.Node] = set()
    try:
        yield made
    except Exception:
        places = symbols.places_of(map(ir.val, program.inputs))
        sizes = {symbol: place.read(inputs) for symbol, place in places.items()}
        for node in program.exchanges:
            if node not in made and ir.group_of(node):
                like = ir.val(node.args[0])
                shape = [symbols.value_of(size, sizes) for size in like.shape]
                blank = torch.full(shape, torch.nan, device=like.device).to(like.dtype)
                ir.collectives.wait_tensor(node.target(blank, *node.args[1:]))  # type: ignore[operator]
        raise
