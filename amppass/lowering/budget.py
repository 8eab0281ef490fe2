"""The `memory_budget` of one step, which all of its graphs share."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

from amppass.errors import AmpError

# The first graph stands in for those that follow it, which may need a little more.
_SPARE_SHARE, _SPARE_BYTES = 0.01, 4096
# Of the free memory, "auto" leaves this share for workspaces, fragmentation and other work.
RESERVE = 0.1


class OverBudget(AmpError):
    pass


@dataclasses.dataclass
class Budget:
    name: str
    given: int | float | Literal["auto"]
    # The most that any graph has needed without a budget. A fraction is of that, so a short batch
    # need not shrink as far.
    largest_peak: int = 0
    # The optimizer's state is there even while a graph only accumulates, and never reads it.
    state_bytes: int = 0
    # For "auto", from the first call: what was free, and what the step's own tensors took.
    free: int | None = None
    held: int = 0

    @property
    def is_auto(self) -> bool:
        return self.given == "auto"

    @property
    def is_fraction(self) -> bool:
        return isinstance(self.given, float)

    @property
    def limit(self) -> int:
        if isinstance(self.given, str):
            return self.held + int((1 - RESERVE) * (self.free or 0))
        return int(self.given * self.largest_peak if self.is_fraction else self.given)

    def admits(self, least: int) -> bool:
        """Whether to run a graph that can do with no less. It may take the reserve."""
        return least <= (self.held + (self.free or 0) if self.is_auto else self.limit)

    def refusal(self, least: int, resident: int) -> OverBudget:
        least = min(
            math.ceil(least * (1 + _SPARE_SHARE)) + _SPARE_BYTES, max(least, self.largest_peak)
        )
        share = math.ceil(100 * least / self.largest_peak) / 100
        return OverBudget(
            f"{self.name} cannot stay within memory_budget={self.given}. The least that it can do "
            f"with is {least} bytes ({least / 1e6:,.1f} MB), or {share} of its peak without a "
            f"budget. Weights, optimizer state and the batch take {resident / 1e6:,.1f} MB of "
            "that. Raise the budget, or use a smaller batch with accumulation_steps."
        )
