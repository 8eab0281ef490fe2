"""Makes the inputs that tell a packed graph about a batch. This waits for the device."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from amppass.passes.rows.demands import Demands, Layout, Packing
from amppass.passes.rows.lists import LEAST_SIZE
from amppass.passes.rows.probe import Batch
from amppass.passes.rows.sequences import Sequences, Summary, sequences_in
from amppass.passes.rows.sets import RowSet

# Where each new size has a cost, as a CUDA graph has, a list has one of so many sizes.
BUCKETS = 16


@dataclasses.dataclass(frozen=True)
class Rounding:
    multiple: int
    has_buckets: bool

    def length(self, count: int, total: int) -> int:
        step = _round_up(total // BUCKETS + 1, self.multiple) if self.has_buckets else self.multiple
        return max(_round_up(count, step), _round_up(LEAST_SIZE * self.multiple, step))


def _round_up(number: int, step: int) -> int:
    return number + -number % step


class LiveRows:
    """Of one call."""

    def __init__(self, demands: Demands, batch: Batch, rounding: Rounding) -> None:
        self._rounding = rounding
        self._live = {rows: batch.rows(rows, total) for rows, total in demands.lists.items()}
        found = [
            sequences_in(batch.visible(sight), batch.only_hides(sight), self._live[rows])
            for sight, rows in demands.attentions
        ]
        counts = torch.stack([each.sum() for each in self._live.values()])
        numbers = iter(torch.cat([counts, *(each.summary for each in found)]).tolist())
        self._counts = {rows: next(numbers) for rows in self._live}
        self._lengths = {
            rows: rounding.length(self._counts[rows], len(live))
            for rows, live in self._live.items()
        }
        self._attentions = [
            (rows, batch.size(sight.grid[1]), each, Summary(*(next(numbers) for _ in each.summary)))
            for (sight, rows), each in zip(demands.attentions, found, strict=True)
        ]
        layouts = tuple(_layout(summary) for *_, summary in self._attentions)
        self.packing = Packing(layouts, rounding.multiple)
        self.share_skipped = max(demands.share_skipped(self._lengths, batch.sizes), 0.0)

    def inputs(self) -> list[Any]:
        """In the order in which the pass adds them."""
        lists = {
            rows: live.nonzero_static(size=self._lengths[rows], fill_value=-1).view(-1)
            for rows, live in self._live.items()
        }
        inputs: list[Any] = list(lists.values())
        for (rows, longest, found, summary), layout in zip(
            self._attentions, self.packing.layouts, strict=True
        ):
            if layout is not Layout.PADDED:
                inputs.append(self._offsets(rows, lists[rows], found, summary.count, longest))
                inputs += [summary.before + LEAST_SIZE, summary.after + LEAST_SIZE]
            if layout is Layout.PACKED_WITH_BLIND_ROWS:
                inputs.append(found.sees[lists[rows]])
        return inputs

    def _offsets(
        self, rows: RowSet, numbers: Tensor, found: Sequences, count: int, longest: int
    ) -> Tensor:
        """The fillers make sequences of their own. Empty ones bring the count to a usual one."""
        real, length = self._counts[rows], self._lengths[rows]
        starts = found.starts[numbers]
        starts[real:] = False
        starts[real::longest] = True
        size = count + len(range(real, length, longest)) + 1
        size = _round_up(size, BUCKETS if self._rounding.has_buckets else 1)
        return starts.nonzero_static(size=size, fill_value=length).view(-1).int()


def _layout(summary: Summary) -> Layout:
    if not summary.fits:
        return Layout.PADDED
    return Layout.PACKED_WITH_BLIND_ROWS if summary.blind_rows else Layout.PACKED
