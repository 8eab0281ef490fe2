"""Writes a graph anew, with more or fewer layers in the middle of each run.

1. The first layer of each middle is repeated, or it alone stays.
2. A line is shifted by as many layers as have come or gone in front of it, and so is each of its
   references that moves on from layer to layer. Any other reference stays.
3. A vector with an entry for each layer changes its length, and so does what is made from it.

    a1 = f(a0, w1); a2 = f(a1, w2); a3 = f(a2, w9)      <->      a1 = f(a0, w1); ...; a9 = f(a8, w9)
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import fx

from amppass import ir
from amppass.abridging.listing import rename, takes_a_list
from amppass.abridging.middles import Irregular, Middles
from amppass.abridging.runs import Run
from amppass.ir import Program, aten
from amppass.ir.omission import BEHIND, MIDDLE

_VECTORS = {aten.stack, aten._to_copy, ir.only_first.overloadpacket}
_REDUCTIONS = {aten.linalg_vector_norm, aten.mean, aten.max, aten.min, aten.all, aten.any}
_REDUCTIONS |= {ir.first_true.overloadpacket}


def resized(middles: Middles, series: Sequence[Sequence[Hashable]]) -> Program:
    """The `series` take the place of those of the runs, in the same order."""
    return _Writer(middles, series).write()


class _Writer:
    def __init__(self, middles: Middles, series: Sequence[Sequence[Hashable]]) -> None:
        self._middles, self._runs, self._change = middles, middles.runs, middles.change
        listing, self._graph = middles.runs.listing, fx.Graph()
        self._given, self._lines = listing.program, listing.lines
        self._series = dict(zip(map(id, self._runs.series), series, strict=True))
        self._inputs = {x: ir.copy_node(n, self._graph, (), {}) for x, n in listing.inputs.items()}
        # The new nodes: by a run and their index in it, or else by None and their old place.
        self._made: dict[tuple[Run | None, int], fx.Node] = {}
        self._vectors: set[fx.Node] = set()

    def write(self) -> Program:
        entries: list[tuple[fx.Node, Any]] = []
        roles: list[Any] = []
        for place, shift in self._order():
            line, run = self._lines[place], self._runs.at[place]
            twins, names = self._references(place, shift)
            if line.is_entry:
                entries.append((twins[line.node], line.role))
                continue
            if takes_a_list(line.node):
                node = self._with_list(line.node, [entry for entry, _ in entries])
                roles, entries = [role for _, role in entries], []
            else:
                node = self._with_operands(line.node, twins)
            if any(self._runs.pattern(place).names):
                rename(node.meta, names)
            self._note_side(node, place)
            self._made[run, run.index(place) + shift * run.period if run else place] = node
        written = self._given.with_graph(self._graph)
        written.all_outputs = list(zip(written.output.args[0], roles, strict=True))  # type: ignore[arg-type]
        return written

    def _order(self) -> Iterator[tuple[int, int]]:
        """The place of each line that is written, and its shift."""
        end = 0
        for run in sorted(self._runs.found, key=lambda each: each.places.start):
            yield from ((place, 0) for place in range(end, run.places.start))
            places, middle = run.places[:: 1 if run.step > 0 else -1], self._middles.of_run(run)
            order = [(place, 0) for place in places[: middle.start + run.period]]
            for shift in range(1, self._change + 1):
                order += [(place, shift) for place in places[middle.start : middle.stop]]
            order += [(place, self._change) for place in places[middle.stop :]]
            yield from order if run.step > 0 else reversed(order)
            end = run.places.stop
        yield from ((place, 0) for place in range(end, len(self._lines)))

    def _references(self, place: int, shift: int) -> tuple[dict[fx.Node, fx.Node], Iterator[Any]]:
        """The new operands by the old ones, and the new names for its notes."""
        line, pattern = self._lines[place], self._runs.pattern(place)
        twins = {
            self._lines[operand].node: self._operand(operand, along, shift)
            for operand, along in zip(line.operands, pattern.operands, strict=True)
        }
        pairs = zip(line.names, pattern.names, strict=True)
        names = iter([self._shifted(name, shift) if moves else name for name, moves in pairs])
        for node in line.inputs:
            twins[node] = self._inputs[next(names)]
        return twins, names

    def _operand(self, place: int, along: Run | None, shift: int) -> fx.Node:
        if along:
            index = along.index(place)
            if found := self._made.get((along, index + shift * along.period)):
                return found
            if place in along.places or shift != (0 if index < 0 else self._change):
                raise Irregular(f"some layers have no {self._lines[place].node.name}")
        if not (run := self._runs.at[place]):
            return self._made[None, place]
        if (side := self._middles.side(place)) == MIDDLE:
            raise Irregular(f"{self._lines[place].node.name} is read from outside its layer")
        return self._made[run, run.index(place) + (side == BEHIND) * self._change * run.period]

    def _shifted(self, name: Hashable, shift: int) -> Hashable:
        old, index = self._runs.among.get(name, ((), -1))
        if not 0 <= index + shift < len(new := self._series.get(id(old), ())):
            raise Irregular(f"some layers have nothing in the place of {name}")
        return new[index + shift]

    def _with_operands(self, old: fx.Node, twins: dict[fx.Node, fx.Node]) -> fx.Node:
        args, kwargs = fx.map_arg((old.args, old.kwargs), twins.__getitem__)
        node = ir.copy_node(old, self._graph, args, kwargs)
        if not self._vectors.isdisjoint(twins.values()):
            self._follow_length(node)
        return node

    def _with_list(self, old: Any, entries: list[fx.Node]) -> fx.Node:
        node = ir.copy_node(old, self._graph, (entries, *old.args[1:]), old.kwargs)
        if old.op != "output" and len(entries) != len(old.args[0]):
            self._follow_length(node)
        return node

    def _follow_length(self, node: fx.Node) -> None:
        try:
            value = node.meta["val"] = self._given.evaluate(node.target, node.args, node.kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Irregular(f"{node.name} depends on the number of layers") from error
        is_vector = getattr(value, "ndim", None) != 0
        is_known = ir.packet(node) in (_VECTORS if is_vector else _REDUCTIONS)
        # A pass might write the sizes of any other op into the graph, or count on its range.
        if self._change < 0 and not (is_known or ir.is_pointwise(node)):
            raise Irregular(f"{node.name} depends on the number of layers")
        if is_vector:
            self._vectors.add(node)

    def _note_side(self, node: fx.Node, place: int) -> None:
        if self._change > 0:
            if self._middles.noted_side(self._lines[place]) is not None:
                del node.meta["layer"]
            if not self._middles.stack:  # the last to be put back
                node.meta.pop("carried", None)
        elif (side := self._middles.side(place)) is not None:
            ir.notes(node).layer = ir.Layer(self._middles.stack, side)
