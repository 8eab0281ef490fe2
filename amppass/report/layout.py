"""Positions for boxes and arrows, from Graphviz's `dot`. It is given sizes only, and no text."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from amppass.errors import AmpError

_POINTS_PER_INCH = 72


class Diagram(NamedTuple):
    # The width and the height of each box, in pixels.
    sizes: tuple[tuple[int, int], ...]
    arrows: tuple[tuple[int, int], ...]
    # For each frame: the width of its title, and the boxes in it.
    frames: tuple[tuple[int, tuple[int, ...]], ...]


class Layouts:
    """Like modules and like passes share a diagram, which is laid out once."""

    def __init__(self) -> None:
        needed = 'Run pip install ".[report]" in a clone of amppass, or pip install "pygraphviz>=2"'
        try:
            import pygraphviz
        except ImportError as error:
            raise AmpError(f'Drawing the graph needs the extra "report". {needed}.') from error
        self._graph_type = pygraphviz.AGraph
        self._indices: dict[Diagram, int] = {}
        self.all: list[dict[str, Any]] = []

    def index(self, diagram: Diagram) -> int:
        if diagram not in self._indices:
            self._indices[diagram] = len(self.all)
            drawn = self._graph_type(string=_dot(diagram)).draw(format="json0", prog="dot")
            self.all.append(_positions(json.loads(drawn), diagram))
        return self._indices[diagram]


def _dot(diagram: Diagram) -> str:
    lines = ['nodesep=0.2; ranksep=0.3; node [shape=box, fixedsize=true, label=""]']
    lines += [
        f"box{i} [width={width / _POINTS_PER_INCH}, height={height / _POINTS_PER_INCH}]"
        for i, (width, height) in enumerate(diagram.sizes)
    ]
    for i, (width, boxes) in enumerate(diagram.frames):
        # An empty table makes room for the title, whatever fonts this machine has.
        size = f'fixedsize="true" width="{width}" height="12" border="0" cellspacing="0"'
        title = f'<table {size} cellpadding="0"><tr><td></td></tr></table>'
        members = "; ".join(f"box{box}" for box in boxes)
        lines.append(f"subgraph cluster{i} {{ label=<{title}>; labeljust=l; {members} }}")
    lines += [f"box{tail} -> box{head} [arrowsize=0.6]" for tail, head in diagram.arrows]
    return f"digraph {{ {'; '.join(lines)} }}"


def _positions(drawn: dict[str, Any], diagram: Diagram) -> dict[str, Any]:
    """In SVG's terms: y points down, and a rectangle is its top left corner and its size."""
    width, height = map(float, drawn["bb"].split(",")[2:])
    objects = {each["name"]: each for each in drawn.get("objects", ())}
    box_of = {objects[f"box{i}"]["_gvid"]: i for i in range(len(diagram.sizes))}

    def points(text: str) -> list[tuple[int, int]]:
        numbers = [float(number) for number in text.replace(",", " ").split()]
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        return [(round(x), round(height - y)) for x, y in pairs]

    def box(index: int, size: tuple[int, int]) -> list[int]:
        ((x, y),) = points(objects[f"box{index}"]["pos"])
        return [x - size[0] // 2, y - size[1] // 2, *size]

    def frame(index: int) -> list[int]:
        (left, bottom), (right, top) = points(objects[f"cluster{index}"]["bb"])
        return [left, top, right - left, bottom - top]

    def arrow(edge: dict[str, Any]) -> list[Any]:
        tip, start, *curve = (f"{x} {y}" for x, y in points(edge["pos"].removeprefix("e,")))
        return [box_of[edge["tail"]], box_of[edge["head"]], f"M{start}C{' '.join(curve)}L{tip}"]

    return {
        "size": [round(width), round(height)],
        "boxes": [box(index, size) for index, size in enumerate(diagram.sizes)],
        "frames": [frame(index) for index in range(len(diagram.frames))],
        "arrows": [arrow(edge) for edge in drawn.get("edges", ()) if "pos" in edge],
    }
