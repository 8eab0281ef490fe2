"""Straight-line Python that fetches a trace's inputs and checks that the trace still applies."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from types import CodeType
from typing import Any, NamedTuple

from amppass import _torch
from amppass.capture.base import Journal, Position, line_for, running_position
from amppass.capture.guards import differences
from amppass.capture.guards.differences import show
from amppass.capture.guards.printing import spell

# The way from a method to what its user calls `self`.
_WAY_IN = re.compile(r"(?<![\w.])step\.(?=self\b)")
# A variable, as the number of the line that sets it.
_VARIABLE = re.compile(r"\bv(\d+)")


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A variable of the generated code, and where the step finds the value that it holds."""

    variable: str
    # How the user would spell it.
    path: str
    # The object that holds the value. A global or a closure variable of the step has none.
    parent: Source | None = None
    # The name of the attribute or variable. An item of a container has none.
    name: str = ""
    is_argument: bool = False

    def __str__(self) -> str:
        return self.variable

    @property
    def holds_hooks(self) -> bool:
        return self.name.endswith(_torch.HOOK_TABLE_SUFFIXES)

    def lineage(self) -> list[Source]:
        """Return this source and all that hold it, from the inside out."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def is_inside(self, holders: Set[Source | None]) -> bool:
        return not holders.isdisjoint(self.lineage())


class Known(NamedTuple):
    """A value that the guard code can work out."""

    code: str
    value: Any
    path: str
    changes: bool = False

    @staticmethod
    def as_arguments(args: Sequence[Known], kwargs: Mapping[str, Known]) -> str:
        keywords = (f"**{{{name!r}: {each.code}}}" for name, each in kwargs.items())
        return ", ".join([*(each.code for each in args), *keywords])


# A function is given what the check has found. It may return a position with its text.
Text = str | Callable[[Any], str | tuple[str, Position | None]]


class _Reason(NamedTuple):
    """What to say if a line of the check fails."""

    text: Text
    path: str
    position: Position | None
    # The code for the value that has failed a condition.
    found: str = ""


class _Unmet(Exception):
    """Raised by a line of the check. A model has thousands, so they are kept short."""


@dataclasses.dataclass(frozen=True)
class Miss:
    """Why a trace does not apply to a call. Most are never shown, so the text is made late."""

    reason: _Reason
    found: tuple[Any, ...]
    # How far the check got, from 0 to 1. The trace that came closest gives the best reason.
    progress: float
    program: Sequence[CodeType]

    def __str__(self) -> str:
        text, path, position, _ = self.reason
        if isinstance(text, str):
            text += "".join(f", and is now {show(value)}" for value in self.found)
        else:
            try:
                said = text(*self.found)
            except Exception:  # it has become something else altogether
                said = f"{path or 'a value'} changed"
            text, position = (said, position) if isinstance(said, str) else said
        line = line_for(path or text, position, self.program)
        return _WAY_IN.sub("", text) + (f" ({line})" if line else "")


# Takes the function, its arguments, its keywords and the call's journal. Returns the exported
# values, or the miss.
Check = Callable[[Any, tuple[Any, ...], dict[str, Any], Journal], "tuple[Any, ...] | Miss"]


def _lines_behind(code: str) -> list[int]:
    return list(map(int, _VARIABLE.findall(code)))


class Guards:
    """Collects the lines of a `Check`."""

    FUNCTION = Source("function", "step")
    ARGS = Source("args", "args")
    KWARGS = Source("kwargs", "the call")
    JOURNAL = Source("journal", "the journal")

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._reasons: list[_Reason] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._exports: dict[str, int] = {}
        # The variables in the call that is being traced, as far as its lines have been run.
        self.variables: dict[str, Any] = {}
        self._lines_run = 0
        # By line: the slot that it fetches or checks, if it serves that slot alone.
        self._slots: dict[int, Hashable] = {}
        self._slot: Hashable = None
        self._position: Callable[[], Position | None] = running_position

    def constant(self, value: Any) -> str:
        """The name under which the generated code finds this very object."""
        return self._constants.setdefault(id(value), (f"c{len(self._constants)}", value))[0]

    def fetch(
        self, expression: str, path: str, parent: Source | None = None, name: str = ""
    ) -> Source:
        source = Source(f"v{len(self._lines)}", path, parent, name)
        self._add(f"{source} = {expression}", f"{path} no longer has a value", path)
        return source

    def call(
        self,
        function: Any,
        args: Sequence[Known],
        kwargs: Mapping[str, Known],
        path: str = "",
        parent: Source | None = None,
    ) -> Source:
        """Make a call before every launch."""
        path = path or spell(function.__name__, [x.path for x in (*args, *kwargs.values())])
        return self.fetch(
            f"{self.constant(function)}({Known.as_arguments(args, kwargs)})", path, parent
        )

    def attribute(self, holder: Source, name: str) -> Source:
        return self.fetch(f"{holder}.{name}", f"{holder.path}.{name}", holder, name)

    def converted(self, source: Source, expression: str) -> Source:
        """Fetch another form of a value, which counts as being in the same place."""
        return dataclasses.replace(source, variable=self.fetch(expression, source.path).variable)

    def unpack(self, expression: str, path: str, places: list[Source]) -> list[Source]:
        """Fetch the items of an iterable, which must keep its length, and give each a variable."""
        line = len(self._lines)
        items = [
            dataclasses.replace(each, variable=f"v{line}_{i}") for i, each in enumerate(places)
        ]
        reason = f"{path} no longer has {len(items)} {'entry' if len(items) == 1 else 'entries'}"
        self._add(f"[{', '.join(map(str, items))}] = {expression}", reason, path)
        return items

    def require(self, condition: str, reason: Text, found: Source | None = None) -> None:
        """A reason that is no function is followed by what was found, if that is given."""
        line = f"if not ({condition}): raise unmet"
        self._add(line, reason, *((found.path, found.variable) if found else ("", "")))

    def require_value(self, source: Source, value: Any, condition: str) -> None:
        self.require(condition, f"{source.path} was {show(value)}", source)

    def require_type(self, source: Source, value: Any) -> None:
        reason = f"{source.path} was a {type(value).__name__}"
        self.require(self.has_type(source, value), reason, source)

    def require_equal(self, source: Source, value: Any) -> None:
        """For an immutable value, or a container of hashable ones."""
        reason: Callable[[Any], str]
        if isinstance(value, differences.CONTAINERS):
            contents = differences.Contents(value, source.path)
            same, reason = f"{self.constant(contents.is_in)}({source})", contents.change
            if not value:
                same = f"{self.has_type(source, value)} and not {source}"
            elif isinstance(value, (tuple, frozenset)):
                same = f"{source} is {self.constant(value)} or {same}"
        else:
            before = self.constant(value)
            same = f"{self.has_type(source, value)} and {source} == {before}"
            if value is None or type(value) is bool:
                same = f"{source} is {value}"
            elif value != value or (type(value) not in (int, bool) and value == 0):
                same = f"{source} is {before} or {self.constant(differences.is_same)}"
                same += f"({before}, {source})"
            reason = functools.partial(differences.change_of_value, source.path, value)
        self.require(same, reason, source)

    def require_keys(self, source: Source, keys: list[Any], noun: str = "key") -> None:
        """`source` must yield these, in this order."""
        same = f"[*{source}] == {self.constant(keys)}"
        if not {str}.issuperset(map(type, keys)):
            same = f"{self.constant(differences.Contents(keys, source.path).is_in)}([*{source}])"
        reason = functools.partial(differences.change_of_members, source.path, noun, keys)
        self.require(same, reason, source)

    def has_type(self, source: Source, value: Any) -> str:
        return f"type({source}) is {self.constant(type(value))}"

    def export(self, source: Source) -> int:
        """The place of a variable in what the check returns."""
        return self._exports.setdefault(source.variable, len(self._exports))

    def exports(self) -> str:
        """The code for a tuple of all that has been exported so far."""
        return f"({''.join(f'{name}, ' for name in self._exports)})"

    def value_now(self, expression: str) -> Any:
        """In the call that is being traced. The user's objects must hold no stand-ins."""
        self.variables.update(self._constants.values())
        for line in self._lines[self._lines_run :]:
            if not line.startswith("if "):
                with contextlib.suppress(Exception):  # a backward pass adds hooks for a while
                    exec(line, self.variables)
        self._lines_run = len(self._lines)
        return eval(expression, self.variables)

    @contextlib.contextmanager
    def checking(self, slot: Hashable, source: Source) -> Iterator[None]:
        """Meanwhile, the lines that build on the slot's value, in `source`, are the slot's."""
        outer, self._slot = self._slot, slot
        self._slots[_lines_behind(source.variable)[0]] = slot
        try:
            yield
        finally:
            self._slot = outer

    @contextlib.contextmanager
    def at_one_position(self) -> Iterator[None]:
        """For a walk, which adds thousands of lines from deep in the stack."""
        outer = self._position
        self._position = functools.cache(running_position) if outer is running_position else outer
        try:
            yield
        finally:
            self._position = outer

    def drop(self, unread: Callable[[Any], bool]) -> None:
        """Leave out the lines of these slots, unless another line goes through such a slot."""
        idle: dict[Hashable, list[int]] = collections.defaultdict(list)
        for number, slot in self._slots.items():
            if slot in idle or unread(slot):
                idle[slot].append(number)
        needed = [x for n, x in enumerate(self._lines) if self._slots.get(n) not in idle]
        needed += self._exports
        while needed:
            for slot in map(self._slots.get, _lines_behind(needed.pop())):
                needed += map(self._lines.__getitem__, idle.pop(slot, ()))
        for numbers in idle.values():
            for number in numbers:
                self._lines[number] = ""

    def is_kept(self, source: Source) -> bool:
        return all(self._lines[number] for number in _lines_behind(source.variable))

    def _add(self, line: str, reason: Text, path: str, found: str = "") -> None:
        if self._slot and self._slot in map(self._slots.get, _lines_behind(line)):
            self._slots[len(self._lines)] = self._slot
        self._lines.append(line)
        self._reasons.append(_Reason(reason, path, self._position(), found))

    def build(self, program: Sequence[CodeType]) -> Check:
        """`program` is the code that has run, in which a miss looks for its line."""
        head = "def check(function, args, kwargs, journal, unmet):"
        code = "\n ".join([head, *filter(None, self._lines), f"return {self.exports()}"])
        reasons = list(itertools.compress(self._reasons, self._lines))
        scope = dict(self._constants.values())

        def miss(error: Exception) -> Miss:
            _caller, (frame, number), *_ = traceback.walk_tb(error.__traceback__)
            reason = reasons[line := number - 2]  # the head is line 1
            shows = reason.found and type(error) is _Unmet
            found = (eval(reason.found, scope, frame.f_locals),) if shows else ()
            return Miss(reason, found, line / len(reasons), program)

        def check(*call: Any) -> Any:
            if "check" not in scope:  # a trace that is only compared with another never gets here
                exec(compile(code, "<amppass guards>", "exec"), scope)
            try:
                return scope["check"](*call, _Unmet)
            except Exception as error:
                return miss(error)

        return check
