"""Which matmuls are fed by integer positions.

A dtype cannot tell positions from pixels or from a mask, but their origin or their use can:

1. What `arange` or a running count of integers gives is positions.
2. Other wide integers are positions if the matmul makes angles of them, or if it takes them one at
   a time, as an outer product does.
3. So is anything whose outer product with a fixed table gives angles: float timesteps, say.
"""

from __future__ import annotations

import enum
import math
from typing import Any

from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import REARRANGEMENTS, is_plain_view, multiplicands, ops, under_views
from amppass.passes.analysis.gradient_flow import SHAPE_ONLY, gradient_flow, value_inputs


class _Kind(enum.IntEnum):
    """What a tensor holds, up to scaling and shifting. A mix is of the highest kind in it."""

    CONSTANT = enum.auto()
    LEVELS = enum.auto()  # masks and pixels, which 16 bits hold well
    INTEGERS = enum.auto()
    POSITIONS = enum.auto()
    OTHER = enum.auto()


_CONSTANTS = ops("zeros ones full scalar_tensor") | SHAPE_ONLY - ops(
    "copy fill rand_like randn_like"
)
_KEEPS_FIRST = REARRANGEMENTS - {aten.embedding} | {ir.cast.overloadpacket}
_KEEPS_FIRST |= ops("_to_copy neg abs floor ceil round trunc tril triu constant_pad_nd")
_QUOTIENTS = ops("div floor_divide remainder fmod")
_MIXES = ops(
    "add sub rsub mul addcmul cat stack where masked_fill clamp clamp_min clamp_max maximum "
    "minimum copy fill select_scatter slice_scatter index_put"
)
_PERIODIC = ops("sin cos tan polar")
_PIXEL_SCALES = (255, 127.5)


def fed_by_positions(program: Program) -> list[fx.Node]:
    kinds: dict[fx.Node, _Kind] = {}
    for node in program.graph.nodes:
        kinds[node] = _kind(node, kinds)
    trained = {n for n in program.inputs if ir.notes(n).trains or ir.notes(n).role == "master"}
    learned, angles = ir.descendants(program.graph, trained), _angles(program)
    matmuls = [node for node in program.graph.nodes if ir.packet(node) in ir.MATMULS]
    found, positions, flow = [], set(), gradient_flow(program)
    # In the backward, a batch of one makes an outer product of any input.
    for matmul in (node for node in matmuls if node not in flow):
        pair = multiplicands(matmul)
        is_outer = symbols.known_equal(ir.val(pair[0]).shape[-1], 1)
        for operand, other in (pair, pair[::-1]):
            is_alone = is_outer and kinds[other] not in (_Kind.LEVELS, _Kind.INTEGERS)
            if kinds[operand] is _Kind.POSITIONS or (
                kinds[operand] is _Kind.INTEGERS and (is_alone or matmul in angles)
            ):
                positions.add(under_views(operand))
        if is_outer and matmul in angles and learned.isdisjoint(pair):
            found.append(matmul)
    # By operand, so that the backward's matmuls get the same positions as the forward's.
    return found + [
        m for m in matmuls if not positions.isdisjoint(map(under_views, multiplicands(m)))
    ]


def _kind(node: fx.Node, kinds: dict[fx.Node, _Kind]) -> _Kind:
    op, dtype = ir.packet(node), ir.dtype_of(node)
    if dtype is None or op in _CONSTANTS:
        return _Kind.OTHER if isinstance(ir.val(node), (tuple, list)) else _Kind.CONSTANT
    if op is aten.arange:
        return _Kind.POSITIONS
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    if is_whole and (dtype.itemsize == 1 or ir.notes(node).range == (0, 1)):
        return _Kind.LEVELS
    if op is aten.cumsum and kinds[node.all_input_nodes[0]] is not _Kind.OTHER:
        return _Kind.POSITIONS
    if _scales_pixels(node) and kinds[node.all_input_nodes[0]] is _Kind.INTEGERS:
        return _Kind.LEVELS
    if is_plain_view(node) or op in _KEEPS_FIRST:
        kind = kinds[node.all_input_nodes[0]]
    elif op in _QUOTIENTS:
        kind = kinds[node.args[0]] if isinstance(node.args[0], fx.Node) else _Kind.OTHER
    elif op in _MIXES:
        # A single number only scales or shifts the rest, wherever it comes from.
        parts = [arg for arg in value_inputs(node) if not _is_factor(arg, kinds)]
        kind = max(map(kinds.__getitem__, parts), default=_Kind.OTHER)
    else:
        kind = _Kind.OTHER
    return _Kind.INTEGERS if is_whole and kind is _Kind.OTHER else kind


def _is_factor(node: fx.Node, kinds: dict[fx.Node, _Kind]) -> bool:
    return kinds[node] is _Kind.OTHER and symbols.known_equal(ir.val(node).numel(), 1)


def _scales_pixels(node: fx.Node) -> bool:
    op = ir.packet(node)
    number: Any = node.args[1] if op in (aten.mul, aten.div) else None
    if not isinstance(number, (int, float)) or not number:
        return False
    divisor = number if op is aten.div else 1 / number
    return any(math.isclose(divisor, scale, rel_tol=1e-6) for scale in _PIXEL_SCALES)


def _angles(program: Program) -> set[fx.Node]:
    """The nodes whose values go into a periodic function, at most scaled and shifted."""
    angles: set[fx.Node] = set()
    for node in reversed(program.graph.nodes):
        op = ir.packet(node)
        is_phase = op is aten.exp and ir.val(node).is_complex()
        passes_on = node in angles and (
            is_plain_view(node) or op in _KEEPS_FIRST or op in _MIXES or op in _QUOTIENTS
        )
        if op in _PERIODIC or is_phase or passes_on:
            angles.update(value_inputs(node))
    return angles
