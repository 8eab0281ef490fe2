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
        """An output that is an input is handed through, since Inductor would copy it."""
        body = self.body.copy()
        computed = [node for node in body.outputs if node.op != "placeholder"]
        places = [[*body.inputs, *computed].index(node) for node in body.outputs]
        body.return_only(computed)
        run = self.lower(body)

        def with_inputs(given: list[Any]) -> list[Any]:
            values = [*given, *run(given.copy())]
            return [values[place] for place in places]

        return with_inputs

    def registered(self, key: str) -> Loop:
        """Whoever runs a graph with this key must keep the result alive."""
        return _loops.setdefault(key, self)

    def parts(self, outputs: Any) -> list[list[Any]]:
        remaining = iter(outputs)
        return [[next(remaining) for _ in range(count or 1)] for count in self.terms]

    def empty_results(self, like: Tensor) -> list[Tensor]:
        parts = self.parts(map(ir.val, self.body.outputs))
        return [_empty_result(*each, like) for each in zip(self.terms, parts, strict=True)]


def _empty_result(count: int, part: list[Tensor], like: Tensor) -> Tensor:
    first, last = part[0], part[-1]
    shapes = (like.shape[0], *first.shape[1:]), first.shape, (*first.shape[1:], *last.shape[1:])
    return like.new_empty(shapes[count], dtype=_sum_dtype(first) if count else first.dtype)


def _sum_dtype(term: Tensor) -> torch.dtype:
    return torch.float32 if term.dtype in ir.HALF_DTYPES else term.dtype


@torch.library.custom_op("amppass::in_chunks", mutates_args=())
def _in_chunks(key: str, most: int, split: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    """The chunks are about equal, and have at most `most` rows."""
    loop, total = _loops[key], len(split[0])
    count, shared = -(-total // most), [each.contiguous() for each in shared]
    found: list[list[Tensor]] = [[] for _ in loop.terms]
    for index in range(count):
        rows = slice(index * total // count, (index + 1) * total // count)
        _collect(loop, loop.run([each[rows].contiguous() for each in split] + shared), found)
    return list(map(_joined, loop.terms, found))


def _collect(loop: Loop, outputs: Any, found: list[list[Tensor]]) -> None:
    """A product is as large as the weight, so it is added at once. The rest waits for the end."""
    for count, part, kept in zip(loop.terms, loop.parts(outputs), found, strict=True):
        if count < 2:
            kept += part
        else:
            beta = len(kept)
            kept[:] = kept or [_empty_result(count, part, part[0])]
            _add_product(kept[0], part[0].T, part[1], beta)


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda and _torch.is_native(total.device, left.dtype):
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


_in_chunks.register_fake(lambda key, most, split, shared: _loops[key].empty_results(split[0]))
in_chunks = torch.ops.amppass.in_chunks.default
