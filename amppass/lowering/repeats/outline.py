"""Makes a called body of each piece of a graph. Equal pieces share one.

A body takes the stored values that its piece reads, and returns those that a later piece reads.

    a = mm(relu(x), v); b = mm(relu(a), w)      ->      a = call(f, x, v); b = call(f, a, w)
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.lowering.repeats.cuts import has_cuts
from amppass.lowering.repeats.pieces import Pieces, Stretch


@dataclasses.dataclass(frozen=True)
class Once(ir.Driver):
    """Each result is dense, and has its dimensions in the order that the body's output has."""

    # Where the operands show each symbol of the body.
    places: tuple[tuple[Any, symbols.SymbolSource], ...]

    def empty_results(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        sizes = {symbol: place.read(operands) for symbol, place in self.places}
        return [symbols.dense_like(each, sizes) for each in outputs]


class _Piece:
    """The nodes of a piece in an order that its place in the graph has no part in."""

    def __init__(self, own: list[fx.Node], stored: set[fx.Node], texts: _Texts) -> None:
        self.own, self._texts = own, texts
        self.inputs: list[fx.Node] = []
        self.nodes: list[fx.Node] = []
        self.outputs: list[fx.Node] = []
        # Each node's number. One that is not stored shares it with any that computes the same.
        self.numbers: dict[fx.Node, int] = {}
        self._lines: dict[Any, int] = {}
        self._stored, self._is_own = stored, set(own).__contains__
        for node in own:
            for each in _unvisited(node, self._is_settled):
                self._add(each)

    @property
    def form(self) -> Any:
        """Equal for pieces that one body can serve."""
        return tuple(self._lines), tuple(map(self.numbers.__getitem__, self.outputs))

    def _is_settled(self, node: fx.Node) -> bool:
        """What another piece has stored becomes an input here."""
        if node in self._stored and node not in self.numbers and not self._is_own(node):
            number = self.numbers[node] = len(self._lines)
            self._lines[number, self._texts.of(node)] = number
            self.inputs.append(node)
        return node in self.numbers or (node not in self._stored and _is_literal(node))

    def _add(self, node: fx.Node) -> None:
        def spelled(arg: fx.Node) -> str:
            return f"%{self.numbers[arg]}" if arg in self.numbers else self._texts.of(arg)

        line = node.target, repr(fx.map_arg((node.args, node.kwargs), spelled))
        key = (len(self._lines), line) if node in self._stored else line
        self.nodes += [node] * (key not in self._lines)
        self.numbers[node] = self._lines.setdefault(key, len(self._lines))


class _Texts:
    """What a body knows of an operand. Equal calls share their fake results, so there are few."""

    def __init__(self) -> None:
        self._known: dict[int, str] = {}

    def of(self, node: fx.Node) -> str:
        value = ir.val(node)
        if id(value) not in self._known:
            is_tensor = isinstance(value, Tensor)
            layout = (value.stride(), _misalignment(value)) if is_tensor else ()
            kind = (value.dtype, value.device, value.shape) if is_tensor else value
            self._known[id(value)] = repr((kind, layout))
        return self._known[id(value)]


def _misalignment(value: Tensor) -> int:
    return symbols.hint(value.storage_offset()) * value.itemsize % ir.ALIGNMENT * value.is_cuda


def _is_literal(node: fx.Node) -> bool:
    """A size, which a body works out from its own inputs, or a constant that an op gives."""
    return not isinstance(ir.val(node), (Tensor, tuple, list))


def _unvisited(last: fx.Node, is_settled: Callable[[fx.Node], bool]) -> Iterable[fx.Node]:
    """The node behind what it needs. The caller settles each before it takes the next."""
    path = [(last, iter(last.all_input_nodes))]
    while path:
        if operand := next(itertools.filterfalse(is_settled, path[-1][1]), None):
            path.append((operand, iter(operand.all_input_nodes)))
        else:
            yield path.pop()[0]


def outline(program: Program, is_wanted: Callable[[list[fx.Node], int], bool]) -> bool:
    """Returns False if the graph stays whole.

    A piece becomes a call if it `is_wanted`, given its nodes and how often the graph has it.
    """
    if not has_cuts(program):
        return False
    found, texts = Pieces(program), _Texts()
    pieces = _pieces_of(program, found.stretches, found.stored, texts, {})
    stretches = _join_single_pieces(found.stretches, pieces)
    pieces = _pieces_of(program, stretches, found.stored, texts, pieces)
    counts = collections.Counter(piece.form for piece in pieces.values())
    if max(counts.values(), default=0) < 2 or not all(map(_can_be_called, pieces.values())):
        return False
    caller = _Caller(program, found)
    for stretch in stretches:
        piece = pieces.get(id(stretch))
        if piece and is_wanted(piece.nodes, counts[piece.form]):
            caller.call(piece)
        else:
            caller.keep(stretch.nodes)
    caller.finish()
    return True


def _pieces_of(
    program: Program,
    stretches: list[Stretch],
    stored: set[fx.Node],
    texts: _Texts,
    known: dict[int, _Piece],
) -> dict[int, _Piece]:
    """By the id of the stretch."""
    pieces = {
        id(each): known.get(id(each)) or _Piece(each.nodes, stored, texts)
        for each in stretches
        if each.is_piece
    }
    between = [program.output, *(n for each in stretches if not each.is_piece for n in each.nodes)]
    read = {node for piece in pieces.values() for node in piece.inputs}
    read.update(operand for node in between for operand in node.all_input_nodes)
    read.update(list(map(ir.base_of, read)))
    for piece in pieces.values():
        piece.outputs = [node for node in piece.own if node in read]
    return pieces


def _join_single_pieces(stretches: list[Stretch], pieces: dict[int, _Piece]) -> list[Stretch]:
    forms = {key: piece.form for key, piece in pieces.items()}
    counts, joined = collections.Counter(forms.values()), list[Stretch]()
    for is_single, run in itertools.groupby(stretches, lambda x: counts[forms.get(id(x))] == 1):
        group = list(run)
        if is_single and len(group) > 1:
            group = [Stretch([node for each in group for node in each.nodes], is_piece=True)]
        joined += group
    return joined


def _can_be_called(piece: _Piece) -> bool:
    """A size that depends on data is known only to the piece that finds it."""
    values = list(map(ir.val, (*piece.inputs, *piece.outputs)))
    return all(isinstance(x, Tensor) for x in values) and not _torch.depends_on_data(values)


def _copy(node: fx.Node, into: Program, operand: Callable[[fx.Node], Any]) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
    into.origin = node.meta
    twin = into.add(node.target, args, kwargs, ir.val(node))
    into.origin = {key: node.meta[key] for key in ir.ORIGIN_KEYS if key in node.meta}
    return twin


def _body_for(piece: _Piece, caller: Program) -> tuple[ir.Body, list[Any]]:
    """Also returns the sizes that no operand shows. An empty tensor of each is passed for it."""
    body, last = Program(caller.fake_mode), piece.own[-1]
    body.device = caller.device
    body.origin["stack_trace"] = body.output.meta["stack_trace"] = last.meta["stack_trace"]
    twins: dict[int, fx.Node] = {}
    with body.faking():
        for node in piece.inputs:
            is_given = node.op == "placeholder"
            value = ir.val(node) if is_given else symbols.dense_like(ir.val(node), {})
            twins[piece.numbers[node]] = body.add_input("operand", value)
    used = (ir.val(each) for node in piece.nodes for each in (node, *node.all_input_nodes))
    shown = symbols.places_of(map(ir.val, body.inputs))
    unseen = (symbol for symbol in symbols.backed_symbols_in(used) if symbol not in shown)
    hidden = [symbols.size_from(body.shape_env, symbol) for symbol in unseen]
    if not (hidden or piece.inputs):  # a call tells from its operands whether it is being traced
        hidden = [0]
    for size in hidden:
        body.add_empty_input("size", (size, 0), torch.float32, body.device)

    def operand(node: fx.Node) -> Any:
        return twins[piece.numbers[node]] if node in piece.numbers else ir.val(node)

    for node in piece.nodes:
        twins[piece.numbers[node]] = _copy(node, body, operand)
    body.return_only(list(map(operand, piece.outputs)))
    places = symbols.places_of(map(ir.val, body.inputs))
    return ir.Body(body, Once(tuple(places.items()))), hidden


class _Caller:
    """Writes the graph anew, behind its old nodes."""

    def __init__(self, program: Program, found: Pieces) -> None:
        self._program, self._found = program, found
        self._old = [n for n in program.nodes[:-1] if n.op != "placeholder"]
        self._twins = {node: node for node in program.inputs}
        self._bodies: dict[Any, tuple[fx.Node, list[fx.Node]]] = {}

    def keep(self, nodes: list[fx.Node]) -> None:
        twins, program = self._twins, self._program
        for node in sorted(ir.ancestors(*nodes, stop=self._is_at_hand)):
            if self._is_at_hand(node):
                continue
            if node.target is aten.clone.default and self._found.is_last_read(node):
                twins[node] = twins[node.all_input_nodes[0]]
            else:
                twins[node] = _copy(node, program, self._twin)

    def call(self, piece: _Piece) -> None:
        program, form = self._program, piece.form
        self.keep(piece.inputs)
        with program.before(program.output, like=piece.own[-1]):
            if form not in self._bodies:
                body, hidden = _body_for(piece, program)
                where = {"dtype": torch.float32, "device": program.device}
                sizes = [program.emit(aten.empty.memory_format, [n, 0], **where) for n in hidden]
                self._bodies[form] = program.add_constant(body, "piece"), sizes
            holder, sizes = self._bodies[form]
            operands = *map(self._twin, piece.inputs), *sizes
            results = program.emit(ir.call, holder, *operands)
            for index, node in enumerate(piece.outputs):
                self._twins[node] = program.item(results, index)

    def finish(self) -> None:
        program = self._program
        self.keep(program.output.all_input_nodes)
        program.output.args = fx.map_arg(program.output.args, self._twin)
        for node in reversed(self._old):
            if not node.users:  # the others are sizes
                program.graph.erase_node(node)

    def _is_at_hand(self, node: fx.Node) -> bool:
        return node in self._twins or (node not in self._found.stored and _is_literal(node))

    def _twin(self, node: fx.Node) -> Any:
        return self._twins[node] if node in self._twins else ir.val(node)
