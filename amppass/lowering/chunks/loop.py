"""The op that runs a small graph on one chunk of rows after another.

The loop is in Python and its body is compiled once, for any number of rows. Written out in the
step's graph, the chunks would be fused with one another, and their number would be fixed.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.ir import Program

# By a key, which is all that a cached graph holds.
_loops: weakref.WeakValueDictionary[str, Loop] = weakref.WeakValueDictionary()


@dataclasses.dataclass(eq=False)
class Loop:
    """The body takes the rows of some matrices, and then the tensors that all chunks share."""

    body: Program
    # For each result, how many outputs of the body make it: its rows (0), a term of its sum (1),
    # or the two factors of such a term (2).
    terms: tuple[int, ...]
    lower: Callable[[Program], _torch.Boxed]

    @functools.cached_property
    def run(self) -> _torch.Boxed:
        return self.lower(self.body)

    def registered(self, key: str) -> Loop:
        """Whoever runs a graph with this key must keep the result alive."""
        return _loops.setdefault(key, self)

    def parts(self, outputs: Any) -> list[list[Any]]:
        remaining = iter(outputs)
        return [[next(remaining) for _ in range(count or 1)] for count in self.terms]

    def empty_results(self, like: Tensor) -> list[Tensor]:
        """A sum is kept in fp32 at least."""
        results = []
        for count, part in zip(self.terms, self.parts(map(ir.val, self.body.outputs)), strict=True):
            first, last = part[0], part[-1]
            shapes = (
                (like.shape[0], *first.shape[1:]),
                first.shape,
                (*first.shape[1:], *last.shape[1:]),
            )
            dtype = torch.float32 if count and first.dtype in ir.HALF_DTYPES else first.dtype
            results.append(like.new_empty(shapes[count], dtype=dtype))
        return results


@torch.library.custom_op("amppass::in_chunks", mutates_args=())
def _in_chunks(key: str, most: int, split: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    """The chunks are about equal, and have at most `most` rows."""
    loop, total = _loops[key], len(split[0])
    results, count = loop.empty_results(split[0]), -(-total // most)
    shared = [each.contiguous() for each in shared]
    for index in range(count):
        rows = slice(index * total // count, (index + 1) * total // count)
        given = [each[rows].contiguous() for each in split]
        _collect(loop, loop.run(given + shared), results, rows)
    return results


def _collect(loop: Loop, outputs: Any, results: list[Tensor], rows: slice) -> None:
    for count, part, result in zip(loop.terms, loop.parts(outputs), results, strict=True):
        if count == 0:
            result[rows] = part[0]
        elif count == 1:
            _add(result, part[0], rows.start)
        else:
            _add_product(result, part[0].T, part[1], rows.start)


def _add(total: Tensor, term: Tensor, has_terms: Any) -> None:
    total.add_(term) if has_terms else total.copy_(term)


def _add_product(total: Tensor, left: Tensor, right: Tensor, has_terms: Any) -> None:
    beta = int(bool(has_terms))
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:  # cuBLAS adds a 16-bit product to an fp32 matrix by itself
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        _add(total, left @ right, has_terms)


_in_chunks.register_fake(lambda key, most, split, shared: _loops[key].empty_results(split[0]))
in_chunks = torch.ops.amppass.in_chunks.default
