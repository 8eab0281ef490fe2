"""Chooses the values that the backward pass computes again instead of holding them.

1. Each held value costs the time of the kernels back to the nearest other held values. Those that
   free the most bytes for their time go first, and of equal ones the earliest.
2. Values that are computed from one another come back all at once, so the bytes of such a group are
   limited. Several limits are tried, and each with as few values as meet the goal.
3. Nothing is computed a third time, and a random draw never twice: its result is held.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.passes.analysis.costs import seconds_of
from amppass.passes.analysis.timeline import Footprint, Launch, peak_of, timeline_of
from amppass.symbols import SymbolValues

# A value that more than this many others are computed from, such as a mask, would join all groups.
MAX_DEPENDENTS = 6
# One that is smaller than this share of the largest is not worth a kernel.
MIN_SHARE = 1 / 256
_PURE = {ir.cast, ir.follow, ir.grouped_mm, ir.range_factor, ir.fp8_scale, ir.to_fp8, ir.scaled_mm}
_PURE |= {_torch.rounded, _torch.materialized}


class Choice(NamedTuple):
    dropped: frozenset[fx.Node]
    peak: int
    seconds: float


def is_backward(node: fx.Node) -> bool:
    return ir.notes(node).phase == "backward" and not ir.is_write(node) and node.op != "output"


def can_repeat(node: fx.Node) -> bool:
    op = ir.op_behind(node)
    if ir.notes(node).phase != "forward" or not isinstance(op.target, _torch.OpOverload):
        return False
    if ir.is_attention_kernel(op) or op.target is ir.attention:
        return not ir.is_random(op)
    has_own_sizes = torch.Tag.dynamic_output_shape in op.target.tags
    is_pure = op.target in _PURE or (op.target.namespace == "aten" and not ir.is_random(op))
    return is_pure and (ir.packet(op) is aten.index or not has_own_sizes) and not ir.is_write(op)


def lasting_values(footprint: Footprint) -> tuple[list[fx.Node], set[fx.Node]]:
    """The forward's values that the backward pass reads, and all that cannot be computed again."""
    kernels = footprint.kernels
    read = {source for node, reads in kernels.items() if is_backward(node) for source in reads}
    fixed = {node for node in kernels if not all(map(can_repeat, _work_of(node, kernels)))}
    return sorted(read - fixed), fixed


def _work_of(node: fx.Node, stored: Collection[fx.Node]) -> set[fx.Node]:
    """The node, and the ops that are inlined into it."""
    found = ir.ancestors(node, stop=lambda each: each is not node and each in stored)
    return {each for each in found if each is node or (each not in stored and _has_tensors(each))}


def _has_tensors(node: fx.Node) -> bool:
    return bool(ir.dtype_of(node)) or isinstance(ir.val(node), (tuple, list))


class Chooser:
    def __init__(self, footprint: Footprint, sizes: SymbolValues) -> None:
        self._program: Program = footprint.program
        self._kernels, self._blocks = footprint.kernels, footprint.blocks(sizes)
        self._held, self._fixed = lasting_values(footprint)
        self._seconds = functools.cache(lambda node: seconds_of(node, self._program.device))
        self._neighbours: dict[fx.Node, set[fx.Node]] = collections.defaultdict(set)
        self._candidates = self._by_price()

    def within(self, goal: float) -> Choice:
        """The cheapest choice that peaks at `goal` or less, or else the one that peaks lowest."""
        choices = [self._evaluate(frozenset())]
        for order in self._orders():
            choices += [self._evaluate(frozenset(order[: len(order) * n // 8])) for n in (6, 7, 8)]
            best = min(choices[-3:], key=lambda each: each.peak)
            if best.peak <= goal:
                count = bisect.bisect_left(
                    range(len(best.dropped)),
                    True,
                    key=lambda n: self._evaluate(frozenset(order[:n])).peak <= goal,
                )
                choices.append(self._evaluate(frozenset(order[:count])))
        return min(choices, key=lambda each: (max(each.peak, goal), each.seconds))

    def first_within(self, goal: float) -> Choice:
        """The same, but it drops all that it can, and stops at the first choice that is enough."""
        best = self._evaluate(frozenset())
        for order in self._orders():
            if best.peak <= goal:
                break
            best = min(best, self._evaluate(frozenset(order)), key=lambda each: each.peak)
        return best

    def _by_price(self) -> list[fx.Node]:
        held, blocks, prices = set(self._held), self._blocks, {}
        outlasting = set(self._kernels[self._program.output])
        largest = max((blocks[node].size for node in held), default=0)
        dependents = collections.Counter[fx.Node]()
        for node in self._held:
            work = self._missing([node], held - {node})
            sources = {each for step in work for each in self._kernels[step]}.difference(work)
            # A draw that only the forward has read would now be held.
            added = (blocks[each] for each in sources - held)
            freed = blocks[node].size - sum(each.size for each in added if not each.is_resident)
            if freed > MIN_SHARE * largest and node not in outlasting:
                prices[node] = sum(map(self._seconds, work)) / freed
                dependents.update(sources)
                for source in sources:
                    self._neighbours[node].add(source)
                    self._neighbours[source].add(node)
        return sorted(
            (n for n in prices if dependents[n] <= MAX_DEPENDENTS), key=prices.__getitem__
        )

    def _orders(self) -> Iterator[list[fx.Node]]:
        sizes = [self._blocks[node].size for node in self._candidates]
        limit, last = float(sum(sizes)), None
        while sizes and limit >= max(sizes) / 2:
            if (order := list(self._in_groups_of(limit))) != last:
                yield (last := order)
            limit /= 1.5

    def _in_groups_of(self, limit: float) -> Iterator[fx.Node]:
        groups: dict[fx.Node, frozenset[fx.Node]] = {}
        for node in self._candidates:
            joined = frozenset([node]).union(*{groups.get(n, ()) for n in self._neighbours[node]})
            if sum(self._blocks[each].size for each in joined) <= limit:
                groups |= dict.fromkeys(joined, joined)
                yield node

    def _missing(self, wanted: Collection[fx.Node], at_hand: Collection[fx.Node]) -> list[fx.Node]:
        """The kernels that must run to get these values, in their order."""

        def absent(nodes: Collection[fx.Node]) -> list[fx.Node]:
            return [node for node in nodes if not (node in at_hand or node in self._fixed)]

        return sorted(ir.reachable(absent(wanted), lambda node: absent(self._kernels[node])))

    def _evaluate(self, dropped: frozenset[fx.Node]) -> Choice:
        at_hand, launches = set(self._held) - dropped, []
        again: dict[fx.Node, Hashable] = {}
        for node, reads in self._kernels.items():
            if not is_backward(node):
                launches.append(Launch(node, self._blocks[node], reads, ir.notes(node).ends_piece))
                continue
            missing = self._missing(reads, at_hand)
            at_hand.update(missing)
            again |= {each: (each, "again") for each in missing}
            for each in (*missing, node):
                keys = [again.get(source, source) for source in self._kernels[each]]
                ends_piece = ir.notes(each).ends_piece
                launches.append(Launch(again.get(each, each), self._blocks[each], keys, ends_piece))
        return Choice(dropped, peak_of(timeline_of(launches)), sum(map(self._seconds, again)))
