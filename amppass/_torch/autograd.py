"""Private names of autograd."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def history_of(tensor: Tensor) -> Any:
    """The backward node of the memory under a tensor. A differentiable write replaces it."""
    return (tensor if tensor._base is None else tensor._base).grad_fn
