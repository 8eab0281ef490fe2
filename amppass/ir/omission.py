"""What an abridged graph knows of the layers that it leaves out."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# The middle layer stands for those that are left out, too.
BEFORE, MIDDLE, BEHIND = -1, 0, 1


class Omission(NamedTuple):
    """Of one stack of equal layers."""

    layers: int
    # For each input or name that differs from layer to layer, what it is in all of them.
    series: Sequence[Sequence[Hashable]]


class Layer(NamedTuple):
    """Where a node lies in such a stack."""

    # The place of its omission among those of the program.
    stack: int
    side: int
