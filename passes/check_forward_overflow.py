"""Notices when a value of the forward does not fit into fp16.

Such an overflow can leave every gradient finite and wrong, and no loss scale cures it.

1. Each operand that is narrowed is checked, and each result, unless its range is known to fit.
   That may follow from an earlier check: a GELU is no larger than the result that it is made from.
2. Only the first check that fails counts. If the value there was infinite in fp32 already, the
   fault is not fp16's. A NaN fails no check.
3. Gradients are left alone. So at first is what neither a gradient nor stored state depends on.

The rest is what only results depend on, which is all of an evaluation:

4. `check_results` watches it. After an overflow there every write keeps its old value, and the
   host repairs and repeats the call. It skips no update.
5. A call that cannot be repeated has that rest in fp32, from `keep_results_in_range`. Such a call
   sends something, makes an opaque call, or trains without the host waiting for it.

    y = mm(cast(x, f16), w)      ->      overflowed = only_first(overflow_check(x), ...)
"""

from __future__ import annotations

import math
import operator

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.ir.operands import under_views
from amppass.passes.analysis.gradient_flow import after_gradients, gradient_flow
from amppass.passes.analysis.ranges import bounds_given


def check_forward_overflow(program: Program) -> None:
    if program.finite is None:
        return
    if not (checks := _watch(program, _needed_for_update(program))):
        return
    with program.after(checks[-1]):
        program.overflowed = overflowed = _first_overflow(program, checks)
        program.fits = program.emit(
            aten.logical_not.default, program.emit(aten.any.default, overflowed)
        )
    program.rename(overflowed, "overflowed")


def _needed_for_update(program: Program) -> set[fx.Node]:
    # What follows the update cannot decide about it. `keep_state_exact` has widened that.
    stored = ir.ancestors(*program.stored_values) - after_gradients(program)
    return ir.ancestors(*program.find(ir.gradient)) | stored


def keep_results_in_range(program: Program, has_retries: bool, has_group: bool) -> None:
    trains = bool(program.find(ir.gradient))
    is_final = program.exchanges or program.find(ir.opaque) or (trains and has_group)
    # The results of an evaluation are all that it is for, so they are worth a wait.
    if is_final or (trains and not program.host_waits(has_retries)):
        for node in filter(ir.is_heavy, set(program.nodes) - _needed_for_update(program)):
            ir.notes(node).keep_in_fp32("an overflow in a mere result would be seen too late")


def check_results(program: Program) -> None:
    if not (checks := _watch(program, set(program.nodes))):
        return
    emit = program.emit
    with program.epilogue():
        overflowed = _first_overflow(program, checks)
        if program.finite:
            overflowed = emit(aten.logical_and.default, overflowed, program.finite)
        fits = emit(aten.logical_not.default, emit(aten.any.default, overflowed))
        first = emit(ir.first_true, [overflowed])
        ir.notes(first).finds, number = "overflow", emit(aten.add.Tensor, first, 1)
    ir.report_findings(program, overflow=number)
    program.stops_on_overflow = True
    ir.hold_writes(program, fits)


def _watch(program: Program, needed: set[fx.Node]) -> list[fx.Node]:
    """Check the ops among these that have no checks yet, and return the new ones in their order."""
    checks = []
    for value, (is_result, ops) in sorted(_watched(program, needed).items()):
        with program.before(value.next if value.op != "placeholder" else ops[0], like=ops[0]):
            check = program.emit(ir.overflow_check, value, is_result)
            checks.append(program.convert(check, device=program.device))
        said = ir.notes(checks[-1])
        said.blames, said.sites = "overflow", tuple(sorted({ir.notes(op).site for op in ops}))
    return sorted(checks)


def _first_overflow(program: Program, checks: list[fx.Node]) -> fx.Node:
    """For each check, whether it is the one that rule 2 blames."""
    emit = program.emit
    excess = emit(aten.stack.default, checks)
    is_first = emit(ir.only_first, emit(aten.gt.Scalar, excess, 0))
    return emit(aten.logical_and.default, is_first, emit(aten.lt.Scalar, excess, math.inf))


def _watched(program: Program, needed: set[fx.Node]) -> dict[fx.Node, tuple[bool, list[fx.Node]]]:
    """The values, each with whether it is a result, and the ops that it belongs to."""
    ops = sorted(op for op in needed if ir.notes(op).narrowed and not ir.notes(op).is_watched)
    if not ops:
        return {}
    flow = gradient_flow(program)
    # An attention averages values that have been checked, and an RNN's gates bound its results.
    results = {op for op in ops if op not in flow and op.target not in (ir.attention, ir.rnn)}
    widened = {n for n in program.find(ir.cast) if under_views(n.all_input_nodes[0]) in results}
    bounds = bounds_given(program, needed - flow, widened, torch.finfo(torch.float16).max)
    watched: dict[fx.Node, tuple[bool, list[fx.Node]]] = {}
    for op in ops:
        ir.notes(op).is_watched = True
        for source in map(_narrowed_from, ir.factors(op)):
            if not source or source in flow or _is_known_to_fit(source):
                continue
            if bounds[source].magnitude >= ir.FP16_OVERFLOW:
                watched.setdefault(source, (False, []))[1].append(op)
        if op in results and not _is_known_to_fit(op):
            watched[op] = True, [op]
    return watched


def _narrowed_from(given: fx.Node) -> fx.Node | None:
    """None if it is the result of another op, which is watched there, or a weight in fp16."""
    operand = under_views(given)
    if operand.target is ir.cast:
        return operand.all_input_nodes[0]
    # A batch in fp16 cannot overflow, but it can be infinite, and then its op is not at fault.
    is_result = ir.notes(operand).narrowed or operand.target is operator.getitem
    return None if is_result or ir.notes(operand).role == "parameter" else operand


def _is_known_to_fit(node: fx.Node) -> bool:
    return max(map(abs, ir.notes(node).range or [math.inf])) <= torch.finfo(torch.float16).max
