"""Writes a graph as a list of lines, in which equal layers differ only in what they refer to."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import fx

from amppass import ir
from amppass.ir import Program, aten

# A stack of this many scalars may have one for each layer.
MIN_ENTRIES = 4
_NAME_KEYS = frozenset(ir.NAME_KEYS)


class Line(NamedTuple):
    """A node, or one entry of the list that the next node takes."""

    node: fx.Node
    is_entry: bool
    # Equal for lines that do the same.
    form: Any
    # The places of the lines that it reads.
    operands: tuple[int, ...]
    inputs: tuple[fx.Node, ...]
    # Those of these inputs, and then those in its notes.
    names: tuple[Hashable, ...]
    role: ir.Output | None = None


class Listing:
    def __init__(self, program: Program) -> None:
        self.program, self.lines = program, list[Line]()
        # By the name that the notes of other nodes have for them, where that is their own.
        self.inputs: dict[Hashable, fx.Node] = {}
        for node in program.inputs:
            source = ir.notes(node).source
            self.inputs[source if source and source not in self.inputs else f"%{node.name}"] = node
        self._names = {node: name for name, node in self.inputs.items()}
        self._places: dict[fx.Node, int] = {}
        self._kinds: dict[fx.Node, Any] = {}
        for node in program.graph.nodes:
            kind = program.kind_of_value(node)
            self._kinds[node] = (kind, _compared(node)) if node in self._names else kind
            if node not in self._names:
                self.lines += self._lines_of(node)
                self._places[node] = len(self.lines) - 1
        # By the place of a line or the name of an input, the places of the lines that read it.
        self.readers = collections.defaultdict[Hashable, list[int]](list)
        for place, line in enumerate(self.lines):
            for each in (*line.operands, *line.names[: len(line.inputs)]):
                self.readers[each].append(place)

    def _lines_of(self, node: fx.Node) -> Iterator[Line]:
        if takes_a_list(node):
            given: Any = node.args[0]
            roles = self.program.signature.outputs if node.op == "output" else ()
            for entry, role in itertools.zip_longest(given, roles):
                # The runtime knows a branch by its number.
                unlike = entry if role and role.role == "branch" else None
                target = entry.target if entry in self._places else None
                form: Any = node, role, target, self._kinds[entry], unlike
                yield Line(entry, True, form, *self._split([entry]), role)
            yield Line(node, False, node, (), (), ())
            return
        read = node.all_input_nodes
        call = repr(fx.map_arg((node.args, node.kwargs), lambda each: [read.index(each)]))
        kinds = [self._kinds[each] for each in (node, *read)]
        operands, inputs, names = self._split(read)
        form = node.target, call, kinds, _compared(node)
        yield Line(node, False, form, operands, inputs, (*names, *_names_in(node.meta)))

    def _split(self, read: list[fx.Node]) -> tuple[Any, Any, Any]:
        operands = [self._places[each] for each in read if each in self._places]
        inputs = [each for each in read if each in self._names]
        return tuple(operands), tuple(inputs), tuple(map(self._names.__getitem__, inputs))


def takes_a_list(node: Any) -> bool:
    """Whether it is the output, or stacks a scalar of each parameter, such as its norm."""
    if node.target is not aten.stack.default:
        return node.op == "output"
    return len(node.args[0]) >= MIN_ENTRIES and ir.val(node).ndim == 1


def _compared(node: fx.Node) -> dict[str, Any]:
    """Its notes, with the number of names in the place of the names."""
    found = {key: value for key, value in node.meta.items() if key not in ("val", "layer")}
    for key in _NAME_KEYS.intersection(found):
        found[key] = len(found[key]) if isinstance(found[key], tuple) else 1
    return found


def _names_in(meta: dict[str, Any]) -> Iterator[Hashable]:
    for key in filter(meta.__contains__, ir.NAME_KEYS):
        if isinstance(value := meta[key], tuple):
            yield from value
        else:
            yield tuple(value.items()) if isinstance(value, dict) else value


def rename(meta: dict[str, Any], names: Iterator[Any]) -> None:
    """Gives the notes other names, which come in the order of `Line.names`."""
    for key in filter(meta.__contains__, ir.NAME_KEYS):
        if isinstance(value := meta[key], tuple):
            meta[key] = tuple([next(names) for _ in value])
        else:
            meta[key] = dict(next(names)) if isinstance(value, dict) else next(names)
