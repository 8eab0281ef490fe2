"""Runs convolutions in channels-last, forward and backward: in 16 bits, and on a CPU in fp32 too.

cuDNN and oneDNN transpose any other layout, in each call. Inductor's own choice covers the forward
alone, so the backward would get a second copy of each activation.

1. The cast that narrows a weight also transposes it. Its gradient gets the weight's layout back.
2. The layout then spreads through the ops that follow.

    convolution(x, w)      ->      convolution(clone(x, channels_last), clone(w, channels_last))
"""

from __future__ import annotations

import functools

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def convolve_channels_last(program: Program) -> None:
    @functools.cache
    def transposed(node: fx.Node) -> fx.Node:
        layout = _FORMATS[ir.val(node).ndim]
        return program.emit(aten.clone.default, node, memory_format=layout)

    for node in program.nodes:
        if ir.packet(node) not in ir.CONVOLUTIONS:
            continue
        if not _gains(ir.val(node.args[0])):
            continue
        count = 3 if ir.packet(node) is aten.convolution_backward else 2
        with program.before(node):
            node.args = (*fx.map_arg(node.args[:count], transposed), *node.args[count:])
        for gradient in [item for item in node.users if count == 3 and item.args[1] == 1]:
            if ir.val(gradient).is_contiguous():
                users = set(gradient.users)
                with program.after(gradient):
                    layout = {"memory_format": torch.contiguous_format}
                    back = program.emit(aten.clone.default, gradient, **layout)
                gradient.replace_all_uses_with(back, users.__contains__)


def _gains(image: torch.Tensor) -> bool:
    if image.dtype in ir.HALF_DTYPES:
        return image.ndim in _FORMATS
    return image.is_cpu and image.dtype == torch.float32 and image.ndim == 4
