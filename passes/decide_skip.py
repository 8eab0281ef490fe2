"""Decides whether to skip the update, from the flags of all calls of the window on all ranks.

1. A call that only accumulates, in our window, a library's or under `no_sync()`, exchanges nothing.
   It carries an overflow forward to the call that updates.
2. That call is skipped if any call before it overflowed, on any rank.
3. It counts the skips in a row, and keeps the longest run for the host to look at now and then.
4. An overflow in the forward skips too. It travels as a flag of its own, since it must not back
   off the loss scale.
5. The loss, whether the call was skipped, and the `ir.Findings` become the last outputs.
6. Where the step asks whether it is skipped, it gets the answer.

    finite      ->      finite = all_reduce(~(finite & carried)) == 0; copy_(carried, True)
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import ir
from amppass.errors import CaptureError
from amppass.ir import Program, aten


def decide_skip(program: Program, in_window: bool, watches: bool, in_grad: bool = False) -> None:
    """`in_grad` says that a window of calls sums its gradients in `.grad`."""
    is_under_no_sync = bool(program.groups) and not _sends_gradients(program)
    leaves_update = (in_grad or is_under_no_sync) and not _updates(program)
    program.defers_skip = program.only_accumulates or leaves_update
    if program.loss:
        program.report("loss", program.loss)
    if program.finite is None:
        return
    emit, flags = program.emit, {"carried": program.finite}
    is_carried = in_window or in_grad or bool(program.groups)
    # After the gradients are sent, so that all ranks send in one order whatever their graphs.
    known = filter(None, (program.finite, program.first_cause, *program.find(ir.average)))
    with program.after(max(known)):
        if watches:  # also where nothing is watched, since another call or rank may have overflowed
            flags["carried_fit"] = program.fits or program.scalar(True, torch.bool, program.device)
        carried = {name: program.state_input(name, torch.bool) for name in flags if is_carried}
        flags |= {
            name: emit(aten.logical_and.default, flags[name], carried[name]) for name in carried
        }
        for group in () if program.defers_skip else program.groups:
            agreed = ir.agree(program, emit(aten.stack.default, list(flags.values())), group)
            flags = {name: emit(aten.select.int, agreed, 0, i) for i, name in enumerate(flags)}
        fresh = program.scalar(True, torch.bool, program.device)
        finite, program.fits = flags["carried"], flags.get("carried_fit")
        finite = emit(aten.logical_and.default, finite, program.fits) if program.fits else finite
        program.report("skipped", skipped := emit(aten.logical_not.default, finite))
        is_at_floor = _is_at_floor(program)
    _tell_the_step(program, skipped)
    ir.report_findings(
        program,
        first_cause=program.first_cause,
        is_clean=finite,
        is_at_floor=is_at_floor,
        fits=program.fits,
    )
    for name, state in carried.items():
        program.write(state, flags[name] if program.defers_skip else fresh)
    if not program.defers_skip:
        program.finite = finite
        _count_skips(program, finite)
    program.rename(program.finite, "finite")


def _tell_the_step(program: Program, skipped: fx.Node) -> None:
    for node in [node for node in program.nodes if ir.notes(node).is_skip]:
        if node in ir.ancestors(skipped):
            raise CaptureError(
                "A backward pass depends on whether this call is skipped, which all of its "
                f"gradients decide together.\n{node.meta['stack_trace']}Ask after the last one."
            )
        with program.after(skipped):
            answer = program.emit(aten._to_copy.default, skipped, device=ir.val(node).device)
        if node < answer:
            program.put_off([node], until=answer)
        node.replace_all_uses_with(answer)
        program.graph.erase_node(node)


def _is_at_floor(program: Program) -> fx.Node | None:
    if not (scale := program.control("loss_scale")):
        return None
    schedule = program.state_input("schedule", torch.float64, 6)
    lowest = program.convert(program.emit(aten.select.int, schedule, 0, 3), dtype=torch.float32)
    return program.emit(aten.le.Tensor, scale, lowest)


def _sends_gradients(program: Program) -> bool:
    if program.find(ir.gather):
        return bool(program.find(ir.scatter_sum))
    return program.is_sharded or bool(program.find(ir.average))


def _updates(program: Program) -> bool:
    written = (ir.notes(write.all_input_nodes[0]).role for write in program.writes)
    return "parameter" in written or bool(program.updated_outside)


def _count_skips(program: Program, finite: fx.Node) -> None:
    skips, longest = (program.state_input(n, torch.int64) for n in ("skips", "longest_skips"))
    with program.epilogue():
        more = program.emit(aten.add.Tensor, skips, 1)
        now = program.emit(aten.masked_fill.Scalar, more, finite, 0)
        most = program.emit(aten.maximum.default, longest, now)
    program.write(skips, now)
    program.write(longest, most)
