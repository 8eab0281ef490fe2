"""Runs a graph op by op, without the copies that only Inductor would fuse away.

The call that creates an optimizer's state runs this way, and must not need more memory than the
calls after it.
"""

from __future__ import annotations

import collections
from functools import partial
from typing import Any

import torch

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.lowering.cpu.emulation import emulate_half_ops
from amppass.pass_manager import PassManager


def lower_eagerly(rewritten: Program, runs_once: bool = False) -> _torch.Boxed:
    manager = PassManager(rewritten.copy(), is_lowering=True)
    manager.run(partial(emulate_half_ops, fused=False), _commit_in_place, _return_without_cloning)
    if runs_once:
        manager.run(_make_zeros_late)
    forward = manager.program.module().forward
    return lambda inputs: forward(*inputs)


def _select_into(flag: torch.Tensor, new: torch.Tensor, target: torch.Tensor) -> None:
    torch.where(flag.to(new.device), new, target, out=target)


def _commit_in_place(program: Program) -> None:
    for write in program.writes:
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if value.target is ir.commit and value.args[2] is target and len(value.users) == 1:
            given: Any = value.args[:2]
            # An input may have been written by then.
            if all(ir.base_of(node).op != "placeholder" for node in given):
                with program.before(write):
                    program.add(_select_into, value.args, {}, None)
                program.graph.erase_node(write)
                program.graph.erase_node(value)


def _return_without_cloning(program: Program) -> None:
    clones: list[Any] = [n for n in set(program.outputs) if n.target is aten.clone.default]
    claims = collections.Counter(map(ir.base_of, (*program.outputs, *(n.args[0] for n in clones))))
    for clone in clones:
        source = clone.args[0]
        is_fresh = torch.Tag.pointwise in getattr(source.target, "tags", ()) and not ir.is_view(
            source
        )
        if is_fresh and claims[source] == 1 and not clone.kwargs:
            program.bypass(clone)


def _make_zeros_late(program: Program) -> None:
    """An optimizer creates the state of all parameters before it updates the first."""
    for zeros in program.find(aten.zeros_like.default):
        if zeros.users and zeros.all_input_nodes[0].op == "placeholder":
            min(zeros.users).prepend(zeros)
