"""The ops on the master of a 16-bit tensor. Its dtype says in which form it is kept.

float32:  the whole value
int16:    the bits that a bf16 weight lacks
int8:     what the weight lacks, in 255ths of the distance to the next 16-bit number
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.ir.compact import IN_FP32, noise
from amppass.ir.ops import composite

# It is odd, so no master lies halfway between two weights.
PARTS = 255
EXPONENT_BITS = 0x7F800000


def _power_below(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Times the `eps` of the dtype, it is the distance from a weight to the next."""
    power = (weight.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    return power.clamp_(torch.finfo(dtype).tiny, torch.finfo(dtype).max)


def _in_parts(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return (x - weight) / _power_below(weight, dtype) * (PARTS / torch.finfo(dtype).eps)


def _with_parts(weight: Tensor, parts: Tensor, dtype: torch.dtype) -> Tensor:
    # In place, since op by op each result would be one more copy of a large weight.
    return _power_below(weight, dtype).mul_(torch.finfo(dtype).eps / PARTS).mul_(parts).add_(weight)


@composite(f"(Tensor master, Tensor stored, {IN_FP32}) -> Tensor")
def follow(master: Tensor, stored: Tensor, in_fp32: Any = None) -> Tensor:
    """The value in fp32. It is within half a step of the 16-bit tensor, whoever wrote that last."""
    wide, form = stored.float(), in_fp32 or master.dtype
    if form == torch.int8:
        return _with_parts(wide, master, stored.dtype)
    if form != torch.int16:
        return torch.where(_torch.rounded(master, stored.dtype) == wide, master, wide)
    if stored.dtype != torch.bfloat16:  # it has been converted since
        return wide
    bits = torch.where((stored != 0) & (stored.abs() < torch.inf), master, 0)
    return bits.int().add_(wide.view(torch.int32)).view(torch.float32)


@composite(f"(Tensor x, ScalarType half, ScalarType dtype, {IN_FP32}) -> Tensor")
def remainder(x: Tensor, half: torch.dtype, dtype: torch.dtype, in_fp32: Any = None) -> Tensor:
    """The master in this dtype, for the weight that `x` rounds to."""
    weight, top = _torch.rounded(x, half), torch.iinfo(dtype).max
    if dtype == torch.int16:
        rest = x.view(torch.int32) - weight.view(torch.int32)
    else:
        rest = _in_parts(x, weight, half).round()
    return rest.clamp(-top, top).to(torch.float32 if in_fp32 else dtype)


@composite("(Tensor x, Tensor seed, ScalarType half) -> Tensor")
def dither(x: Tensor, seed: Tensor, half: torch.dtype) -> Tensor:
    """At random, one of the two nearest values that a weight and 8 bits hold. Their mean is `x`."""
    weight = _torch.rounded(x, half)
    parts = _in_parts(x, weight, half)
    below = parts.floor()
    threshold = noise(x / _power_below(weight, half), seed)  # many weights may move equally far
    parts = torch.where(parts - below > threshold, below + 1, below)
    return torch.where(weight.abs() < torch.inf, _with_parts(weight, parts, half), x)
