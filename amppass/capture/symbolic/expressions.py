"""Python numbers that change between calls, followed as expressions.

A host expression depends on slots alone, so the guard code computes it before the launch. A device
expression depends on an `.item()`, so it exists as 0-d nodes in the graph, or in Python afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import fx

from amppass.capture.guards import Source


@dataclasses.dataclass(eq=False)
class Expr:
    kind: type
    function: Any = None
    args: tuple[Any, ...] = ()
    # A host expression has a variable in the guard code, and its value in this call.
    source: Source | None = None
    hint: Any = None
    # The tensor, if this is an `.item()`.
    node: fx.Node | None = None
    # For what a host call leaves in a slot: how to read it, and what to do if it is needed sooner.
    later: tuple[Callable[[], Any], Callable[[], Any]] | None = None
    # It comes from an opaque call, so it is likely to be new in every call.
    is_drawn: bool = False
    is_size: bool = False
    # The graph must fail where Python would raise for it.
    is_checked: bool = False

    @property
    def is_given(self) -> bool:
        """Whether it is made from a size, a draw or an argument, and not from lasting state."""
        if self.function is None and self.source and not (self.is_size or self.is_drawn):
            *inner, root = self.source.lineage()
            return root.is_argument and not any(each.name for each in inner)
        parts = (each for each in self.args if isinstance(each, Expr))
        return self.is_size or self.is_drawn or any(each.is_given for each in parts)


class HasExpr:
    """The base of `Number`, by which the modules below it recognize one."""

    __slots__ = ("expr",)
    expr: Expr
