"""Works out, on the device, what was first to be not finite in this call.

The possible causes are, in this order: each watched value of the forward, each floating-point
argument, the loss, and each gradient. An argument may hold minus infinity, as masks do.

    finite = all(checks)      ->      first_cause = first(overflowed, ~args, ~loss, ~checks)
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, SkipCause, aten


def find_skip_cause(program: Program) -> None:
    if program.finite is None:
        return
    emit, causes, flags = program.emit, program.skip_causes, []
    checks: Any = program.finite.args[0]
    if program.overflowed:
        flags.append(program.overflowed)
        for check in sorted(program.find(ir.overflow_check)):
            causes.append(SkipCause.at(check, "overflow", sites=ir.notes(check).sites))
    with program.after(max(filter(None, (program.finite, program.fits, program.loss)))):
        spoiled = []
        for argument in _arguments(program):
            with program.after(argument):  # so that the end of the step does not wait for it
                spoiled.append(emit(aten.any.default, _is_spoiled(program, argument)))
            causes.append(SkipCause.at(argument, "input", name=ir.notes(argument).source))
        if program.loss:
            spoiled.append(
                emit(aten.logical_not.default, emit(aten.isfinite.default, program.loss))
            )
            causes.append(SkipCause.at(program.loss, "loss"))
        flags += [program.convert(flag, device=program.device) for flag in spoiled]
        flags.append(emit(aten.logical_not.default, checks))
        for gradient in sorted(program.find(ir.gradient)):
            causes.append(SkipCause.at(gradient, "gradient", name=ir.notes(gradient).parameter))
        first = _first_among(program, flags)
        is_clean = program.finite
        if program.fits:
            is_clean = emit(aten.logical_and.default, is_clean, program.fits)
        program.first_cause = emit(aten.masked_fill.Scalar, first, is_clean, -1)
    program.rename(program.first_cause, "first_cause")


def _first_among(program: Program, groups: list[fx.Node]) -> fx.Node:
    """Each group is searched by the kernel that makes it. Joined, they would take two more."""
    emit, end = program.emit, sum(ir.val(group).numel() for group in groups)
    first = program.scalar(-1, torch.int64, program.device)
    for group in reversed(groups):
        count = ir.val(group).numel()
        end -= count
        if ir.val(group).ndim:
            place = ir.first_true(program, group)
            is_here, place = emit(aten.lt.Scalar, place, count), emit(aten.add.Tensor, place, end)
            first = emit(aten.where.self, is_here, place, first)
        else:
            first = emit(aten.masked_fill.Scalar, first, group, end)
    return first


def _arguments(program: Program) -> list[fx.Node]:
    needed = ir.ancestors(*program.find(ir.gradient))
    return [
        node
        for node in program.inputs
        if node in needed and ir.notes(node).role == "argument" and ir.val(node).is_floating_point()
    ]


def _is_spoiled(program: Program, node: fx.Node) -> fx.Node:
    return program.emit(aten.logical_not.default, program.emit(aten.lt.Scalar, node, math.inf))
