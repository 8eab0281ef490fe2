"""The HTML page. Its pictures are laid out here, and `page.js` draws the one that is asked for."""

from __future__ import annotations

import collections
import html
import json
import string
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from torch import fx

from amppass import ir
from amppass.report.document import counted
from amppass.report.layout import Diagram, Layouts
from amppass.report.nodes import dtype_name, is_inserted, op_label, source_line, tensors_of
from amppass.report.places import BoxPath, Places
from amppass.report.views import Box, Groups, Neighbour, View

# In pixels, for the monospaced fonts of page.css.
_TITLE_CHARACTER, _NOTE_CHARACTER, _PADDING = 7.4, 6.2, 20
_HEIGHTS = {"node": 36, "group": 52, "neighbour": 22}
_LONGEST_TITLE = 34
_COLOURED = ("float16", "bfloat16", "float32", "float64")


class Label(NamedTuple):
    """What the page shows of a box."""

    kind: str
    title: str
    note: str
    rest: dict[str, Any]

    @property
    def size(self) -> tuple[int, int]:
        text = max(len(self.title) * _TITLE_CHARACTER, len(self.note) * _NOTE_CHARACTER)
        return round(text + _PADDING), _HEIGHTS[self.kind]


class _Shared:
    """Values that recur are stored once, and named by their index."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self.all: list[Any] = []

    def index(self, value: Any) -> int:
        index = self._indices.setdefault(repr(value), len(self.all))
        if index == len(self.all):
            self.all.append(value)
        return index


def page(name: str, report: str, traces: Mapping[str, fx.GraphModule]) -> str:
    """`report` is HTML already."""
    files = resources.files(__package__)
    template, style, script = (
        files.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    # Without a "<", no name can end the script element that holds the data.
    data = json.dumps(_data(traces), separators=(",", ":")).replace("<", "\\u003c")
    return string.Template(template).substitute(
        name=html.escape(name), report=report, style=style, script=script, data=data
    )


def _data(traces: Mapping[str, fx.GraphModule]) -> dict[str, Any]:
    layouts, shared, places = Layouts(), _Shared(), Places()
    passes: list[dict[str, Any]] = []
    earlier_code, earlier_names = None, None
    for name, module in traces.items():
        nodes, is_idle = module.graph.nodes, module.code == earlier_code
        if not is_idle:
            groups = Groups(places.of(module.graph))
            views = _Pictures(groups, layouts, shared).all()
        new = {node for node in nodes if earlier_names and node.name not in earlier_names}
        changed = [place for place, inside in groups.members.items() if not new.isdisjoint(inside)]
        passes.append(
            {
                "name": name,
                "isIdle": is_idle,
                "nodes": len(nodes),
                "newNodes": sorted(node.name for node in new),
                "changedGroups": changed,
                "views": views,
            }
        )
        earlier_code, earlier_names = module.code, {node.name for node in nodes}
    return {"passes": passes, "layouts": layouts.all, "shared": shared.all}


class _Pictures:
    """The views of the graph after one pass."""

    def __init__(self, groups: Groups, layouts: Layouts, shared: _Shared) -> None:
        self._groups, self._layouts, self._shared = groups, layouts, shared
        self._nodes = {node: self._node_label(node) for node in groups.members[()]}

    def all(self) -> list[int]:
        return [self._shared.index(self._picture(view)) for view in self._groups.views()]

    def _picture(self, view: View) -> dict[str, Any]:
        labels = [self._label(box, view.place) for box in view.boxes]
        titles = [_title(place, view.place) for place in view.frames]
        frames = tuple(
            (round(len(title) * _TITLE_CHARACTER), tuple(boxes))
            for title, boxes in zip(titles, view.frames.values(), strict=True)
        )
        diagram = Diagram(tuple(label.size for label in labels), tuple(view.arrows), frames)
        return {
            "place": view.place,
            "layout": self._layouts.index(diagram),
            "boxes": [self._shared.index(label) for label in labels],
            "frames": list(zip(titles, view.frames, strict=True)),
        }

    def _label(self, box: Box, here: BoxPath) -> Label:
        if isinstance(box, fx.Node):
            return self._nodes[box]
        if isinstance(box, Neighbour):
            name = _shortened(".".join(box.place[1:] or box.place) or "the arguments")
            return Label("neighbour", "", f"{box.direction} {name}", {"place": box.place})
        members = self._groups.members[box]
        colours = collections.Counter(self._nodes[node].rest["colour"] for node in members)
        inserted = sum(self._nodes[node].rest["inserted"] for node in members)
        note = f"{counted(len(members), 'node')}, {inserted:,} inserted"
        return Label("group", f"+ {_title(box, here)}", note, {"place": box, "colours": colours})

    def _node_label(self, node: fx.Node) -> Label:
        results = tensors_of(node)
        dtype = dtype_name(results[0].dtype) if results else ""
        types = [f"{dtype_name(x.dtype)}[{','.join(map(str, x.shape))}]" for x in results]
        line, code = source_line(node)
        details = {
            "op": str(node.target) if hasattr(node.target, "namespace") else op_label(node),
            "gives": ", ".join(types),
            "reads": ", ".join(arg.name for arg in node.all_input_nodes),
            "precision": ir.notes(node).precision,
            "source": f"{line}\n{code}".strip(),
        }
        rest = {
            "name": node.name,
            "colour": dtype if dtype in _COLOURED else "other",
            "inserted": is_inserted(node),
            "input": node.op != "call_function",
            "details": {key: self._shared.index(text) for key, text in details.items() if text},
        }
        return Label("node", _shortened(op_label(node)), _shortened("".join(types[:1])), rest)


def _title(place: BoxPath, here: BoxPath) -> str:
    """A bare number says little, so it gets the name of its parent."""
    return _shortened(".".join(place[len(here) - place[len(here)].isdigit() :]))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TITLE else f"…{text[1 - _LONGEST_TITLE :]}"
