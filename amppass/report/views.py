"""The pictures of one graph: one for each group of nodes, with the groups inside it folded."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from amppass.report.places import BoxPath

# A group of no more nodes than this is drawn with nothing folded.
UNFOLDED_NODES = 40
# A picture of more boxes than this is split into parts.
MOST_BOXES = 64
# No more groups than this are drawn as the sources, or as the users, of a picture's nodes.
MOST_NEIGHBOURS = 6


class Neighbour(NamedTuple):
    """A group outside the picture."""

    direction: str
    place: BoxPath


# A node, a folded group or a neighbour.
Box = fx.Node | BoxPath | Neighbour


class View(NamedTuple):
    place: BoxPath
    boxes: list[Box]
    arrows: list[tuple[int, int]]
    # The groups that are drawn unfolded, each with its boxes.
    frames: dict[BoxPath, list[int]]


class Groups:
    def __init__(self, places: dict[fx.Node, BoxPath]) -> None:
        self._places = dict(places)
        # The nodes of each group, with those of the groups inside it.
        self.members: dict[BoxPath, list[fx.Node]] = {}
        self._add((), list(places))

    def _add(self, place: BoxPath, nodes: list[fx.Node]) -> None:
        self.members[place], depth = nodes, len(place)
        children = self._children(nodes, depth)
        if len(children) > MOST_BOXES:
            self._split(place, children)
            children = self._children(nodes, depth)
        for child, inside in children.items():
            if not isinstance(child, fx.Node):
                self._add(child, inside)

    def _children(self, nodes: list[fx.Node], depth: int) -> dict[fx.Node | BoxPath, list[fx.Node]]:
        children: dict[fx.Node | BoxPath, list[fx.Node]] = collections.defaultdict(list)
        for node in nodes:
            place = self._places[node]
            children[place[: depth + 1] if len(place) > depth else node].append(node)
        return children

    def _split(self, place: BoxPath, children: dict[fx.Node | BoxPath, list[fx.Node]]) -> None:
        def position(nodes: list[fx.Node]) -> fx.Node:
            last = nodes[-1]  # an input goes with the node that needs it
            return min(last.users) if last.op == "placeholder" else last

        size = max(UNFOLDED_NODES, math.ceil(len(children) / MOST_BOXES))
        for index, nodes in enumerate(sorted(children.values(), key=position)):
            part = (*place, f"part {index // size + 1}")
            for node in nodes:
                self._places[node] = part + self._places[node][len(place) :]

    def views(self) -> Iterator[View]:
        return map(self._view, self.members)

    def _view(self, place: BoxPath) -> View:
        nodes = self.members[place]
        children = {
            self._deepest(child): inside
            for child, inside in self._children(nodes, len(place)).items()
        }
        is_unfolded = len(nodes) <= UNFOLDED_NODES
        box_of: dict[fx.Node, Box] = {
            node: node if is_unfolded else child
            for child, inside in children.items()
            for node in inside
        }
        sources = [(a, n) for n in nodes for a in n.all_input_nodes if a not in box_of]
        users = [(u, n) for n in nodes for u in n.users if u not in box_of and u in self._places]
        pairs = [(box_of[a], box_of[n]) for n in nodes for a in n.all_input_nodes if a in box_of]
        pairs += [(box, box_of[n]) for box, n in self._neighbours("from", place, sources)]
        pairs += [(box_of[n], box) for box, n in self._neighbours("to", place, users)]
        boxes = list(dict.fromkeys([*box_of.values(), *(box for pair in pairs for box in pair)]))
        index = {box: position for position, box in enumerate(boxes)}
        arrows = sorted({(index[tail], index[head]) for tail, head in pairs if tail != head})
        frames = {
            child: [index[node] for node in inside]
            for child, inside in children.items()
            if is_unfolded and not isinstance(child, fx.Node)
        }
        return View(place, boxes, arrows, frames)

    def _deepest(self, child: fx.Node | BoxPath) -> fx.Node | BoxPath:
        """A group that holds nothing but one other group gives way to that."""
        if isinstance(child, fx.Node):
            return child
        first, *others = self._children(self.members[child], len(child))
        return child if others or isinstance(first, fx.Node) else self._deepest(first)

    def _neighbours(
        self, direction: str, place: BoxPath, links: list[tuple[fx.Node, fx.Node]]
    ) -> list[tuple[Neighbour, fx.Node]]:
        """For pairs of a node outside and one inside: the outer one's group, seen from here."""
        groups = [_seen_from(place, self._places[outer]) for outer, _ in links]
        while len(set(groups)) > MOST_NEIGHBOURS:
            depth = max(map(len, groups)) - 1
            groups = [group[:depth] for group in groups]
        pairs = zip(groups, links, strict=True)
        return [(Neighbour(direction, group), inner) for group, (_, inner) in pairs]


def _seen_from(here: BoxPath, there: BoxPath) -> BoxPath:
    """`there`, down to the first level at which it differs."""
    differing = (i for i, (a, b) in enumerate(zip(here, there, strict=False)) if a != b)
    return there[: next(differing, len(there)) + 1]
