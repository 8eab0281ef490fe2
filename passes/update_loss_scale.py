"""Takes one step of a dynamic loss scale's schedule, on the device.

The schedule's numbers are an input, so that loading a checkpoint compiles nothing.
After an overflow in the forward, which the scale has no part in, the schedule stands still.

    (nothing)      ->      copy_(loss_scale, update_scale(finite, loss_scale, ...)[0])
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import Program


def update_loss_scale(program: Program) -> None:
    scale = program.control("loss_scale")
    if program.finite is None or program.defers_skip or scale is None:
        return
    counters = [program.state_input(name, torch.int64) for name in ("clean_calls", "budget")]
    state = [scale, *counters]
    schedule = program.state_input("schedule", torch.float64, 6)
    with program.epilogue():
        update = program.emit(ir.update_scale, program.finite, *state, schedule)
        updated = [program.item(update, index) for index in range(len(state))]
        if program.fits:
            pairs = zip(updated, state, strict=True)
            updated = [program.emit(ir.commit, program.fits, new, old) for new, old in pairs]
    for target, value in zip(state, updated, strict=True):
        program.write(target, value)
