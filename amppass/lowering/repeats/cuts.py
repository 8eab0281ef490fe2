"""Chooses where to cut a graph, so that many of its pieces are alike.

1. A cut can follow a library's kernel, such as a matmul, since little fuses across that anyway.
   Far from any such kernel, as in an optimizer, it can follow a reduction.
2. The ops from one such place to the next are an atom. The graph is cut behind every atom of one
   form: the form that leaves the least to compile and parts the fewest loops. That is repeated for
   as long as it pays, which finds the backward pass, and other kinds of layer.
3. What a piece hands to the next is stored, and so is a sum of gradients. Inductor would otherwise
   carry a sum on from layer to layer as a formula, and no two layers would be alike.

This is only a guess from ops and shapes, and `outline` compares the pieces in full. Neither dtypes
nor the number of layers have a say, so the same pieces are found after a layer has been widened.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.lowering.repeats.numbers import make_numbers_operands
from amppass.lowering.rewrites.conversions import CONVERSIONS, ROUNDINGS
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.stored_values import is_alias, is_elementwise, is_fusable
from amppass.passes.recompute.to_fit import apply_masks_separately

# All in ops, of which a layer of a Llama has about 200 for both passes. A graph stays whole unless
# its cuts save this much.
MIN_SAVED = 300
# A shorter piece would not be worth its call.
MIN_PIECE = 24
# Beside its ops, what it costs to compile a piece, and to call one in each layer.
COMPILE_COST, CALL_COST = 25, 40
# What it would cost to lose all fusion. Loops may fuse if they lie within so many atoms that have
# any: LoRA puts five matmuls where there were two.
FUSION_COST, NEAR, TYPICAL_SIZE = 5000, 3, 512
# What a loop hands across a cut is written and read in fp32. Any other value is only read again, in
# 16 bits, which costs this much of that.
READ_AGAIN = 0.25
FAR_FROM_A_LIBRARY = 100
# A norm is one node with several results, and as much to compile as this many.
OPS_OF_A_NORM = 8
# What a repair adds or takes away.
_OF_PRECISION = {*CONVERSIONS, ir.overflow_check, aten._to_copy.default}

# The forms of its atoms.
_Piece = tuple[int, ...]


class _Atom(NamedTuple):
    form: int
    end: fx.Node
    # What its loops read and make. A library's kernel is no loop.
    touched: set[fx.Node]


def mark_repeats(program: Program) -> None:
    if len(program.graph.nodes) < MIN_SAVED:
        return
    atoms, sizes = _atoms(program)
    pieces = _cheapest(tuple(atom.form for atom in atoms), sizes, _fusion_lost(atoms))
    counts = collections.Counter(pieces)
    if sum((n - 1) * _size(piece, sizes) for piece, n in counts.items()) < MIN_SAVED:
        return
    end = -1
    for index, piece in enumerate(pieces[:-1]):
        end += len(piece)
        # A neighbour may only seem to differ, as the first layer does if it makes the mask.
        if any(counts[near] > 1 for near in pieces[max(index - 1, 0) : index + 3]):
            ir.notes(atoms[end].end).ends_piece = True
    make_numbers_operands(program)
    apply_masks_separately(program)  # a piece cannot make a draw again
    _store_what_is_handed_on(program)


def _atoms(program: Program) -> tuple[list[_Atom], dict[int, int]]:
    """Also the number of ops in each form."""
    atoms, forms, shapes = list[_Atom](), dict[Any, int](), dict[int, Any]()
    ops, touched, since_library = [], set[fx.Node](), 0
    for node in filter(_is_work, program.graph.nodes):
        if id(value := ir.val(node)) not in shapes:
            shapes[id(value)] = _shape_of(value)
        is_loop = is_fusable(node)
        is_norm = is_loop and isinstance(value, (tuple, list))
        # Several matmuls of a layer have results of one shape, and not each is a good place to cut.
        first = None if is_loop else _shape_of(list(map(ir.val, node.all_input_nodes[:1])))
        ops += [(ir.packet(node), shapes[id(value)], first)] * (OPS_OF_A_NORM if is_norm else 1)
        touched.update(map(_source_of, (node, *value_inputs(node))) if is_loop else ())
        since_library = (since_library + 1) * is_loop
        if not since_library or (since_library > FAR_FROM_A_LIBRARY and not is_elementwise(node)):
            # A form that served both passes would beat the better cut of each.
            form = ir.notes(node).phase, tuple(ops)
            atoms.append(_Atom(forms.setdefault(form, len(forms)), node, touched))
            ops, touched = [], set()
    return atoms, {number: len(ops) for (_, ops), number in forms.items()}


def _source_of(node: fx.Node) -> fx.Node:
    while is_alias(node) or node.target in _OF_PRECISION:
        node = node.all_input_nodes[0]
    return node


def _fusion_lost(atoms: list[_Atom]) -> Mapping[int, float]:
    """By form, the share of all elements that the loops on both sides of its cuts have in common.

    Inductor would have fused those loops, even across a matmul that only one of them needs.
    """
    count = functools.cache(_elements)
    touched, shared = collections.defaultdict(list), collections.defaultdict(list)
    with_loops, end = [atom for atom in atoms if atom.touched], 0
    for atom in atoms:
        end += bool(atom.touched)
        sides = with_loops[max(end - NEAR, 0) : end], with_loops[end : end + NEAR]
        before, after = (set().union(*(each.touched for each in side)) for side in sides)
        phase = ir.notes(atom.end).phase
        made = {x for x in before & after if is_fusable(x) and ir.notes(x).phase == phase}
        read_again = READ_AGAIN * sum(map(count, (before & after) - made))
        touched[atom.form].append(sum(map(count, atom.touched)))
        shared[atom.form].append(sum(map(count, made)) + read_again)
    # By the median, so that one odd layer has no say.
    total = sum(len(each) * statistics.median(each) for each in touched.values()) or 1
    return {form: len(each) * statistics.median(each) / total for form, each in shared.items()}


def _elements(node: fx.Node) -> int:
    """A size that changes counts the same in every trace, so that a resumed run is cut alike."""
    shape = getattr(ir.val(node), "shape", [0])
    return math.prod(n if type(n) is int else TYPICAL_SIZE for n in shape)


def _is_work(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem or _is_size(node):
        return False
    is_free = ir.is_view(node) or ir.is_unwritten(node) or ir.is_write(node)
    # The check of a new weight goes into the loop or the launch that parameters share anyway.
    return not (is_free or node.target in _OF_PRECISION or node.target is ir.update_check)


def _shape_of(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_shape_of, value))
    return symbols.formulas(value.shape) if isinstance(value, Tensor) else None


def _cheapest(atoms: _Piece, sizes: Mapping[int, int], lost: Mapping[int, float]) -> list[_Piece]:
    def cost(counts: Mapping[_Piece, int], form: int | None) -> int:
        parts = collections.Counter[_Piece]()
        for piece, count in counts.items():
            for part in _split(piece, count, form, sizes):
                parts[part] += count
        calls = sum(count > 1 for count in parts.values()) * CALL_COST
        return sum(_size(part, sizes) + COMPILE_COST for part in parts) + calls

    pieces, forms = [atoms], [form for form, n in collections.Counter(atoms).items() if n > 1]
    while True:
        counts = collections.Counter(pieces)
        gains = {form: cost(counts, None) - cost(counts, form) for form in forms}
        net = {form: gain - lost[form] * FUSION_COST for form, gain in gains.items()}
        # Every cut parts some loops, which must not keep a deep model whole.
        worthy = [form for form in forms if net[form] > 0 or gains[form] > MIN_SAVED / 2]
        if not worthy:
            return pieces
        best = max(worthy, key=net.__getitem__)
        pieces = [part for piece in pieces for part in _split(piece, counts[piece], best, sizes)]


def _split(
    piece: _Piece, count: int, form: int | None, sizes: Mapping[int, int]
) -> Iterator[_Piece]:
    """One that repeats is only cut into repeats of its own, so an odd layer changes no other."""
    start = size = 0
    for end, atom in enumerate(piece[:-1] if piece.count(form) > 2 * (count > 1) else (), 1):
        size += sizes[atom]
        # The first cut is not put off, or the phase of all others would depend on what precedes it.
        if atom == form and (size >= MIN_PIECE or not start):
            yield piece[start:end]
            start, size = end, 0
    yield piece[start:]


def _size(piece: _Piece, sizes: Mapping[int, int]) -> int:
    return sum(map(sizes.__getitem__, piece))


def has_cuts(program: Program) -> bool:
    return any(ir.notes(node).ends_piece for node in program.graph.nodes)


def piece_numbers(program: Program) -> dict[fx.Node, int]:
    """The results of an op lie in its own piece."""
    numbers: dict[fx.Node, int] = {}
    current = 0
    for node in program.graph.nodes:
        numbers[node] = numbers.get(ir.op_behind(node), current)
        current += ir.notes(node).ends_piece
    return numbers


def _store_what_is_handed_on(program: Program) -> None:
    numbers = piece_numbers(program)
    constant, computed = set[fx.Node](), set[fx.Node]()
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        operands = [each for each in value_inputs(node) if not _is_size(each)]
        if constant.issuperset(operands) and not ir.is_random(node):
            constant.add(node)
        elif is_alias(node) or node.target in ROUNDINGS:
            computed.update([node] if operands[0] in computed else [])
        elif is_elementwise(node):
            computed.add(node)
        for each in computed.intersection(operands):
            base = ir.base_of(each)
            phase, distance = ir.notes(base).phase, numbers[node] - numbers[base]
            is_running_sum = distance > 0 and ir.packet(base) is aten.add and phase != "forward"
            if is_running_sum or (distance == 1 and phase == ir.notes(node).phase):
                ir.notes(base).is_stored = True


def _is_size(node: fx.Node) -> bool:
    return isinstance(ir.val(node), symbols.SYMBOLIC)
