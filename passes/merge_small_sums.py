"""Sends the few numbers that the ranks must add up in one collective, where they can wait for it.

With sharded gradients these are the finite flag and the squares of the gradient norm.

    a = all_reduce(x); b = all_reduce(y)      ->      a, b = split(all_reduce(cat(x, y)))
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten, collectives

# One for each parameter of a large model.
MAX_ELEMENTS = 4096


def merge_small_sums(program: Program) -> None:
    by_group: dict[Any, list[fx.Node]] = {}
    for node in sorted(filter(_is_small_sum, program.find(collectives.all_reduce.default))):
        members = by_group.setdefault(node.args[2], [])
        waiting = ir.descendants_before(members, node)
        cannot_wait = (ir.is_pinned(n) or ir.is_heavy(n) for n in waiting.difference(members))
        if not waiting.isdisjoint(node.all_input_nodes) or any(cannot_wait):
            _merge(program, members)
            members.clear()
        program.put_off(members, until=node)
        members.append(node)
    for members in by_group.values():
        _merge(program, members)


def _is_small_sum(node: Any) -> bool:
    """One with more dimensions may be a batch's, whose size differs between the ranks."""
    value = ir.val(node)
    is_small = value.ndim <= 1 and type(value.numel()) is int and value.numel() <= MAX_ELEMENTS
    is_late = ir.notes(node).phase == "update" or ir.notes(node).is_vote
    return is_small and is_late and node.args[1] == "sum" and value.dtype == torch.float32


def _merge(program: Program, members: list[Any]) -> None:
    if len(members) < 2:
        return
    emit, start = program.emit, 0
    program.put_off(sorted(members)[:-1], until=max(members))
    with program.before(min(members)):
        flat = emit(
            aten.cat.default, [emit(aten.reshape.default, n.args[0], [-1]) for n in members]
        )
        sent = emit(collectives.all_reduce.default, flat, *members[0].args[1:])
        total = emit(collectives.wait_tensor.default, sent)
        for member in members:
            value = ir.val(member)
            part = emit(aten.slice.Tensor, total, 0, start, start := start + value.numel())
            part = emit(aten.clone.default, emit(aten.reshape.default, part, list(value.shape)))
            for wait in list(member.users):
                wait.replace_all_uses_with(part)
                program.graph.erase_node(wait)
    for member in members:
        program.graph.erase_node(member)
