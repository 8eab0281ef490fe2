"""Notices an overflow of fp16 that spoils nothing but results, as in an evaluation.

1. The values that `check_forward_overflow` has left alone get the same checks. The first that fails
   joins the findings, unless the call is skipped anyway. It skips no update.
2. If the host looks at the findings before it goes on, every write keeps its old value, so that the
   call can be repaired and repeated.
3. A call that sends anything or makes an opaque call cannot be repeated, so its writes stand.
4. Widening the reader of a gathered weight changes what travels, so there the ranks vote.

    y = mm(cast(x, f16), w)      ->      overflow = first(overflow_check(x), overflow_check(y))
"""

from __future__ import annotations

from torch import fx

from amppass import ir
from amppass.ir import Program, SkipCause, aten
from amppass.ir.operands import under_views
from amppass.passes.check_forward_overflow import first_overflow, watch
from amppass.passes.gate_writes import host_waits


def check_results(program: Program, has_retries: bool) -> None:
    earlier = set(program.find(ir.overflow_check))
    if not (checks := watch(program, set(program.nodes))):
        return
    emit, start = program.emit, len(program.skip_causes)
    added = sorted(set(program.find(ir.overflow_check)) - earlier)
    program.skip_causes += [SkipCause.at(n, "overflow", sites=ir.notes(n).sites) for n in added]
    program.checks_results = True
    program.votes_on_results = any(map(_is_of_gathered_weight, added))
    with program.epilogue():
        overflowed = first_overflow(program, checks)
        if program.finite:
            overflowed = emit(aten.logical_and.default, overflowed, program.finite)
        fits = emit(aten.logical_not.default, emit(aten.any.default, overflowed))
        number = emit(aten.add.Tensor, ir.first_true(program, overflowed), start + 1)
        number = emit(aten.masked_fill.Scalar, number, fits, -1)
        for group in program.groups if program.votes_on_results else ():
            fits = ir.agree(program, fits, group)
        number = emit(aten.masked_fill.Scalar, number, fits, 0)
    ir.report_findings(program, overflow=number)
    if not (program.exchanges or program.find(ir.opaque)):
        program.stops_on_overflow = host_waits(program, has_retries)
        program.is_repeatable = program.stops_on_overflow or not program.writes
    if program.stops_on_overflow:
        ir.hold_writes(program, fits)


def _is_of_gathered_weight(check: fx.Node) -> bool:
    return under_views(check.all_input_nodes[0]).target is ir.gather
