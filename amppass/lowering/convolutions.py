"""Runs a CPU's fp32 convolution as matmuls if it has fewer output pixels than output channels.

Its weight is then the largest tensor in it. oneDNN would reorder that three times in a step, and a
matmul takes it as it lies.

    convolution(x, w)      ->      mm(patches(x), w.flatten(1).T)
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.operands import arguments

# Below this many elements, a weight is reordered in no time.
MIN_WEIGHT = 2**16


def multiply_small_images(program: Program) -> None:
    for node in program.find(aten.convolution.default):
        if _suits(node, node):
            with program.before(node):
                node.replace_all_uses_with(_Convolution(program, node, node).forward())
    for node in program.find(aten.convolution_backward.default):
        if _suits(node, node.args[0]):
            with program.before(node):
                convolution = _Convolution(program, node, node.args[0])
                for item in node.users:
                    item.replace_all_uses_with(convolution.gradient(item))
    program.remove_dead_code()


def _suits(node: fx.Node, output: Any) -> bool:
    args, shape = arguments(node), ir.val(output).shape
    weight = ir.val(args["weight"])
    if not all(type(size) is int for size in (*shape, *ir.val(args["input"]).shape, *weight.shape)):
        return False
    is_plain = args["groups"] == 1 and not args["transposed"] and set(args["dilation"]) == {1}
    is_suitable = weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()
    is_large = weight.ndim == 4 and weight.numel() >= MIN_WEIGHT
    return is_plain and is_suitable and is_large and 0 < math.prod(shape) < shape[1] ** 2


class _Convolution:
    def __init__(self, program: Program, node: fx.Node, output: Any) -> None:
        """`output` is the result, or its gradient."""
        self._emit, self._args, self._output = program.emit, arguments(node), output
        self._like = program.laid_out_like
        self._kernel = ir.val(self._args["weight"]).shape[2:]
        # One number stands for both dimensions.
        self._stride, self._padding = ((2 * [*self._args[n]])[:2] for n in ("stride", "padding"))

    def forward(self) -> fx.Node:
        emit, (batch, channels, *pixels) = self._emit, ir.val(self._output).shape
        rows = emit(aten.mm.default, self._patches(), emit(aten.t.default, self._weight()))
        if bias := self._args["bias"]:
            rows = emit(aten.add.Tensor, rows, bias)
        image = emit(aten.reshape.default, rows, [batch, *pixels, channels])
        return self._like(emit(aten.permute.default, image, [0, 3, 1, 2]), ir.val(self._output))

    def gradient(self, item: fx.Node) -> fx.Node:
        emit, (batch, channels, *pixels) = self._emit, ir.val(self._output).shape
        if item.args[1] == 2:
            return emit(aten.sum.dim_IntList, self._output, [0, 2, 3])
        rows = emit(aten.permute.default, self._output, [0, 2, 3, 1])
        rows = emit(aten.reshape.default, rows, [-1, channels])
        if item.args[1] == 1:
            flat = emit(aten.mm.default, emit(aten.t.default, rows), self._patches())
            return self._like(emit(aten.reshape.default, flat, ir.val(item).shape), ir.val(item))
        patches = emit(aten.mm.default, rows, self._weight())
        patches = emit(aten.reshape.default, patches, [batch, *pixels, -1, *self._kernel])
        image = self._folded(self._folded(patches, 1), 0)
        return self._like(emit(aten.permute.default, image, [0, 3, 1, 2]), ir.val(item))

    def _weight(self) -> fx.Node:
        return self._emit(
            aten.reshape.default, self._args["weight"], [ir.val(self._output).shape[1], -1]
        )

    def _patches(self) -> fx.Node:
        emit, (down, across) = self._emit, self._padding
        image = emit(
            aten.constant_pad_nd.default, self._args["input"], [across, across, down, down]
        )
        for axis in (0, 1):
            image = emit(
                aten.unfold.default, image, 2 + axis, self._kernel[axis], self._stride[axis]
            )
        image = emit(aten.permute.default, image, [0, 2, 3, 1, 4, 5])
        return emit(aten.reshape.default, image, [-1, math.prod(ir.val(image).shape[3:])])

    def _folded(self, patches: fx.Node, axis: int) -> fx.Node:
        """Adds up the last dimension, that of the kernel, each part at its own place."""
        emit, dim, step, padding = self._emit, 1 + axis, self._stride[axis], self._padding[axis]
        *shape, taps = ir.val(patches).shape
        size, span = ir.val(self._args["input"]).shape[2 + axis], (shape[dim] - 1) * step + 1
        shape[dim] = size + 2 * padding
        parts = (emit(aten.select.int, patches, -1, tap) for tap in range(taps))
        placed = (
            emit(aten.slice_backward.default, part, shape, dim, tap, tap + span, step)
            for tap, part in enumerate(parts)
        )
        total = functools.reduce(functools.partial(emit, aten.add.Tensor), placed)
        return emit(aten.slice.Tensor, total, dim, padding, padding + size)
