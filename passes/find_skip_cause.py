"""Works out, on the device, what was first to be not finite in this call.

The possible causes are, in this order: each watched value of the forward, each floating-point
argument, the loss, and each gradient. An argument may hold minus infinity, as masks do.

    finite = all(checks)      ->      first_cause = first_true(overflowed, ~args, ~loss, ~checks)
"""

from __future__ import annotations

import math

from torch import fx

from amppass import ir
from amppass.ir import Program, aten


def find_skip_cause(program: Program) -> None:
    if program.finite is None:
        return
    emit, checks = program.emit, program.finite.all_input_nodes[0]
    flags = [program.overflowed] if program.overflowed else []
    for argument in _arguments(program):
        with program.after(argument):  # so that the end of the step does not wait for it
            flags.append(_cause(program, "input", _is_spoiled(program, argument)))
        ir.notes(flags[-1]).source = ir.notes(argument).source
    with program.after(max(filter(None, (program.finite, program.fits, program.loss)))):
        if program.loss:
            is_finite = emit(aten.isfinite.default, program.loss)
            flags.append(_cause(program, "loss", emit(aten.logical_not.default, is_finite)))
            flags[-1].meta["stack_trace"] = program.loss.meta["stack_trace"]
        first = emit(ir.first_true, [*flags, emit(aten.logical_not.default, checks)])
        ir.notes(first).finds, is_clean = "first_cause", program.finite
        if program.fits:
            is_clean = emit(aten.logical_and.default, is_clean, program.fits)
        program.first_cause = emit(aten.masked_fill.Scalar, first, is_clean, -1)
    program.rename(program.first_cause, "first_cause")


def _cause(program: Program, kind: str, flag: fx.Node) -> fx.Node:
    flag = program.convert(flag, device=program.device)
    ir.notes(flag).blames = kind
    return flag


def _arguments(program: Program) -> list[fx.Node]:
    needed = ir.ancestors(*program.find(ir.gradient))
    return [
        node
        for node in program.inputs
        if node in needed and ir.notes(node).role == "argument" and ir.val(node).is_floating_point()
    ]


def _is_spoiled(program: Program, node: fx.Node) -> fx.Node:
    is_sound = program.emit(aten.lt.Scalar, node, math.inf)
    return program.emit(aten.any.default, program.emit(aten.logical_not.default, is_sound))
