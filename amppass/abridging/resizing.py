"""Writes a graph anew, with more or fewer layers in the middle of each run.

1. Each run has a middle, which is one layer long. It is repeated, or the layers behind it go.
2. A line is shifted by as many layers as have come or gone in front of it, and so is each of its
   references that moves on from layer to layer. Any other reference stays.
3. Only the runs may refer to a middle. Anything else would be missing in the other layers.
4. A vector with an entry for each layer changes its length, and so does what is made from it.

    a1 = f(a0, w1); a2 = f(a1, w2); a3 = f(a2, w9)      <->      a1 = f(a0, w1); ...; a9 = f(a8, w9)
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from amppass import ir
from amppass.abridging.listing import Line, rename, takes_a_list
from amppass.abridging.runs import Pattern, Run, Runs
from amppass.ir import Program
from amppass.ir.omission import BEFORE, BEHIND, MIDDLE


class Irregular(Exception):
    """The layers of a graph differ in more than their inputs and names."""


def _side(index: int, length: int, period: int, change: int) -> int:
    """The layers that go count as a part of the middle."""
    gone = max(-change, 0) * period
    start = _middle_start(length - gone, period)
    return BEFORE if index < start else MIDDLE if index < start + period + gone else BEHIND


def _middle_start(length: int, period: int) -> int:
    return (length - period + 1) // 2


class Resizing:
    def __init__(self, runs: Runs, change: int, stack: int) -> None:
        """`stack` is the place of the omission among those of the shorter graph."""
        self._runs, self._change, self._stack = runs, change, stack
        self._listing, self._lines = runs.listing, runs.listing.lines
        for place, line in enumerate(self._lines):
            self._require_clear_sides(place, line)

    def _require_clear_sides(self, place: int, line: Line) -> None:
        """A reference that stays must be on the same side of the middle as before the passes."""
        own, pattern = None if line.is_entry else self._noted_side(line), self._pattern(place)
        if run := self._runs.at[place]:
            own = None
        elif own == MIDDLE:
            raise Irregular(f"{line.node.name} is not like the nodes of the other layers")
        for operand, along in zip(line.operands, pattern.operands, strict=True):
            if not along and self._runs.at[operand]:
                sides = {own, self._side(operand), self._noted_side(self._lines[operand])}
                if sides - {None} not in ({BEFORE}, {BEHIND}):
                    raise Irregular(f"{line.node.name} reads one of the layers in the middle")
        for name, moves in zip(line.names, pattern.names, strict=True):
            if not moves and name in self._runs.among:
                series, index = self._runs.among[name]
                side = _side(index, len(series), 1, self._change)
                if side == MIDDLE or own not in (None, side):
                    raise Irregular(f"{line.node.name} refers to {name} {run}")

    def _noted_side(self, line: Line) -> int | None:
        layer = ir.notes(line.node).layer
        return layer.side if layer and layer.stack == self._stack else None

    def _side(self, place: int) -> int:
        run: Any = self._runs.at[place]
        return _side(run.index(place), len(run.places), run.period, self._change)

    def _pattern(self, place: int) -> Pattern:
        if run := self._runs.at[place]:
            return run.patterns[place % run.period]
        line = self._lines[place]
        return Pattern((None,) * len(line.operands), (False,) * len(line.names))

    def write(self, series: Sequence[Sequence[Hashable]]) -> Program:
        """The `series` take the place of those of the runs, in the same order."""
        given, graph = self._listing.program, fx.Graph()
        self._series = dict(zip(map(id, self._runs.series), series, strict=True))
        self._inputs: Mapping[Hashable, fx.Node] = {
            name: ir.copy_node(node, graph, (), {}) for name, node in self._listing.inputs.items()
        }
        # By a run and an index in it, or else by None and a place.
        self._made: dict[tuple[Run | None, int], fx.Node] = {}
        self._resized: set[fx.Node] = set()
        entries: list[tuple[fx.Node, Any]] = []
        for place, shift in self._order():
            line, run = self._lines[place], self._runs.at[place]
            twins, names = self._references(place, shift)
            if line.is_entry:
                entries.append((twins[line.node], line.role))
                continue
            if takes_a_list(line.node):
                listed, entries = entries, []
                node = self._take_list(line.node, graph, [entry for entry, _ in listed])
            else:
                args, kwargs = fx.map_arg((line.node.args, line.node.kwargs), twins.__getitem__)
                node = ir.copy_node(line.node, graph, args, kwargs)
                if names:
                    rename(node.meta, names)
                if not self._resized.isdisjoint(twins.values()):
                    self._follow_length(node)
            self._note_side(node, place)
            self._made[run, run.index(place) + shift * run.period if run else place] = node
        written = given.with_graph(graph)
        written.all_outputs = listed
        return written

    def _order(self) -> Iterator[tuple[int, int]]:
        """The place of each line that is written, and its shift."""
        change, end = self._change, 0
        for run in sorted(self._runs.found, key=lambda each: each.places.start):
            yield from ((place, 0) for place in range(end, run.places.start))
            places, gone = run.places[:: 1 if run.step > 0 else -1], max(-change, 0) * run.period
            stop = _middle_start(len(places) - gone, run.period) + run.period
            order = [(place, 0) for place in places[:stop]]
            for shift in range(1, change + 1):
                order += [(place, shift) for place in places[stop - run.period : stop]]
            order += [(place, change) for place in places[stop + gone :]]
            yield from order if run.step > 0 else reversed(order)
            end = run.places.stop
        yield from ((place, 0) for place in range(end, len(self._lines)))

    def _references(
        self, place: int, shift: int
    ) -> tuple[dict[Any, fx.Node], Iterator[Any] | None]:
        """The new operands by the old ones, and the new names for its notes if they change."""
        line, pattern, lines = self._lines[place], self._pattern(place), self._lines
        twins = {
            lines[operand].node: self._operand(operand, along, shift)
            for operand, along in zip(line.operands, pattern.operands, strict=True)
        }
        pairs = zip(line.names, pattern.names, strict=True)
        names = iter([self._shifted(name, shift) if moves else name for name, moves in pairs])
        for node in [line.node] if line.is_entry else line.node.all_input_nodes * bool(line.names):
            if node.op == "placeholder":
                twins[node] = self._inputs[next(names)]
        return twins, names if any(pattern.names) else None

    def _operand(self, place: int, along: Run | None, shift: int) -> fx.Node:
        if along:
            index = along.index(place)
            if found := self._made.get((along, index + shift * along.period)):
                return found
            if place in along.places or shift != (0 if index < 0 else self._change):
                raise Irregular(f"{self._lines[place].node.name} is missing in some layers")
        if not (run := self._runs.at[place]):
            return self._made[None, place]
        if (side := self._side(place)) == MIDDLE:
            raise Irregular(f"{self._lines[place].node.name} is read from outside its layer")
        return self._made[run, run.index(place) + (side == BEHIND) * self._change * run.period]

    def _shifted(self, name: Hashable, shift: int) -> Hashable:
        old, index = self._runs.among.get(name, ((), -1))
        if not 0 <= index + shift < len(new := self._series.get(id(old), ())):
            raise Irregular(f"some layers have nothing in the place of {name}")
        return new[index + shift]

    def _take_list(self, old: Any, graph: fx.Graph, entries: list[fx.Node]) -> fx.Node:
        node = ir.copy_node(old, graph, (entries, *old.args[1:]), old.kwargs)
        if old.op != "output" and len(entries) != len(old.args[0]):
            self._follow_length(node)
        return node

    def _follow_length(self, node: fx.Node) -> None:
        try:
            value = self._listing.program.evaluate(node.target, node.args, node.kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Irregular(f"{node.name} depends on the number of layers") from error
        node.meta["val"] = value
        if getattr(value, "ndim", None) != 0:
            # A pass might write the sizes of any other op into the graph.
            if not (ir.is_pointwise(node) or node.target in (ir.aten.stack.default, ir.only_first)):
                raise Irregular(f"{node.name} depends on the number of layers")
            self._resized.add(node)

    def _note_side(self, node: fx.Node, place: int) -> None:
        if self._change < 0 and self._runs.at[place]:
            ir.notes(node).layer = ir.Layer(self._stack, self._side(place))
        elif self._noted_side(self._lines[place]) is not None:
            del node.meta["layer"]


def without_middle(series: Sequence[Hashable], count: int) -> list[Hashable]:
    stop = _middle_start(len(series) - count, 1) + 1
    return [*series[:stop], *series[stop + count :]]
