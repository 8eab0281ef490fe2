"""The role of every input and output of a graph."""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal, NamedTuple

from amppass.ir.notes import Role


class Input(NamedTuple):
    role: Role
    name: str

    @property
    def is_owned(self) -> bool:
        """Whether the step keeps this tensor, and not the user."""
        return self.role in ("master", "sum", "control", "scales")


class Output(NamedTuple):
    """The roles are these:

    - A "result" is returned by the step, or stored in one of the user's objects.
    - A "master" is the fp32 form of a result that replaces a 16-bit tensor of this name.
    - "scales" go with a result that is the codes of an optimizer's state.
    - A "report" is read by the runtime, such as "skipped".
    - A "held" value is there for a later pass, such as "finite". So is a "branch", an integer on
      which the step has branched. These two kinds come last, and the last pass drops them.
    """

    role: Literal["result", "master", "scales", "report", "held", "branch"]
    name: str = ""
    # For a master or scales, the place of the result. For a branch, the value that was assumed.
    number: int = 0
    # This graph does only a part of the step, and the output belongs to another part.
    is_left_out: bool = False

    @property
    def is_for_passes(self) -> bool:
        return self.role in ("held", "branch")


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # For each input that is the local part of a DTensor: its name, and its placements on the mesh.
    placements: tuple[tuple[str, str], ...] = ()

    @functools.cached_property
    def reports(self) -> dict[str, int]:
        return {each.name: i for i, each in enumerate(self.outputs) if each.role == "report"}

    @functools.cached_property
    def masters(self) -> dict[int, Output]:
        return {i: each for i, each in enumerate(self.outputs) if each.role == "master"}

    @functools.cached_property
    def scales(self) -> dict[int, Output]:
        return {i: each for i, each in enumerate(self.outputs) if each.role == "scales"}

    @functools.cached_property
    def left_out(self) -> frozenset[int]:
        return frozenset(i for i, each in enumerate(self.outputs) if each.is_left_out)


class Summed(NamedTuple):
    """The gradient that goes into one of a window's sums."""

    parameter: str
    # Which call of `backward()` makes it, from 0.
    backward_pass: int
    # The step updates the parameter itself.
    is_updated: bool
