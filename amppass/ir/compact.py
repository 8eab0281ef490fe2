"""The ops that store optimizer state in 8 bits.

Each group of elements that lie together in memory has a scale, which is its largest magnitude. A
code stands for a power of its share of that, so that small elements keep their precision too:

    int8:   scale * sign(code) * (code / 127)**2
    uint8:  scale * (code / 255)**4, which is 0 only for a true 0, since it may divide

With `in_fp32`, an op takes or gives the codes of that dtype as floats, for a CPU's vector code.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amppass.ir.ops import composite

GROUP = 32
IN_FP32 = "*, ScalarType? in_fp32=None"
# A tensor of at most so many elements stays in fp32.
SMALL = 4096
# Within these limits, every code stands for a normal, finite number.
LEAST_SCALE, LARGEST_SCALE = 2.0**-90, torch.finfo(torch.float32).max
# From this share on an element gets the top code, however a compiler has rounded it. The scale can
# then be read off the decoded values, which makes a resume exact.
TOP_SHARE = 1 - 2.0**-17
# It spreads close values over the range of the noise.
NOISE_FACTOR = 1021


def group_count(elements: int) -> int:
    return -(-elements // GROUP)


def share_of(code: Tensor, dtype: torch.dtype) -> Tensor:
    """Of the scale. The code is given as a float."""
    root = code * (1 / torch.iinfo(dtype).max)  # exactly 1 at the top
    return root * root.abs() if dtype.is_signed else root.square().square()


def noise(steps: Tensor, seed: Tensor) -> Tensor:
    """Uniform in [0, 1), as `seed` is. It differs among elements, whatever their places."""
    offset = steps * NOISE_FACTOR
    total = offset - offset.floor() + seed.to(steps.device)
    return total - total.floor()


@composite("(Tensor x, *, int[]? order=None) -> Tensor")
def group_scales(x: Tensor, order: list[int] | None = None) -> Tensor:
    """`order` has the dimensions from the outermost in memory, unless that is the usual one."""
    sizes = (x.permute(order) if order else x).abs().reshape(-1)
    if rest := sizes.numel() % GROUP:
        sizes = F.pad(sizes, (0, GROUP - rest))
    return sizes.view(-1, GROUP).amax(1).clamp(LEAST_SCALE, LARGEST_SCALE)


@composite("(Tensor scales, Tensor like, *, int[]? order=None) -> Tensor")
def spread(scales: Tensor, like: Tensor, order: list[int] | None = None) -> Tensor:
    """For each element of a tensor such as `like`, the scale of its group."""
    flat = scales[:, None].expand(-1, GROUP).reshape(-1)
    flat = flat[: like.numel()] if like.numel() % GROUP else flat
    if not order:
        return flat.view(like.shape)
    return flat.view(like.permute(order).shape).permute([*map(order.index, range(like.ndim))])


@composite(f"(Tensor codes, Tensor scale, {IN_FP32}) -> Tensor")
def decode(codes: Tensor, scale: Tensor, in_fp32: Any = None) -> Tensor:
    return share_of(codes.float(), in_fp32 or codes.dtype) * scale


@composite(f"(Tensor x, Tensor scale, Tensor? seed, ScalarType dtype, {IN_FP32}) -> Tensor")
def encode(x: Tensor, scale: Tensor, seed: Any, dtype: torch.dtype, in_fp32: Any = None) -> Tensor:
    """With a seed, it rounds up or down at random, so that on average the code stands for `x`."""
    top, share = torch.iinfo(dtype).max, x.abs() / scale
    steps = (share.sqrt() if dtype.is_signed else share.sqrt().sqrt()) * top
    below = steps.floor()
    low, high = share_of(below, dtype), share_of(below + 1, dtype)
    threshold = 0.5 if seed is None else noise(steps, seed)
    size = torch.where(share - low > threshold * (high - low), below + 1, below)
    size = torch.where(share > TOP_SHARE, top, size)
    if dtype.is_signed:
        codes = torch.where(x < 0, -size, size)
    else:
        codes = torch.where(x > 0, torch.where(size < 1, 1, size), 0)
    return codes if in_fp32 else codes.to(dtype)
