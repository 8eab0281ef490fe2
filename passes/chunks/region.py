"""Follows the logits through the step, up to the small results that are made from them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from amppass import ir
from amppass.ir import aten
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.chunks.body import Exit
from amppass.passes.chunks.frames import Frame, Slice, frame_of, slice_at, width_of
from amppass.passes.chunks.rules import NLL, MixesRows, on_rows, result_of, summed_over_rows


@dataclasses.dataclass
class Region:
    # The values with rows of at least `least_width`, which must never be whole.
    wide: dict[fx.Node, Frame]
    least_width: int
    exits: list[Exit]


def region_of(matmul: fx.Node) -> Region | None:
    """None if something needs the logits whole."""
    region = Region({matmul: Frame((), 1)}, ir.val(matmul).shape[1] // 2 + 1, [])
    for node in itertools.dropwhile(lambda each: each <= matmul, matmul.graph.nodes):
        source = next((each for each in value_inputs(node) if each in region.wide), None)
        if source is None:
            continue
        known = region.wide[source]
        # `logits` takes the reduction and the total weight out of such a node.
        if node.target in NLL and (node.args[3] or len(node.users) > 1):
            region.exits.append(Exit(node, known, source))
        elif frame := _frame_after(node, source, known):
            is_wide = width_of(result_of(node), frame) >= region.least_width
            if is_wide and not ir.is_heavy(node):
                region.wide[node] = frame
            else:
                results = [node] if ir.dtype_of(node) else node.users
                region.exits += [Exit(each, frame) for each in results]
        elif _sums_rows(node, source, known):
            region.exits.append(Exit(node, known, source))
        else:
            return None
    return region


class _Probe:
    """A chunk that only notes which operands a rule asks for."""

    size = None

    def __init__(self) -> None:
        self.asked: list[tuple[fx.Node, Frame]] = []

    def rows(self, node: Any, frame: Frame, shape: Any = None) -> None:
        self.asked += [(node, frame)] * (shape is None)

    def shared(self, node: Any) -> None: ...

    def taken(self, slices: tuple[Slice, ...]) -> None: ...

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> None: ...


def _frame_after(node: fx.Node, source: fx.Node, known: Frame) -> Frame | None:
    """The rules go from a result to its operands, so this tries the few frames that there are."""
    for frame in _possible_frames(node, known):
        probe = _Probe()
        with contextlib.suppress(MixesRows):
            on_rows(probe, node, frame)
            if (source, known) in probe.asked:
                return frame
    return None


def _possible_frames(node: fx.Node, known: Frame) -> Iterator[Frame]:
    if isinstance(value := result_of(node), Tensor) and value.ndim:
        choices = [known.slices, known.slices[:-1]]
        if node.target is aten.slice.Tensor:
            choices.append((*known.slices, slice_at(node, known.dim)))
        for slices, dim in itertools.product(choices, (*range(value.ndim), None)):
            yield frame_of(value, slices, dim)


def _sums_rows(node: fx.Node, source: fx.Node, known: Frame) -> bool:
    with contextlib.suppress(MixesRows):
        return bool(summed_over_rows(_Probe(), node, source, known))
    return False
