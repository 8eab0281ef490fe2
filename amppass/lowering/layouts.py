"""Decides whether Inductor may run a CPU's fp32 convolutions in channels-last.

That layout saves reordering the activations. But the weights are the user's and keep their layout,
so each call transposes them, and their gradients back. In 16 bits the casts do that on the way.
"""

from __future__ import annotations

from typing import Any

import torch

from amppass import ir, symbols
from amppass.ir import Program, aten

# Transposing a weight there and back costs about as much as reordering this many activations.
ACTIVATIONS_PER_WEIGHT = 4


def layout_settings(program: Program) -> dict[str, Any]:
    activations = weights = 0
    for node in program.find(aten.convolution.default):
        result, given, weight = map(ir.val, (node, *node.args[:2]))
        if weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous():
            activations += symbols.hint(given.numel() + result.numel())
            weights += symbols.hint(weight.numel())
    return {"layout_optimization": False} if activations < ACTIVATIONS_PER_WEIGHT * weights else {}
