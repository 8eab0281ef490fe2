"""What is known of the layers that a step may skip. `layer_drop` finds it and uses it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class OpKey(NamedTuple):
    """Names a value of the forward pass, whichever layers have been skipped before it."""

    # How many of the plan's branches lie in front of it.
    branch: int
    # Its op, lines and module, and how many values since the last branch have had the same.
    place: Any
    number: int = 0


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    # By the line of a branch: the answer that runs the layer.
    runs_on: Mapping[str, bool]
    # For a trace that is made only to be compared: whether it skips the layer of a branch, from 1.
    skips: Callable[[int], bool] | None = None
    # All values but views, and those values that only a layer which runs makes.
    values: frozenset[OpKey] = frozenset()
    inside: frozenset[OpKey] = frozenset()
    # For each result of a layer: what takes its place if the layer is skipped.
    stand_ins: Mapping[OpKey, OpKey] = dataclasses.field(default_factory=dict)
