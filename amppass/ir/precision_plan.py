"""What a step has learned about its own precision, from overflows and from audits."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from amppass.ir.notes import notes

# "widen" runs an op in fp32. "scale" multiplies its operands by powers of two, and keeps 16 bits.
# "leave_fp8" moves a matmul from fp8 back to the step's dtype.
# "widen_state" keeps tensors of an optimizer's state in fp32.
Action = Literal["widen", "scale", "leave_fp8", "widen_state"]
OVERFLOW = "it overflows float16"

# What a graph shows of an optimizer's state: that it is never negative, that it may be, or that its
# root is taken. If graphs differ, the later of these holds. A reason against any code beats all.
POSITIVE, SIGNED, ROOTED = _CODES = ("positive", "signed", "rooted")
_CODE_DTYPES = {POSITIVE: torch.uint8, SIGNED: torch.int8, ROOTED: torch.uint8}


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
    # The name of each tensor of an optimizer's state, with its code or the reason for none.
    state_codes: tuple[tuple[str, str], ...] = ()

    @functools.cached_property
    def codes(self) -> dict[str, str]:
        """The same, after the repairs."""
        harmed = (each for each in self.repairs if each.action == "widen_state")
        return dict(self.state_codes) | {name: x.cause for x in harmed for name in x.targets}

    def dtype_of_state(self, name: str) -> torch.dtype | None:
        """That of its codes, if it has any."""
        return _CODE_DTYPES.get(self.codes.get(name, ""))

    def with_codes(self, found: Mapping[str, str]) -> PrecisionPlan:
        def rank(code: str) -> int:
            return _CODES.index(code) if code in _CODES else len(_CODES)

        known = dict(self.state_codes)
        known |= {name: max(known.get(name, code), code, key=rank) for name, code in found.items()}
        merged = tuple(sorted(known.items()))
        return self if merged == self.state_codes else dataclasses.replace(self, state_codes=merged)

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
        return dataclasses.replace(self, repairs=tuple(sorted(known.values())))

    def with_overflows(self, sites: Iterable[str]) -> PrecisionPlan:
        return self.adding(*(Repair("widen", (site,), OVERFLOW) for site in sites))

    def as_data(self) -> list[dict[str, object]]:
        """In types that JSON and `torch.load(weights_only=True)` can hold."""
        return [each._asdict() | {"targets": list(each.targets)} for each in self.repairs]

    @classmethod
    def from_data(cls, entries: Iterable[dict[str, Any]]) -> PrecisionPlan:
        repairs = (Repair(**each)._replace(targets=tuple(each["targets"])) for each in entries)
        return cls().adding(*repairs)
