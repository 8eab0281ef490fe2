"""What a step has learned about its own precision, from overflows and from audits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from torch import fx

from amppass.ir.notes import notes

# "widen" runs an op in fp32. "scale" multiplies its operands by powers of two, and keeps 16 bits.
# "leave_fp8" moves a matmul from fp8 back to the step's dtype.
Action = Literal["widen", "scale", "leave_fp8"]
OVERFLOW = "it overflows float16"


def target_of(heavy: fx.Node) -> str:
    """How a plan names a matmul, convolution or attention: `model.fc#1/forward`, or `/backward`.

    The site alone, `model.fc#1`, names both.
    """
    said = notes(heavy)
    is_derivative = said.phase == "backward" and not said.recomputed
    return f"{said.site}/{'backward' if is_derivative else 'forward'}"


class Repair(NamedTuple):
    action: Action
    targets: tuple[str, ...]
    cause: str
    # The user's line at which the error is made.
    where: str = ""
    # The relative error of the gradients that it mends.
    before: float = math.inf
    after: float = math.inf

    def covers(self, heavy: fx.Node) -> bool:
        return notes(heavy).site in self.targets or target_of(heavy) in self.targets


@dataclasses.dataclass(frozen=True)
class PrecisionPlan:
    repairs: tuple[Repair, ...] = ()

    @property
    def overflowed(self) -> frozenset[str]:
        """The sites that have overflowed fp16."""
        return frozenset(each.targets[0] for each in self.repairs if each.cause == OVERFLOW)

    @property
    def audited(self) -> list[Repair]:
        return [each for each in self.repairs if each.cause != OVERFLOW]

    def adding(self, *repairs: Repair) -> PrecisionPlan:
        """Of two repairs that do the same, the first stays."""
        known: dict[tuple[str, tuple[str, ...]], Repair] = {}
        for each in (*self.repairs, *repairs):
            known.setdefault((each.action, each.targets), each)
        return PrecisionPlan(tuple(sorted(known.values())))

    def with_overflows(self, sites: Iterable[str]) -> PrecisionPlan:
        return self.adding(*(Repair("widen", (site,), OVERFLOW) for site in sites))

    def as_data(self) -> list[dict[str, object]]:
        """In types that JSON and `torch.load(weights_only=True)` can hold."""
        return [each._asdict() | {"targets": list(each.targets)} for each in self.repairs]

    @classmethod
    def from_data(cls, entries: Iterable[dict[str, Any]]) -> PrecisionPlan:
        repairs = (Repair(**each)._replace(targets=tuple(each["targets"])) for each in entries)
        return cls().adding(*repairs)
