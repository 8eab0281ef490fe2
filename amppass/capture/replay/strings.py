"""Strings made from values that are known only after the graph has run.

Formatting such a value gives a token, which survives concatenation, `join`, `repr` and JSON.
Wherever the string ends up, each token is replaced by the real text.

A token would make a wrong key, as in `heads[f"task{i}"]`, and such a use cannot be seen. So an int
gets its real text, under a guard, if its string goes to no output or reads as a name. An int from
the graph gets it if its line writes it right behind a name, and the string goes to no output.

A width, as in `f"{text:>20}"`, would count the token's characters, and Python has no hook for it.
It shows in a second trace whose tokens are one character long, since that is padded otherwise.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from amppass.capture.base import Rules, innermost_line, refuse
from amppass.capture.recording import TraceContext
from amppass.capture.replay.reconstruction import Template, Templates
from amppass.capture.symbolic import AS_A_FORMAT, TOKEN, Number, Numbers

_PIECE_OF_TOKEN = re.compile(r"<~a|\d~>")
_END_OF_NAME = re.compile(r"[A-Za-z_][_./-]?$")
_FIELD_BEHIND_NAME = re.compile(r"[A-Za-z][_./-]?{")
# An int in a name that has had this many values is a counter, as in f"checkpoint_{step}".
_MOST_NAMES = 16
# The short tokens are Yi syllables, which `repr` keeps. JSON escapes them.
_FIRST_SHORT, _SHORT_COUNT = 0xA000, 1024
_SHORT = re.compile(r"[\ua000-\ua3ff]|\\ua[0-3][0-9a-f]{2}")


class Strings:
    def __init__(self, context: TraceContext, numbers: Numbers, templates: Templates) -> None:
        self._context, self._numbers, self._templates = context, numbers, templates
        self._tokens: list[Template] = []
        self._outputs: list[set[int]] = []
        # By token: the source line of an int that may be part of a key.
        self._maybe_keys: dict[int, str] = {}
        self._lines: dict[int, str] = {}
        self._made_at: list[str] = []
        # For each string with tokens that leaves the step: its length without them, and a line.
        self.lengths: list[tuple[int, str]] = []

    def register(self, rules: Rules) -> None:
        rules.strings, self._templates.of_text = self, self.template

    def token(self, render: Callable[..., str], value: Any, *args: str) -> str:
        history = self._context.history
        if type(value) is Number and value.expr.source and isinstance(value, int):
            line = innermost_line()
            names = history.shown_names.get(line)
            is_counter = names is not None and len(names) >= _MOST_NAMES
            if line in history.concrete and not is_counter:
                if names is not None:
                    names.add(value.expr.hint)
                return render(self._numbers.fix(value), *args)
            if not is_counter:
                self._maybe_keys[len(self._tokens)] = self._lines[len(self._tokens)] = line
        elif _is_integer(value) and _FIELD_BEHIND_NAME.search(line := innermost_line()):
            if line in history.concrete and render is format:
                return render(int(value), *args)
            self._maybe_keys[len(self._tokens)] = line
        with self._context.internal(), self._templates.noting_outputs() as outputs:
            fetch = self._templates.plan_now(value)
        self._outputs.append(outputs)
        self._tokens.append(lambda call: render(fetch(call), *args))
        self._made_at.append(innermost_line())
        if history.has_short_tokens:
            return chr(_FIRST_SHORT + len(self._tokens) % _SHORT_COUNT)
        return f"<~amppass{len(self._tokens) - 1}~>"

    def template(self, text: str) -> Template | None:
        """How to fill in a string, if it has tokens."""
        if self._tokens and _PIECE_OF_TOKEN.search(TOKEN.sub("", text)):
            refuse("The step cuts a string that holds a value from the graph.", AS_A_FORMAT)
        if found := TOKEN.search(text):
            self.lengths.append(
                (len(_SHORT.sub("", TOKEN.sub("", text))), self._made_at[int(found[1])])
            )
        elif self._context.history.has_short_tokens and _SHORT.search(text):
            self.lengths.append((len(_SHORT.sub("", text)), ""))
        tokens = {}
        for match in TOKEN.finditer(text):
            index = int(match[1])
            tokens[index] = self._tokens[index]
            self._templates.hand_to_call(self._outputs[index])
            if index in self._lines and _END_OF_NAME.search(text[: match.start()][-2:]):
                self._context.history.shown_names.setdefault(self._lines[index], set())
            else:
                self._maybe_keys.pop(index, None)
        if not tokens:
            return None
        return lambda call: TOKEN.sub(lambda match: tokens[int(match[1])](call), text)

    def note_key(self, key: Any) -> None:
        """The step has stored something under this key."""
        for index in map(int, TOKEN.findall(key) if type(key) is str else ()):
            if index in self._lines:
                self._maybe_keys[-1 - index] = self._lines[index]

    def suspected_keys(self) -> set[str]:
        return set() if self._context.history.has_short_tokens else set(self._maybe_keys.values())


def _is_integer(value: Any) -> bool:
    if issubclass(type(value), Tensor):
        return not (value.ndim or value.is_floating_point() or value.is_complex())
    return type(value) is Number and isinstance(value, int)
