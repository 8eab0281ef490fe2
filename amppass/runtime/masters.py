"""The fp32 master of each 16-bit tensor.

There is one table for all steps: two that train the same weights must see each other's small
updates. A master is filed under its tensor's memory, and under its slot for one that replaces it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from torch import Tensor

from amppass import _torch
from amppass.capture.base import ByHome, Home, memory_of

clock = itertools.count(1)


class Master(NamedTuple):
    wide: Tensor
    # The version of the 16-bit tensor when the step last wrote it.
    version: int
    # When a state dict last set it, by `clock`.
    loaded_at: int


table = ByHome[Master]()


def file(stored: Tensor, wide: Tensor, home: Home | None, loaded_at: int = 0) -> None:
    master = Master(wide, _torch.version(stored), loaded_at)
    table.set(memory_of(stored), master)
    if home and home.is_slot:
        table.set(home, master)
