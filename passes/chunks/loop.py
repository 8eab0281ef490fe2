"""Runs a small graph on one chunk of rows after another.

The loop is in Python and its body is compiled once, for any number of rows. Written out in the
step's graph, the chunks would be fused with one another, and their number would be fixed.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir


@dataclasses.dataclass(frozen=True)
class InChunks(ir.Driver):
    """The first `split` operands are cut into chunks, and all chunks share the rest."""

    # The chunks are about equal, and have at most this many rows.
    rows: int
    split: int
    # For each result, how many outputs of the body make it: its rows (0), a term of its sum (1),
    # or the two factors of such a term (2).
    terms: tuple[int, ...]

    def __str__(self) -> str:
        numbers, results = itertools.count(), []
        for count in self.terms:
            first = f"out[{next(numbers)}]"
            term = f"{first}.T @ out[{next(numbers)}]" if count == 2 else first
            results.append(f"the sum of {term}" if count else f"all rows of {term}")
        return (
            f"This runs on at most {self.rows} rows of its first {self.split} inputs at a time. "
            f"The call returns {', '.join(results)}."
        )

    def run(self, body: _torch.Boxed, operands: Sequence[Tensor]) -> list[Tensor]:
        split, shared = operands[: self.split], [x.contiguous() for x in operands[self.split :]]
        total = len(split[0])
        count, found = -(-total // self.rows), [list[Tensor]() for _ in self.terms]
        for index in range(count):
            rows = slice(index * total // count, (index + 1) * total // count)
            self._collect(body([each[rows].contiguous() for each in split] + shared), found)
        return list(map(_joined, self.terms, found))

    def empty_results(self, outputs: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        parts = zip(self.terms, self._parts(outputs), strict=True)
        return [_empty_result(count, part, operands[0]) for count, part in parts]

    def _parts(self, outputs: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(outputs)
        return [[next(remaining) for _ in range(count or 1)] for count in self.terms]

    def _collect(self, outputs: Sequence[Any], found: list[list[Tensor]]) -> None:
        """A product is as large as the weight, so it is added at once. The rest waits."""
        for count, part, kept in zip(self.terms, self._parts(outputs), found, strict=True):
            if count < 2:
                kept += part
            else:
                beta = len(kept)
                kept[:] = kept or [_empty_result(count, part, part[0])]
                _add_product(kept[0], part[0].T, part[1], beta)


def _empty_result(count: int, part: list[Tensor], like: Tensor) -> Tensor:
    first, last = part[0], part[-1]
    shapes = (like.shape[0], *first.shape[1:]), first.shape, (*first.shape[1:], *last.shape[1:])
    return like.new_empty(shapes[count], dtype=_sum_dtype(first) if count else first.dtype)


def _sum_dtype(term: Tensor) -> torch.dtype:
    return torch.float32 if term.dtype in ir.HALF_DTYPES else term.dtype


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    is_native = left.dtype == total.dtype or _torch.is_native(total.device, left.dtype)
    if left.dtype == total.dtype or (total.is_cpu and not is_native):
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)
    elif total.is_cuda and is_native:
        # cuBLAS adds a 16-bit product to an fp32 matrix by itself.
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    elif beta:
        total.add_(left @ right)
    else:
        total.copy_(left @ right)


def _joined(count: int, kept: list[Tensor]) -> Tensor:
    if count == 1:
        return torch.stack(kept).sum(0, dtype=_sum_dtype(kept[0]))
    return kept[0] if count else torch.cat(kept)
