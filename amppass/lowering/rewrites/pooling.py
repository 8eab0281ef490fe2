"""Spells out max pooling in channels-last and its derivative, so that Inductor can fuse them.

Inductor would scatter the gradients into fp32 zeros in another layout, and transpose them back.

1. Each pixel has a tag, a small number that no other pixel of a window shares. The forward keeps
   the tag of each window's maximum, in place of an int64 index.
2. In the backward, a pixel looks at the few windows that hold it, and takes the gradient of those
   that have kept its tag.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments

# The most pixels in a window, and windows over a pixel. Each is a load in the kernel.
MAX_PIXELS, MAX_WINDOWS = 9, 4
_BACKWARD = aten.max_pool2d_with_indices_backward.default
_CHANNELS_LAST = [0, 2, 3, 1]
# The tag of the padding.
_OUTSIDE = -1


class _Axis(NamedTuple):
    pixels: int
    windows: int
    size: int
    stride: int
    padding: int

    @property
    def overlap(self) -> int:
        return math.ceil(self.size / self.stride)


def spell_out_pooling(program: Program) -> None:
    for pool in program.find(aten.max_pool2d_with_indices.default):
        items = {item.args[1]: item for item in pool.users}
        backwards = list(items[1].users) if 1 in items else []
        is_trained = 0 in items and {node.target for node in backwards} == {_BACKWARD}
        if not is_trained or not (axes := _axes(pool)):
            continue
        with program.before(pool):
            pooling = _Pooling(program, pool.all_input_nodes[0], axes)
        items[0].replace_all_uses_with(pooling.maxima)
        for node in backwards:
            with program.before(node):
                node.replace_all_uses_with(pooling.backward(node.all_input_nodes[0]))
    program.remove_dead_code()


def _axes(pool: fx.Node) -> list[_Axis] | None:
    given, image = arguments(pool), ir.val(pool.args[0])
    if image.ndim != 4 or list(symbols.dim_order(image)) != _CHANNELS_LAST:
        return None
    settings = (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    axes = [
        _Axis(image.shape[dim], ir.val(pool)[0].shape[dim], *(each[end] for each in settings))
        for dim, end in ((2, 0), (3, -1))
    ]
    if set(given["dilation"]) != {1} or any(type(n) is not int for axis in axes for n in axis):
        return None
    is_small = math.prod(axis.size for axis in axes) <= MAX_PIXELS
    return axes if is_small and math.prod(axis.overlap for axis in axes) <= MAX_WINDOWS else None


class _Pooling:
    """Every tensor keeps an image's order of dimensions.

    Inductor lays out all 4-D values near a convolution as if the channels were their second one.
    """

    def __init__(self, program: Program, image: fx.Node, axes: list[_Axis]) -> None:
        self._program, self._emit, self._axes = program, program.emit, axes
        self._dtype, self._device = ir.val(image).dtype, ir.val(image).device
        self._wide = torch.promote_types(self._dtype, torch.float32)
        emit, pixels, tags = self._emit, self._widened(image), self._tags()
        window = [
            (self._by_window(pixels, place, -math.inf), self._by_window(tags, place, _OUTSIDE))
            for place in itertools.product(*(range(axis.size) for axis in axes))
        ]
        values = (value for value, _ in window)
        best = functools.reduce(functools.partial(emit, aten.maximum.default), values)
        self.maxima = emit(_torch.materialized, self._as_image(best))
        self._winners = emit(_torch.materialized, self._as_image(self._winner_in(window)))

    def _winner_in(self, window: list[tuple[fx.Node, fx.Node]]) -> fx.Node:
        """As in ATen, the first maximum wins, or the last NaN.

        Each comparison has one reader. Inductor would store a shared one, which is slow on a CPU.
        """
        emit, best, winner = self._emit, self._widened(self.maxima), window[-1][1]
        for value, tag in reversed(window[:-1]):
            wins = emit(aten.eq.Tensor, value, best)
            if any(axis.padding for axis in self._axes):
                wins = emit(aten.logical_and.default, wins, emit(aten.ne.Scalar, tag, _OUTSIDE))
            winner = emit(aten.where.self, wins, tag, winner)
        for value, tag in window:  # Inductor's `isnan` takes one element at a time
            winner = emit(aten.where.self, emit(aten.ne.Tensor, value, value), tag, winner)
        return winner

    def backward(self, grad: fx.Node) -> fx.Node:
        emit, tags, shares = self._emit, self._tags(), []
        grad, winners = self._widened(grad), self._widened(self._winners)
        zero = self._program.scalar(0, self._wide, self._device)
        for back in itertools.product(*(range(axis.overlap) for axis in self._axes)):
            has_won = emit(aten.eq.Tensor, self._by_pixel(winners, back, _OUTSIDE), tags)
            for dim, (axis, count) in enumerate(zip(self._axes, back, strict=True)):
                if (reach := axis.size - count * axis.stride) < axis.stride:
                    is_inside = emit(aten.lt.Scalar, self._places(dim, axis.stride), reach)
                    has_won = emit(aten.logical_and.default, has_won, is_inside)
            shares.append(emit(aten.where.self, has_won, self._by_pixel(grad, back, 0), zero))
        return self._as_image(functools.reduce(functools.partial(emit, aten.add.Tensor), shares))

    def _tags(self) -> fx.Node:
        rows, columns = (self._places(dim, axis.size) for dim, axis in enumerate(self._axes))
        tags = self._emit(aten.add.Tensor, columns, rows, alpha=self._axes[1].size)
        return self._program.convert(tags, dtype=self._wide)

    def _places(self, dim: int, period: int) -> fx.Node:
        """The number of each row, or each column, in the padded image, modulo `period`."""
        emit, axis = self._emit, self._axes[dim]
        numbers = emit(aten.arange.default, axis.pixels, device=self._device)
        numbers = emit(aten.remainder.Scalar, emit(aten.add.Tensor, numbers, axis.padding), period)
        return emit(aten.view.default, numbers, [1, 1, 1, -1] if dim else [1, 1, -1, 1])

    def _by_window(self, pixels: fx.Node, place: Sequence[int], outside: float) -> fx.Node:
        """For each window, the pixel at this place in it."""
        for dim, (axis, start) in enumerate(zip(self._axes, place, strict=True), 2):
            length = (axis.windows - 1) * axis.stride + 1
            pixels = self._shifted(pixels, dim, axis.padding - start, length, outside)
            pixels = self._emit(aten.slice.Tensor, pixels, dim, None, None, axis.stride)
        return pixels

    def _by_pixel(self, windows: fx.Node, back: Sequence[int], outside: float) -> fx.Node:
        """For each pixel, the last window that starts at or before it, or one so many earlier."""
        for dim, (axis, count) in enumerate(zip(self._axes, back, strict=True), 2):
            windows = self._emit(aten.repeat_interleave.self_int, windows, axis.stride, dim)
            shift = count * axis.stride - axis.padding
            windows = self._shifted(windows, dim, shift, axis.pixels, outside)
        return windows

    def _shifted(self, node: fx.Node, dim: int, shift: int, length: int, fill: float) -> fx.Node:
        """Moved by `shift` along a dimension, and cut or filled to this length."""
        ends = [max(shift, 0), max(length - shift - ir.val(node).shape[dim], 0)]
        if any(ends):
            node = self._emit(aten.constant_pad_nd.default, node, [0, 0] * (3 - dim) + ends, fill)
        return self._emit(aten.narrow.default, node, dim, max(-shift, 0), length)

    def _widened(self, image: fx.Node) -> fx.Node:
        return self._program.convert(image, dtype=self._wide)

    def _as_image(self, values: fx.Node) -> fx.Node:
        narrow = self._program.convert(values, dtype=self._dtype)
        return self._emit(aten.clone.default, narrow, memory_format=torch.channels_last)
