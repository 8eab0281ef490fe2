"""Chooses the layouts for a CPU's fp32 convolutions and matmuls."""

from __future__ import annotations

from typing import Any

import torch

from amppass import ir, symbols
from amppass.ir import Program, aten

# Transposing a weight there and back costs about as much as reordering this many activations.
ACTIVATIONS_PER_WEIGHT = 4
# From this many columns for each row, as with a vocabulary, MKL is faster on the transpose.
WIDE = 32


def layout_settings(program: Program) -> dict[str, Any]:
    """Whether Inductor may run the convolutions in channels-last.

    That saves reordering the activations. But the weights are the user's and keep their layout, so
    each call transposes them, and their gradients back. In 16 bits the casts do that on the way.
    """
    activations = weights = 0
    for node in program.find(aten.convolution.default):
        result, given, weight = map(ir.val, (node, *node.args[:2]))
        if weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous():
            activations += symbols.hint(given.numel() + result.numel())
            weights += symbols.hint(weight.numel())
    return {"layout_optimization": False} if activations < ACTIVATIONS_PER_WEIGHT * weights else {}


def transpose_wide_matmuls(program: Program) -> None:
    for node in program.find(aten.mm.default):
        result, weight = ir.val(node), ir.val(node.args[1])
        rows, columns = map(symbols.hint, result.shape)
        is_linear = symbols.hint(weight.stride(0)) == 1
        if result.is_cpu and result.dtype == torch.float32 and is_linear and columns >= WIDE * rows:
            with program.before(node):
                flipped = [program.emit(aten.t.default, arg) for arg in reversed(node.args)]
                product = program.emit(aten.t.default, program.emit(aten.mm.default, *flipped))
                node.replace_all_uses_with(program.laid_out_like(product, result))
    program.remove_dead_code()
