"""Strings made from values that are known only after the graph has run.

Formatting such a value gives a token, which survives concatenation and `join`. Wherever the string
ends up, each token is replaced by the real text.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from amppass.capture.frames import PROGRAM, describe, owner, stack
from amppass.capture.scalars import Number
from amppass.capture.templates import Template

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer

_TOKEN = re.compile("\ue000(\\d+)\ue001")  # private-use characters


class Texts:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._tokens: list[Template] = []
        # Tokens of plain ints that have not shown up in an output yet, with their source lines.
        self._maybe_keys: dict[int, str] = {}

    def token(self, render: Callable[..., str], value: Any, *args: str) -> str:
        tracer = self._tracer
        if type(value) is Number and isinstance(value, int) and not any(args):
            line = next((describe(frame) for frame in stack() if owner(frame) in PROGRAM), "")
            if line in tracer.history.concrete:
                return render(tracer.numbers.fix(value), *args)
            self._maybe_keys[len(self._tokens)] = line
        with tracer.internal():
            fetch = tracer.templates.snapshot(value)
        self._tokens.append(lambda call: render(fetch(call), *args))
        return f"\ue000{len(self._tokens) - 1}\ue001"

    def template(self, text: str) -> Template | None:
        """How to fill in a string, if it has tokens."""
        tokens = {int(index): self._tokens[int(index)] for index in _TOKEN.findall(text)}
        for index in tokens:
            self._maybe_keys.pop(index, None)
        if not tokens:
            return None
        return lambda call: _TOKEN.sub(lambda match: tokens[int(match[1])](call), text)

    def suspected_keys(self) -> set[str]:
        """Lines that formatted an int for no output: probably a name, as in `f"head{i}"`."""
        return set(self._maybe_keys.values())
