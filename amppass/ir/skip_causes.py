"""What a skipped update may be blamed on."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

from torch import fx

from amppass.ir.nodes import line_of, module_of


@dataclasses.dataclass(frozen=True)
class SkipCause:
    """Something that may be the first in a call to be not finite."""

    kind: Literal["overflow", "input", "loss", "gradient"]
    name: str
    # The innermost entry of its stack trace.
    where: str
    sites: tuple[str, ...] = ()

    @classmethod
    def at(cls, node: fx.Node, kind: Any, name: str = "", sites: tuple[str, ...] = ()) -> SkipCause:
        return cls(kind, name or module_of(node), line_of(node), sites)
