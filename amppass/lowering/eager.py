"""Runs a graph op by op, without the copies that only Inductor would fuse away.

The call that creates an optimizer's state runs this way, and must not need more memory than the
calls after it.
"""

from __future__ import annotations

import collections
import operator
from functools import partial
from typing import Any

import torch

from amppass import _torch, ir, progress
from amppass.ir import Program, aten
from amppass.pass_manager import PassManager, Stages
from amppass.verify import Form


class Eager:
    fuses = False

    @progress.stage(progress.REWRITING)
    def compile(self, program: Program, stages: Stages, is_trimmed: bool = False) -> _torch.Boxed:
        PassManager(program, Form.KERNELS).run_stage(stages["kernels"])
        return program.by_ops()


def _write_all(writes: list[tuple[Any, ...]]) -> None:
    """Each is a target with its new value, and maybe a flag that says whether to take that.

    Python looks for an interrupt between its own instructions, and this loop has none.
    """
    calls = [
        partial(torch.where, flag[0].to(new.device), new, target, out=target)
        if flag
        else partial(target.copy_, new)
        for target, new, *flag in writes
    ]
    collections.deque(map(operator.methodcaller("__call__"), calls), maxlen=0)


def commit_in_place(program: Program) -> None:
    writes: list[tuple[Any, ...]] = []
    for write in program.writes:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        program.graph.erase_node(write)
        given: Any = value.args[:2]
        is_gated = value.target is ir.commit and value.args[2] is target and not value.users
        # An input may have been written by then.
        if is_gated and all(ir.base_of(node).op != "placeholder" for node in given):
            writes.append((target, given[1], given[0]))
            program.graph.erase_node(value)
        else:
            writes.append((target, value))
    if writes:
        with program.before(program.output):
            program.add(_write_all, (writes,), {}, None)


def return_without_cloning(program: Program) -> None:
    clones: list[Any] = [n for n in set(program.outputs) if n.target is aten.clone.default]
    claims = collections.Counter(map(ir.base_of, (*program.outputs, *(n.args[0] for n in clones))))
    for clone in clones:
        source = clone.args[0]
        is_fresh = ir.is_pointwise(source) and not ir.is_view(source)
        if is_fresh and claims[source] == 1 and not clone.kwargs:
            program.bypass(clone)


def make_zeros_late(program: Program) -> None:
    """An optimizer creates the state of all parameters before it updates the first."""
    for zeros in program.find(aten.zeros_like.default):
        if zeros.users and zeros.all_input_nodes[0].op == "placeholder":
            min(zeros.users).prepend(zeros)
