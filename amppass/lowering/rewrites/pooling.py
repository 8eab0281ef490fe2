"""Spells out max pooling in channels-last and its derivative, so that Inductor can fuse them.

Inductor would scatter the gradients into fp32 zeros in another layout, and transpose them back.

1. Each place in a window has a tag, a small number. The forward keeps the tag of each window's
   maximum, in place of an int64 index.
2. In the backward, a pixel looks at the few windows that hold it, and takes the gradient of those
   that have kept the tag of its place.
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

    Inductor lays out a 4-D value near a convolution as if the channels were its second dimension.
    """

    def __init__(self, program: Program, image: fx.Node, axes: list[_Axis]) -> None:
        self._program, self._emit, self._axes = program, program.emit, axes
        self._dtype, self._device = ir.val(image).dtype, ir.val(image).device
        self._wide = torch.promote_types(self._dtype, torch.float32)
        # A pixel just beyond a window must not get the tag of a place in its next row.
        self._row = axes[1].overlap * axes[1].stride
        emit, pixels = self._emit, self._widened(image)
        (best, winner), *others = (
            (self._by_window(pixels, place, -math.inf), self._tag_by_window(place))
            for place in itertools.product(*(range(axis.size) for axis in axes))
        )
        for value, tag in others:  # as in ATen, the first maximum wins, or the last NaN
            is_nan = emit(aten.ne.Tensor, value, value)  # on a CPU, `isnan` is no vector op
            wins = emit(aten.logical_or.default, emit(aten.gt.Tensor, value, best), is_nan)
            if any(axis.padding for axis in axes):
                wins = emit(aten.logical_or.default, wins, emit(aten.eq.Scalar, winner, _OUTSIDE))
            # With a second reader, Inductor might store `wins`, and a CPU stores bools slowly.
            winner = emit(aten.where.self, wins, tag, winner)
            best = emit(aten.maximum.default, best, value)
        self.maxima = self._as_image(best)
        winner = emit(aten.expand.default, winner, ir.val(best).shape)
        self._winners = emit(_torch.materialized, self._as_image(winner))

    def backward(self, grad: fx.Node) -> fx.Node:
        emit, shares = self._emit, []
        grad, winners = self._widened(grad), self._widened(self._winners)
        zero = self._program.scalar(0, self._wide, self._device)
        for back in itertools.product(*(range(axis.overlap) for axis in self._axes)):
            kept = self._by_pixel(winners, back, _OUTSIDE)
            has_won = emit(aten.eq.Tensor, kept, self._tag_by_pixel(back))
            shares.append(emit(aten.where.self, has_won, self._by_pixel(grad, back, 0), zero))
        total = self._as_image(functools.reduce(functools.partial(emit, aten.add.Tensor), shares))
        if len(shares) == 1:  # its readers can compute it
            return total
        # Inductor stores a longer sum, and cannot tell from the divided indices in which layout.
        return emit(aten.as_strided.default, total, ir.val(total).shape, ir.val(total).stride())

    def _tag_by_window(self, place: Sequence[int]) -> fx.Node:
        """For each window, the tag of this place in it."""
        shape, tag = [1, 1, *(axis.pixels for axis in self._axes)], place[0] * self._row + place[1]
        tags = self._emit(aten.full.default, shape, tag, dtype=self._wide, device=self._device)
        return self._by_window(tags, place, _OUTSIDE)

    def _tag_by_pixel(self, back: Sequence[int]) -> fx.Node:
        """For each pixel, its tag in the window that `_by_pixel` gives it."""
        emit, places = self._emit, []
        for axis, count in zip(self._axes, back, strict=True):
            padded = emit(
                aten.arange.start, axis.padding, axis.padding + axis.pixels, device=self._device
            )
            in_last = emit(aten.remainder.Scalar, padded, axis.stride)
            places.append(emit(aten.add.Tensor, in_last, count * axis.stride))
        rows, columns = emit(aten.view.default, places[0], [-1, 1]), places[1]
        tags = emit(aten.add.Tensor, columns, rows, alpha=self._row)
        return self._program.convert(tags, dtype=self._wide)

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
