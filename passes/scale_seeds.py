"""Multiplies the seed of each backward pass by the loss scale.

The seed is scaled, not the loss, so no value of the forward changes. An unscale follows at once,
which keeps the graph's meaning. The next pass moves it as far down as it can go.

    g = seed(ones)      ->      g = unscale(scale(seed(ones), S), S)
"""

from __future__ import annotations

import torch

from amppass import ir
from amppass.ir import Program


def scale_seeds(program: Program) -> None:
    for seed in program.find(ir.seed):
        loss_scale = program.state_input("loss_scale", torch.float32)
        with program.after(seed):
            scaled = program.replace_uses(seed, ir.scale, seed, loss_scale)
            program.replace_uses(scaled, ir.unscale, scaled, loss_scale)
