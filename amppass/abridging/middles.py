"""Divides each run and each series into its middle, what lies before that and what lies behind.

The middle is one layer long. Where layers are about to be left out, they count as a part of it.
Layers can come or go there only if all of this holds:

1. Nothing but the runs refers to a middle. Anything else would be missing in the other layers.
2. The middles of all runs are in about the same layer, so that the shorter graph is a model too.
3. After the passes, each node is still on the side that was noted for it, if that matters.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from amppass import ir
from amppass.abridging.listing import Line
from amppass.abridging.runs import Run, Runs, middle_of
from amppass.ir.omission import BEFORE, BEHIND, MIDDLE


class Irregular(Exception):
    """The layers of a graph differ in more than their inputs and names."""


class Middles:
    def __init__(self, runs: Runs, change: int, stack: int) -> None:
        """So many layers are to come or go. `stack` is the place of their omission."""
        self.runs, self.change, self.stack = runs, change, stack
        self._lines = runs.listing.lines
        for run in runs.found:
            noted = {self.noted_side(self._lines[place]) for place in run.places} - {None}
            self._require(not noted or noted == {BEFORE, MIDDLE, BEHIND}, run.places.start)
        for place in range(len(self._lines)):
            self._check(place)

    def of_run(self, run: Run) -> range:
        return middle_of(len(run.places), run.period, self.change)

    def side(self, place: int) -> int | None:
        run = self.runs.at[place]
        return _side(run.index(place), self.of_run(run)) if run else None

    def noted_side(self, line: Line) -> int | None:
        layer = ir.notes(line.node).layer
        return layer.side if layer and layer.stack == self.stack else None

    def _check(self, place: int) -> None:
        line, run = self._lines[place], self.runs.at[place]
        own = None if run or line.is_entry else self.noted_side(line)
        self._require(own != MIDDLE, place)
        for side, noted in self._references(place, moving=False):
            self._require({own, side, noted} - {None} in ({BEFORE}, {BEHIND}), place)
        if run and self.change < 0:
            index = run.index(place)
            if not run.period <= index < len(run.places) - run.period:
                far = BEHIND if index < run.period else BEFORE
                self._require(all(side != far for side, _ in self._references(place, True)), place)

    def _references(self, place: int, moving: bool) -> Iterator[tuple[int | None, int | None]]:
        """For those into a run or a series: the side that each is on, and the one noted for it."""
        line, pattern, among = self._lines[place], self.runs.pattern(place), self.runs.among
        for operand, along in zip(line.operands, pattern.operands, strict=True):
            if (run := self.runs.at[operand]) and (run is along) == moving:
                yield self.side(operand), self.noted_side(self._lines[operand])
        for name, moves in zip(line.names, pattern.names, strict=True):
            if moves == moving and name in among:
                series, index = among[name]
                yield _side(index, middle_of(len(series), 1, self.change)), None

    def _require(self, holds: bool, place: int) -> None:
        if not holds:
            node = self._lines[place].node
            raise Irregular(f"not all layers are alike at {node.name} ({ir.line_of(node)})")


def without_omitted(series: Sequence[Hashable], layers: int) -> list[Hashable]:
    middle = middle_of(len(series), 1, -layers)
    return [*series[: middle.start + 1], *series[middle.stop :]]


def _side(index: int, middle: range) -> int:
    return BEFORE if index < middle.start else MIDDLE if index < middle.stop else BEHIND
