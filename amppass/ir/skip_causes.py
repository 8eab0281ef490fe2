"""What a skipped update may be blamed on."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from torch import fx

from amppass.ir.nodes import line_of, module_of
from amppass.ir.notes import notes


@dataclasses.dataclass(frozen=True)
class SkipCause:
    """Something that may be the first in a call to be not finite."""

    kind: Literal["overflow", "input", "loss", "gradient"]
    name: str
    # The innermost entry of its stack trace.
    where: str
    sites: tuple[str, ...] = ()

    @classmethod
    def of(cls, check: fx.Node) -> SkipCause:
        said: Any = notes(check)
        name = said.parameter or said.source or module_of(check)
        return cls(said.blames, name, line_of(check), said.sites)
