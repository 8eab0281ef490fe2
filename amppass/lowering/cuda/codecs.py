"""The ops of `ir.compact` and `ir.masters` in Triton. Each lane holds its group's scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir.compact import LARGEST_SCALE, LEAST_SCALE, NOISE_FACTOR, TOP_SHARE
from amppass.ir.masters import EXPONENT_BITS, PARTS

SOURCE = f"""\
@triton.jit
def noise(steps, seed):
    offset = steps * {NOISE_FACTOR}
    total = offset - tl.floor(offset) + seed
    return total - tl.floor(total)


@triton.jit
def group_scales(x, mask):
    groups = tl.reshape(tl.where(mask, tl.abs(x), 0.0), [x.shape[0] // {ir.GROUP}, {ir.GROUP}])
    most = tl.reduce(groups, 1, larger)
    most = tl.clamp(most, {LEAST_SCALE!r}, {LARGEST_SCALE!r}, tl.PropagateNan.ALL)
    return tl.reshape(tl.broadcast_to(most[:, None], groups.shape), x.shape)


@triton.jit
def share_of(size, top: tl.constexpr):
    square = (size * (1.0 / top)) * (size * (1.0 / top))
    return square if top == 127 else square * square


@triton.jit
def decode(codes, scale, top: tl.constexpr):
    size = codes.to(tl.float32)
    return tl.where(size < 0, -scale, scale) * share_of(size, top)


@triton.jit
def encode(x, scale, seed, top: tl.constexpr):
    share = tl.abs(x) / scale
    steps = (tl.sqrt(share) if top == 127 else tl.sqrt(tl.sqrt(share))) * top
    below = tl.floor(steps)
    low, high = share_of(below, top), share_of(below + 1, top)
    size = tl.where(share - low > noise(steps, seed) * (high - low), below + 1, below)
    size = tl.where(share > {TOP_SHARE!r}, top, size)
    if top == 127:
        codes = tl.where(x < 0, -size, size).to(tl.int8)
    else:
        codes = tl.where(x > 0, tl.maximum(size, 1.0), 0.0).to(tl.uint8)
    return codes


@triton.jit
def power_below(weight, tiny: tl.constexpr, largest: tl.constexpr):
    bits = weight.to(tl.int32, bitcast=True) & {EXPONENT_BITS}
    return tl.clamp(bits.to(tl.float32, bitcast=True), tiny, largest)


@triton.jit
def in_parts(x, weight, eps: tl.constexpr, tiny: tl.constexpr, largest: tl.constexpr):
    return (x - weight) / power_below(weight, tiny, largest) * ({PARTS} / eps)


@triton.jit
def with_parts(weight, parts, eps: tl.constexpr, tiny: tl.constexpr, largest: tl.constexpr):
    return weight + parts * (eps / {PARTS}) * power_below(weight, tiny, largest)


@triton.jit
def dither(x, weight, seed, eps: tl.constexpr, tiny: tl.constexpr, largest: tl.constexpr):
    parts = in_parts(x, weight, eps, tiny, largest)
    below = tl.floor(parts)
    threshold = noise(x / power_below(weight, tiny, largest), seed)
    parts = tl.where(parts - below > threshold, below + 1, below)
    return tl.where(tl.abs(weight) <= largest, with_parts(weight, parts, eps, tiny, largest), x)


@triton.jit
def with_bits(weight, bits):
    whole = (weight.to(tl.int32, bitcast=True) + bits.to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where((weight != 0) & (tl.abs(weight) <= {LARGEST_SCALE!r}), whole, weight)


@triton.jit
def lacking_bits(x, weight):
    bits = x.to(tl.int32, bitcast=True) - weight.to(tl.int32, bitcast=True)
    return tl.minimum(tl.maximum(bits, -32767), 32767).to(tl.int16)

"""
OPS = (ir.group_scales, ir.spread, ir.decode, ir.encode, ir.follow, ir.remainder, ir.dither)


def _limits(half: torch.dtype) -> str:
    info = torch.finfo(half)
    return f"{info.eps!r}, {info.tiny!r}, {info.max!r}"


def _rounded(x: str, half: torch.dtype) -> str:
    return f"{x}.to(tl.{str(half).removeprefix('torch.')}).to(tl.float32)"


def call_of(node: Any, name_of: Callable[[fx.Node], str]) -> str:
    """The expression for one of `OPS`. `@mask` is true in the lanes that have an element."""
    first, *rest = fx.map_arg(node.args, name_of)
    op, dtype, given = node.target, ir.val(node).dtype, ir.val(node.args[0]).dtype
    if op is ir.spread:
        return first
    if op is ir.group_scales:
        return f"group_scales({first}, @mask)"
    if op is ir.decode:
        return f"decode({first}, {rest[0]}, {torch.iinfo(given).max})"
    if op is ir.encode:
        return f"encode({first}, {rest[0]}, {rest[1]}, {torch.iinfo(dtype).max})"
    if op is ir.dither:
        return f"dither({first}, {_rounded(first, rest[1])}, {rest[0]}, {_limits(rest[1])})"
    if op is ir.remainder:
        weight = _rounded(first, rest[0])
        parts = f"tl.floor(in_parts({first}, {weight}, {_limits(rest[0])}) + 0.5)"
        in_8_bits = f"tl.clamp({parts}, -127.0, 127.0).to(tl.int8)"
        return in_8_bits if dtype == torch.int8 else f"lacking_bits({first}, {weight})"
    weight, half = f"{rest[0]}.to(tl.float32)", ir.val(node.args[1]).dtype
    return {
        torch.int8: f"with_parts({weight}, {first}.to(tl.float32), {_limits(half)})",
        torch.int16: f"with_bits({weight}, {first})",
        torch.float32: f"tl.where({_rounded(first, half)} == {weight}, {first}, {weight})",
    }[given]
