"""Runs the body of an update loop on the tensors of each parameter."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass import _torch, ir

# The groups of compact state that are updated at a time. Their fp32 values stay in the cache.
SLICE = 2**12
CODE_DTYPES = (torch.int8, torch.uint8, torch.int16)


class Run(NamedTuple):
    """The body's inputs for one parameter, by their places among the operands of the call."""

    length: int
    places: list[int]
    # For each of its checks: the place of their stack, and the index in that.
    checks: list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class ForEachParameter(ir.Driver):
    """The body sees each tensor as it lies in memory, and returns nothing."""

    runs: list[Run]

    @property
    def lengths(self) -> set[int]:
        """Those that the first dimension of the body's tensors can have."""
        return {run.length for run in self.runs}

    def run(self, body: _torch.Boxed, operands: Sequence[Tensor]) -> list[Tensor]:
        view = _torch.reinterpret
        for length, places, checks in self.runs:
            given = map(operands.__getitem__, places)
            flat = [view(x, (length,), (1,), 0) if x.ndim > 1 else x for x in given]
            flat += [view(operands[place], (), (), index) for place, index in checks]
            self._update(body, flat, length)
        return []

    def _update(self, body: _torch.Boxed, flat: list[Tensor], length: int) -> None:
        body(flat)

    def sources(self, operands: Sequence[Any]) -> Sequence[Any]:
        _, places, checks = self.runs[0]
        return [operands[place] for place in (*places, *(place for place, _ in checks))]


@dataclasses.dataclass(frozen=True)
class InSlices(ForEachParameter):
    """For compact state and short masters. The body sees some groups at a time, a row for each.

    It gets their codes as floats, since Inductor's loops over short integers are five times slower.
    """

    # The inputs of the body that it writes, short of the checks.
    written: tuple[int, ...]

    @property
    def lengths(self) -> set[int]:
        return {stop - start for run in self.runs for start, stop in _slices(run.length)}

    @staticmethod
    def dtype_for(given: Any) -> Any:
        return torch.float32 if given in CODE_DTYPES else given

    def _update(self, body: _torch.Boxed, flat: list[Tensor], length: int) -> None:
        last = ir.group_count(length)
        for start, stop in _slices(length):
            given = [_rows(x, length, start, stop).to(self.dtype_for(x.dtype)) for x in flat]
            for index in (i for i in self.written if not flat[i].ndim and stop < last):
                given[index] = given[index].clone()  # a step count moves on only once
            body(given.copy())
            for whole, part in ((flat[i], given[i]) for i in self.written if given[i].ndim == 2):
                if part.dtype != whole.dtype or stop * ir.GROUP > length:  # it is a copy
                    place = whole[start * ir.GROUP : stop * ir.GROUP]
                    place.copy_(part.view(-1)[: len(place)])


def _slices(length: int) -> Iterator[tuple[int, int]]:
    """The last one takes what is left over, so that none is short."""
    groups = ir.group_count(length)
    return itertools.pairwise([*range(0, max(groups - SLICE // 2, 1), SLICE), groups])


def _rows(x: Tensor, length: int, start: int, stop: int) -> Tensor:
    if not x.ndim:
        return x
    if x.numel() != length:
        return _torch.reinterpret(x, (stop - start,), (1,), start)
    if stop * ir.GROUP <= length:
        return _torch.reinterpret(x, (stop - start, ir.GROUP), (ir.GROUP, 1), start * ir.GROUP)
    # In a copy, the last element fills up the last group. That changes no scale and no check.
    places = torch.arange(start * ir.GROUP, stop * ir.GROUP, device=x.device).clamp_max(length - 1)
    return x[places].view(-1, ir.GROUP)
