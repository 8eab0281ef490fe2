"""Finds where a listing goes through the layers of one stack, one after another.

1. A run is such a stretch: the forward pass, the backward pass, the update of a group of
   parameters, the entries of a list. Each of its lines is like the one that is a layer away.
2. What two such lines refer to is the same, or it is a layer apart too: in a run, or in a series,
   which holds an input or a name for each layer.
3. One run leads to the others: to those that it reads, and to those that read it.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from amppass import ir
from amppass.abridging.listing import Listing


class Pattern(NamedTuple):
    """Which references of a line move on from layer to layer."""

    # For each operand, the run along which it does.
    operands: tuple[Run | None, ...]
    names: tuple[bool, ...]


@dataclasses.dataclass(eq=False)
class Run:
    # From a line to the same line of the next layer. It is negative in a backward pass.
    step: int
    places: range = range(0)
    # By the place of a line, modulo the period.
    patterns: dict[int, Pattern] = dataclasses.field(default_factory=dict)

    @property
    def period(self) -> int:
        return abs(self.step)

    def index(self, place: int) -> int:
        """Counted from the first layer's end of the run. The place may lie outside of it."""
        return place - self.places.start if self.step > 0 else self.places.stop - 1 - place


def middle_of(length: int, period: int, change: int = 0) -> range:
    """The indices of the middle layer. A negative `change` adds those of the layers that go."""
    gone = max(-change, 0) * period
    start = (length - gone - period + 1) // 2
    return range(start, start + period + gone)


class Runs:
    def __init__(self, listing: Listing, series: Iterable[Sequence[Hashable]] | None) -> None:
        """If no series are given, it learns them from the runs."""
        self.listing, self.found = listing, list[Run]()
        self.at: list[Run | None] = [None] * len(listing.lines)
        self.series: list[Sequence[Hashable]] = []
        # By name, its series and its index in that.
        self.among: dict[Hashable, tuple[Sequence[Hashable], int]] = {}
        self._learns = series is None
        for each in series or ():
            self._add_series(each)

    def follow_readers(self) -> None:
        """Adds the runs that read the middle of one that is known, or of a series of inputs."""
        lines, readers = self.listing.lines, self.listing.readers
        for place, line in enumerate(lines):
            if self.at[place] is None:
                others = (each for ref in self._after_middle(place) for each in readers[ref])
                alike = {each for each in others if lines[each].form == line.form} - {place}
                for other in sorted(alike, key=lambda each: abs(each - place)):
                    if self.add(place, other):
                        break

    def add(self, first: int, second: int, least_layers: int = 2) -> Run | None:
        """The run in which these are one line of two layers in a row, if there is one."""
        run = Run(second - first)
        low = next(i for i in itertools.count(first, -1) if not self._repeats(run, i)) + 1
        high = next(i for i in itertools.count(first) if not self._repeats(run, i))
        run.places = range(low + min(run.step, 0), high + max(run.step, 0))
        is_free = not any(self.at[run.places.start : run.places.stop])
        if len(run.places) < least_layers * run.period or not is_free:
            return None
        if self._learns and not self._learn(range(low, high), run.step):
            return None
        self.at[run.places.start : run.places.stop] = [run] * len(run.places)
        self.found.append(run)
        return run

    def pattern(self, place: int) -> Pattern:
        if run := self.at[place]:
            return run.patterns[place % run.period]
        line = self.listing.lines[place]
        return Pattern((None,) * len(line.operands), (False,) * len(line.names))

    def _after_middle(self, place: int) -> Iterable[Hashable]:
        line = self.listing.lines[place]
        for operand in line.operands:
            run = self.at[operand]
            if run and run.index(operand) in middle_of(len(run.places), run.period):
                yield operand + run.step
        for name in line.names[: len(line.inputs)]:
            series, index = self.among.get(name, ((), -1))
            if index in middle_of(len(series), 1):
                yield from series[index + 1 : index + 2]

    def _repeats(self, run: Run, place: int) -> bool:
        lines, other = self.listing.lines, place + run.step
        if not all(0 <= each < len(lines) and not self.at[each] for each in (place, other)):
            return False
        one, two, known = lines[place], lines[other], run.patterns.get(place % run.period)
        if one.form != two.form:
            return False
        if self._learns and (ir.notes(one.node).layer or ir.notes(two.node).layer):
            return False  # it belongs to another stack
        moves = tuple([a != b for a, b in zip(one.names, two.names, strict=True)])
        if not all(map(self._follows, *(itertools.compress(x.names, moves) for x in (one, two)))):
            return False
        operands = []
        for a, b in zip(one.operands, two.operands, strict=True):
            along = None if a == b else self._along(run, place, a, b, may_search=not known)
            if a != b and not along:
                return False
            operands.append(along)
        pattern = Pattern(tuple(operands), moves)
        return run.patterns.setdefault(place % run.period, pattern) == pattern

    def _along(self, run: Run, place: int, a: int, b: int, may_search: bool) -> Run | None:
        """One of the two may lie just outside, as the input of the first layer does."""
        if known := [each for each in (self.at[a], self.at[b]) if each]:
            return next((each for each in known if each.step == b - a), None)
        if b - a == run.step and place - a <= 2 * run.period:
            return run
        return self.add(a, b) if may_search else None

    def _follows(self, a: Hashable, b: Hashable) -> bool:
        if a not in self.among:
            return self._learns and b not in self.among
        series, index = self.among[a]
        return index + 1 < len(series) and series[index + 1] == b

    def _learn(self, places: range, step: int) -> bool:
        """False if the names that are new form no series, as when two of them alternate."""
        lines, among = self.listing.lines, self.among
        pairs = (zip(lines[i].names, lines[i + step].names, strict=True) for i in places)
        links = {(a, b) for each in pairs for a, b in each if a != b and a not in among}
        following, later = dict(links), {b for _, b in links}
        if not len(links) == len(following) == len(later) or not later.isdisjoint(among):
            return False
        found = [[name] for name in following if name not in later]
        for series in found:
            while series[-1] in following:
                series.append(following[series[-1]])
        if sum(len(series) - 1 for series in found) < len(links):
            return False
        for series in found:
            self._add_series(series)
        return True

    def _add_series(self, series: Sequence[Hashable]) -> None:
        self.series.append(series)
        self.among.update((name, (series, index)) for index, name in enumerate(series))
