"""The `memory_budget` of one step, which all of its graphs share."""

from __future__ import annotations

import dataclasses
import math

from amppass.errors import AmpError

# The first graph stands in for those that follow it, which may need a little more.
_SPARE_SHARE, _SPARE_BYTES = 0.01, 4096


class OverBudget(AmpError):
    pass


@dataclasses.dataclass
class Budget:
    name: str
    given: int | float
    # The most that any graph has needed without a budget. A fraction is of that, so a short batch
    # need not shrink as far.
    largest_peak: int = 0
    # The optimizer's state is there even while a graph only accumulates, and never reads it.
    state_bytes: int = 0

    @property
    def is_fraction(self) -> bool:
        return isinstance(self.given, float)

    @property
    def limit(self) -> int:
        return int(self.given * self.largest_peak if self.is_fraction else self.given)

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
