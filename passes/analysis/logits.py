"""Follows the logits through the step, up to the small results that are made from them."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.addends import WITHOUT_ADDEND
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.placements import Placement, first_axis, width_of
from amppass.passes.analysis.row_ops import NLL, form_for_operand, items_of
from amppass.passes.analysis.row_slices import Slice, Sliced, cut_at

# A size that changes may come to be this many times that of the traced call.
GROWTH = 4
_SOFTMAXES = (aten._log_softmax.default, aten.logsumexp.default)


class Frame(NamedTuple):
    """Where the rows of the logits lie in a tensor that is computed from them."""

    # Those that lie between the matmul and the tensor.
    slices: tuple[Slice, ...]
    placement: Placement


class Exit(NamedTuple):
    """A small result that is made from logits. With a `source`, it sums the rows of that."""

    node: fx.Node
    frame: Frame
    source: fx.Node | None = None


@dataclasses.dataclass
class Region:
    # The values with rows of at least `least_width`, which must never be whole.
    wide: dict[fx.Node, Frame]
    least_width: int
    exits: list[Exit]


def logits_in(program: Program) -> Iterator[tuple[fx.Node, Region]]:
    """The wide matmuls that lead to a softmax, and that nothing needs whole."""
    softmaxes = [node for op in _SOFTMAXES for node in program.find(op)]
    behind = ir.ancestors(*softmaxes, stop=ir.is_heavy)
    for matmul in sorted(n for n in behind if n.target in (aten.mm.default, aten.addmm.default)):
        if not (matmul.users and _is_wide(matmul) and (region := region_of(matmul))):
            continue
        if any(user.target in _SOFTMAXES for node in region.wide for user in node.users):
            yield matmul, region


def _is_wide(matmul: Any) -> bool:
    (rows, width), depth = ir.val(matmul).shape, ir.val(matmul.args[-1]).shape[0]
    if type(width) is not int or type(depth) is not int or _torch.depends_on_data(rows):
        return False
    return width > 2 * depth and symbols.hint(rows) > 1


def most_rows(matmul: fx.Node) -> int:
    rows = ir.val(matmul).shape[0]
    return rows if type(rows) is int else GROWTH * symbols.typical(rows)


def slice_at(node: fx.Node, placement: Placement, is_result: bool) -> Sliced | None:
    """If the node slices the rows or undoes that. They lie so in its result, or in its operand."""
    if node.target not in (aten.slice.Tensor, aten.slice_backward.default):
        return None
    is_part, cut = is_result == (node.target is aten.slice.Tensor), cut_at(node)
    found = cut and (cut.for_part(placement) if is_part else cut.for_whole(placement))
    return found if found and len(found.part) == len(found.whole) else None


def region_of(matmul: fx.Node) -> Region | None:
    """None if something needs the logits whole."""
    region = Region({matmul: Frame((), first_axis(matmul))}, ir.val(matmul).shape[1] // 2 + 1, [])
    for node in itertools.dropwhile(lambda each: each <= matmul, matmul.graph.nodes):
        source = next((each for each in value_inputs(node) if each in region.wide), None)
        if source is None or node.target is operator.getitem:
            continue
        known = region.wide[source]
        # The chunks take the reduction and the total weight out of such a node.
        if node.target in NLL and (node.args[3] or len(node.users) > 1):
            region.exits.append(Exit(node, known, source))
            continue
        if not (frames := _frames_after(node, source, known)):
            return None
        for item, frame in frames.items():
            if frame is None:
                region.exits.append(Exit(item, known, source))
            elif not (width := width_of(ir.val(item).shape, frame.placement)).is_number:
                return None
            elif width >= region.least_width and not ir.is_heavy(node):
                region.wide[node] = region.wide[item] = frame
            else:
                region.exits.append(Exit(item, frame))
    return region


def _frames_after(node: fx.Node, source: fx.Node, known: Frame) -> dict[fx.Node, Frame | None]:
    """For each result, or None for one that adds up the rows. It is empty if the op mixes them."""
    if form := form_for_operand(node, source, known.placement):
        found = {item: form.results[index] for item, index in items_of(node)}
        is_plain_sum = node in found and ir.packet(node) not in WITHOUT_ADDEND
        if ir.is_random(node) or (None in found.values() and not is_plain_sum):
            return {}
        return {item: each and Frame(known.slices, each) for item, each in found.items()}  # type: ignore[misc]
    if not (sliced := slice_at(node, known.placement, is_result=False)):
        return {}
    if node.target is aten.slice.Tensor:
        return {node: Frame((*known.slices, sliced.slice), sliced.part)}
    is_undone = known.slices[-1:] == (sliced.slice,)
    return {node: Frame(known.slices[:-1], sliced.whole)} if is_undone else {}
