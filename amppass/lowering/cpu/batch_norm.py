"""Spells out a batch norm in channels-last and its derivative, in loops that suit a CPU's cache.

Inductor would go through the whole feature map once for each vector of channels, and use a small
part of every cache line that it loads. It would also divide and take a root for each pixel.

1. A sum by channel first adds up each row of pixels, which fits the cache, and then those sums.
2. The variance is the mean square of the centred values, so a large mean costs it no accuracy.
3. What depends on the channel alone is stored, and the loop over the pixels reads it.

    batch_norm(x, w, b)      ->      d = x - sum(sum(x, -1)) / n; d * stored(w * rstd(d)) + b
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments

_FORWARD = aten._native_batch_norm_legit_functional.default
_BACKWARD = aten.native_batch_norm_backward.default
# The rows of a small image are taken together, up to this many pixels.
MAX_BLOCK = 64


def spell_out_batch_norms(program: Program) -> None:
    for node in (*program.find(_FORWARD), *program.find(_BACKWARD)):
        given = arguments(node)
        if not _applies(node, given):
            continue
        with program.before(node):
            program.origin["label"] = (
                "batch_norm" if node.target is _FORWARD else "batch_norm_backward"
            )
            norm = _BatchNorm(program, given)
            results = norm.forward() if node.target is _FORWARD else norm.backward()
            for item in list(node.users):
                index: Any = item.args[1]
                item.replace_all_uses_with(program.laid_out_like(results[index], ir.val(item)))
    program.remove_dead_code()


def _applies(node: fx.Node, given: dict[str, Any]) -> bool:
    image = ir.val(given["input"])
    tensors = [arg for arg in node.all_input_nodes if ir.dtype_of(arg)]
    is_plain = image.is_cpu and all(ir.dtype_of(each) == torch.float32 for each in tensors)
    if not (is_plain and given.get("training", given.get("train"))) or image.ndim < 4:
        return False
    is_channels_last = symbols.dim_order(image)[-1] == 1
    return is_channels_last and not _torch.depends_on_data(image)


class _BatchNorm:
    """Inside, what has one value for each channel is a vector."""

    def __init__(self, program: Program, given: dict[str, Any]) -> None:
        self._emit, self._given = program.emit, given
        self._shape = ir.val(given["input"]).shape
        self._count = math.prod((self._shape[0], *self._shape[2:]))

    def forward(self) -> list[fx.Node]:
        emit, given = self._emit, self._given
        mean = emit(aten.div.Tensor, self._sum(given["input"]), self._count)
        centred = self._centred(mean)
        squares = self._sum(emit(aten.mul.Tensor, centred, centred))
        variance = emit(aten.div.Tensor, squares, self._count)
        rstd = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, given["eps"]))
        result = emit(aten.mul.Tensor, self._centred(mean), self._spread(self._gain(rstd)))
        if given["bias"] is not None:
            result = emit(aten.add.Tensor, result, self._spread(given["bias"]))
        unbiased = emit(aten.div.Tensor, squares, self._count - 1)
        averages = self._moved("running_mean", mean), self._moved("running_var", unbiased)
        return [result, mean, rstd, *averages]

    def backward(self) -> list[fx.Node]:
        emit, given = self._emit, self._given
        grad, mean, rstd = given["grad_out"], given["save_mean"], given["save_invstd"]
        of_bias = self._sum(grad)
        along = self._sum(emit(aten.mul.Tensor, grad, self._centred(mean)))
        of_weight = emit(aten.mul.Tensor, along, rstd)
        # The output has a fixed mean and variance, so the gradient loses what would change those.
        shift = emit(aten.div.Tensor, of_bias, self._count)
        stretch = emit(aten.mul.Tensor, emit(aten.div.Tensor, of_weight, self._count), rstd)
        lost = emit(aten.mul.Tensor, self._centred(mean), self._spread(stretch))
        rest = emit(aten.sub.Tensor, grad, emit(aten.add.Tensor, lost, self._spread(shift)))
        return [emit(aten.mul.Tensor, rest, self._spread(self._gain(rstd))), of_weight, of_bias]

    def _sum(self, values: fx.Node) -> fx.Node:
        emit, shape = self._emit, self._shape
        is_small = symbols.hint(shape[-2] * shape[-1]) <= MAX_BLOCK
        # In this order, Inductor's default layout for the partial sums is the right one.
        pixels = emit(aten.permute.default, values, [0, *range(2, len(shape)), 1])
        blocks = emit(aten.sum.dim_IntList, pixels, [-3, -2] if is_small else [-2])
        stored = emit(_torch.materialized, blocks)
        return emit(aten.sum.dim_IntList, stored, list(range(ir.val(stored).ndim - 1)))

    def _centred(self, mean: fx.Node) -> fx.Node:
        """Anew for each reader, since Inductor may store what is shared."""
        return self._emit(aten.sub.Tensor, self._given["input"], self._spread(mean))

    def _gain(self, rstd: fx.Node) -> fx.Node:
        weight = self._given["weight"]
        return rstd if weight is None else self._emit(aten.mul.Tensor, rstd, weight)

    def _spread(self, vector: fx.Node) -> fx.Node:
        stored = self._emit(_torch.materialized, vector)
        return self._emit(aten.reshape.default, stored, [-1, *[1] * (len(self._shape) - 2)])

    def _moved(self, average: str, value: fx.Node) -> fx.Node:
        momentum = self._given["momentum"]
        kept = self._emit(aten.mul.Tensor, self._given[average], 1 - momentum)
        return self._emit(aten.add.Tensor, kept, value, alpha=momentum)
