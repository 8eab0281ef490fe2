"""Straight-line Python that fetches a trace's inputs and checks that the trace still applies."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Callable
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Source:
    """A variable of the generated code, and how the user would spell what it holds."""

    variable: str
    path: str

    def __str__(self) -> str:
        return self.variable


def show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        strides = "" if value.is_sparse or value.is_contiguous() else f", strides {value.stride()}"
        grad = ", requires grad" if value.requires_grad else ""
        return f"{value.dtype}{list(value.shape)} on {value.device}{strides}{grad}"
    if isinstance(value, (list, dict, set)):
        return f"a {type(value).__name__} of {len(value)}"
    return reprlib.repr(value)


@dataclasses.dataclass(frozen=True)
class Miss:
    """Why a trace does not apply to a call."""

    reason: str  # what was found completes it if it ends in a space
    found: tuple[Any, ...]
    # How far the check got, from 0 to 1. The trace that came closest gives the best reason.
    progress: float

    def __str__(self) -> str:
        if self.reason.endswith(" "):
            return f"{self.reason}{self.found[0]}"
        return self.reason + "".join(f", and is now {show(value)}" for value in self.found)


# Takes the function, its arguments and its keywords. Returns the exported values, or the miss.
Check = Callable[[Any, tuple[Any, ...], dict[str, Any]], "tuple[Any, ...] | Miss"]


class Guards:
    """Collects the lines of a `Check`."""

    FUNCTION = Source("function", "step")
    ARGS = Source("args", "args")
    KWARGS = Source("kwargs", "kwargs")

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._reasons: list[str] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._exports: dict[str, int] = {}

    def constant(self, value: Any) -> str:
        """The name under which the generated code finds this very object."""
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def fetch(self, expression: str, path: str) -> Source:
        source = Source(f"v{len(self._lines)}", path)
        self._add(f"{source} = {expression}", f"{path} is gone")
        return source

    def unpack(self, expression: str, path: str, paths: list[str]) -> list[Source]:
        """Fetch the items of an iterable, which must keep its length."""
        items = [Source(f"v{len(self._lines)}_{i}", item) for i, item in enumerate(paths)]
        reason = f"{path} had {len(items)} entries"
        self._add(f"[{', '.join(map(str, items))}] = {expression}", reason)
        return items

    def require(self, condition: str, reason: str, found: Source | None = None) -> None:
        shown = f"({found},)" if found else "()"
        self._add(f"if not ({condition}): return miss({len(self._lines)}, {shown})", reason)

    def require_value(self, source: Source, value: Any, condition: str) -> None:
        self.require(condition, f"{source.path} was {show(value)}", source)

    def require_equal(self, source: Source, value: Any) -> None:
        same = f"{source} == {self.constant(value)}" if value == value else f"{source} != {source}"
        self.require_value(source, value, f"{self.has_type(source, value)} and {same}")

    def has_type(self, source: Source, value: Any) -> str:
        return f"type({source}) is {self.constant(type(value))}"

    def export(self, source: Source) -> int:
        """The place of a variable in what the check returns."""
        return self._exports.setdefault(source.variable, len(self._exports))

    def _add(self, line: str, reason: str) -> None:
        self._lines.append(line)
        self._reasons.append(reason)

    def build(self) -> Check:
        head = ["def check(function, args, kwargs):", "  try:"]
        body = [*self._lines, f"return ({''.join(f'{name}, ' for name in self._exports)})"]
        tail = [
            "  except Exception as error:",
            f"    return miss(error.__traceback__.tb_lineno - {len(head) + 1}, ())",
        ]
        reasons = self._reasons

        def miss(line: int, found: tuple[Any, ...]) -> Miss:
            return Miss(reasons[line], found, line / len(reasons))

        scope: dict[str, Any] = {"miss": miss, **dict(self._constants.values())}
        code = "\n".join([*head, *(f"    {line}" for line in body), *tail])
        exec(compile(code, "<amppass guards>", "exec"), scope)
        return scope["check"]
