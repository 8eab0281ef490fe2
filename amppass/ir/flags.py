"""Builds the nodes that combine bool flags, and that act on them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from amppass.ir.masters import follow
from amppass.ir.nodes import val
from amppass.ir.notes import notes
from amppass.ir.ops import aten, cast, collectives, commit, propose
from amppass.ir.program import Program


def agree(program: Program, flags: fx.Node, group: str) -> fx.Node:
    """Each flag, set if it is set on every rank."""
    emit = program.emit
    # The votes against are summed, so that they can travel with another sum, such as a norm's.
    against = program.convert(emit(aten.logical_not.default, flags), dtype=torch.float32)
    sent = emit(
        collectives.all_reduce.default, emit(aten.reshape.default, against, [-1]), "sum", group
    )
    notes(sent).is_vote, total = True, emit(collectives.wait_tensor.default, sent)
    return emit(aten.eq.Scalar, emit(aten.reshape.default, total, list(val(flags).shape)), 0)


def hold_writes(program: Program, flag: fx.Node) -> None:
    """Every write keeps its old value unless the flag is set."""
    both = functools.cache(functools.partial(program.emit, aten.logical_and.default, flag))
    with program.epilogue():
        for write in program.writes:
            given: Any = write.args
            (target, new), gate = given, flag
            # Op by op, a second select would hold one more copy of all the state.
            if new.target is commit and new.args[2] is target:
                gate, new = both(new.args[0]), new.args[1]
            write.update_arg(1, program.emit(commit, gate, new, target))
    program.remove_dead_code()


def is_gated(value: Any, target: fx.Node | None = None) -> bool:
    """Whether a skipped call gives an input, which must be the `target` if given.

    A gradient may be cleared instead.
    """
    while value.target is aten.clone.default:
        value = value.args[0]
    if value.target not in (propose, commit):
        return False
    old = value.args[-1]
    while old.target in (cast, follow, aten.clone.default):
        if old.target is follow and target in old.args:
            return True
        old = old.args[0]
    if old.target is aten.full.default and old.args[1] == 0:
        role, name = (notes(target).role, notes(target).source) if target else (None, "")
        return role not in ("parameter", "optimizer", "master") or ".grad" in name
    return old is target or (not target and old.op == "placeholder")
