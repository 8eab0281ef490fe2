"""The master of each 16-bit tensor.

There is one table for all steps: two that train the same weights must see each other's small
updates. A master is filed under its tensor's memory, and under its slot for one that replaces it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.capture.base import ByHome, Home, memory_of

clock = itertools.count(1)


class Master(NamedTuple):
    # In one of the forms of `ir.masters`.
    kept: Tensor
    # The version of the 16-bit tensor when the step last wrote it.
    version: int
    # When a state dict last set it, by `clock`.
    loaded_at: int


table = ByHome[Master]()


def file(stored: Tensor, kept: Tensor, home: Home | None, loaded_at: int = 0) -> None:
    master = Master(kept, _torch.version(stored), loaded_at)
    table.set(memory_of(stored), master)
    if home and home.is_slot:
        table.set(home, master)


def of(stored: Tensor) -> Master | None:
    """On the tensor's device. One that has been loaded may have waited on the host until now."""
    found = table.get(home := memory_of(stored))
    if found and found.kept.device != stored.device:
        with torch.inference_mode(False):
            table.set(home, found := found._replace(kept=found.kept.to(stored.device)))
    return found


def in_form(kept: Tensor, stored: Tensor, dtype: torch.dtype) -> Tensor:
    if kept.dtype == dtype:
        return kept
    wide = ir.follow(kept.to(stored.device), stored.detach())
    return wide if dtype == torch.float32 else ir.remainder(wide, stored.dtype, dtype)


def write(stored: Tensor, kept: Tensor, new: Tensor) -> None:
    """Give a 16-bit tensor and its master a value in fp32, from outside a graph."""
    if kept.dtype == torch.int8:  # a seed from the values is the same on each rank and in each run
        new = ir.dither(new, new.view(torch.int32).sum() % 2**23 / 2**23, stored.dtype)
    kept.copy_(new if kept.is_floating_point() else ir.remainder(new, stored.dtype, kept.dtype))
    stored.copy_(new)
