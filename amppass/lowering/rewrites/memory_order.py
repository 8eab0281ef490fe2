"""The order in which a tensor's elements lie in memory."""

from __future__ import annotations

from torch import Tensor


def memory_order(value: Tensor) -> list[int] | None:
    """The dimensions longer than 1, outermost first. None unless the tensor is one fixed block."""
    if not all(type(n) is int for n in (*value.shape, *value.stride())):
        return None
    order = sorted((d for d, n in enumerate(value.shape) if n > 1), key=value.stride, reverse=True)
    block = 1
    for dim in reversed(order):
        if value.stride(dim) != block:
            return None
        block *= value.shape[dim]
    return order
