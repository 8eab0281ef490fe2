"""Turns the flag of one call on one rank into the verdict of its window on all ranks.

1. A call that only accumulates, in a window or under `no_sync()`, exchanges nothing. It carries an
   overflow forward to the call that updates.
2. That call is skipped if any call before it overflowed, on any rank.
3. It counts the skips in a row, and keeps the longest run for the host to look at now and then.
4. The loss and whether the call was skipped become the last outputs.

    finite      ->      finite = all_reduce(finite & carried, "min"); copy_(carried, True)
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten


def settle_flag(program: Program, in_window: bool) -> None:
    program.defers_verdict = program.only_accumulates or _is_under_no_sync(program)
    if program.loss:
        program.report("loss", program.loss)
    if program.finite is None:
        return
    emit, finite = program.emit, program.finite
    carried = program.state_input("carried", torch.bool) if in_window or program.groups else None
    # After the gradients are sent, so that all ranks send in one order whatever their graphs.
    with program.after(max([finite, *program.find(ir.average)])):
        if carried:
            finite = emit(aten.logical_and.default, finite, carried)
        for group in () if program.defers_verdict else program.groups:
            finite = ir.agree(program, finite, group)
        program.report("skipped", emit(aten.logical_not.default, finite))
        if carried:
            fresh = program.scalar(True, torch.bool, program.device)
            program.write(carried, finite if program.defers_verdict else fresh)
    if not program.defers_verdict:
        program.finite = finite
        _count_skips(program, finite)
    program.rename(program.finite, "finite")


def _is_under_no_sync(program: Program) -> bool:
    updates = any(
        write.all_input_nodes[0].meta.get("role") == "parameter" for write in program.writes
    )
    return bool(program.groups) and not updates and not program.find(ir.average)


def _count_skips(program: Program, finite: fx.Node) -> None:
    skips, longest = (program.state_input(n, torch.int64) for n in ("skips", "longest_skips"))
    with program.epilogue():
        more = program.emit(aten.add.Tensor, skips, 1)
        now = program.emit(aten.masked_fill.Scalar, more, finite, 0)
        most = program.emit(aten.maximum.default, longest, now)
    program.write(skips, now)
    program.write(longest, most)
