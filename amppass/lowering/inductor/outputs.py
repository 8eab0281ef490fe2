"""Mends the outputs that Inductor returns in another form than the graph has them.

1. It merges outputs whose values are equal. Two averages that start as clones of one weight would
   share memory from then on.
2. In torch 2.11, a sum that it fuses with a sum along another dimension loses its dimensions of
   size 1, in spite of `keepdim`.
3. It chooses the order of the dimensions in memory.

It does the same in every call, so the first one shows what to mend.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir, symbols

_Mend = tuple[int, Callable[[Tensor], Tensor]]


class Outputs:
    """What a graph says of its outputs. Their layouts count only if they must be dense."""

    def __init__(self, program: ir.Program, are_dense: bool) -> None:
        values = list(map(ir.val, program.outputs))
        self._bases = [ir.base_of(node).name for node in program.outputs]
        self._shapes = [value.shape for value in values]
        self._orders = [symbols.dim_order(value) if are_dense else None for value in values]

    def mending(self, run: _torch.Boxed) -> _torch.Boxed:
        mends: list[_Mend] | None = None

        def run_and_mend(inputs: list[Any]) -> Sequence[Any]:
            nonlocal mends
            if mends is None:
                results = list(run(inputs.copy()))
                mends = list(self._mends(inputs, results))
            else:
                results = list(run(inputs))
            for index, mend in mends:
                results[index] = mend(results[index])
            return results

        return run_and_mend if self._bases else run

    def _mends(self, inputs: list[Any], results: list[Tensor]) -> Iterator[_Mend]:
        owners = {_torch.storage_address(x): "" for x in inputs if isinstance(x, Tensor)}
        described = zip(results, self._bases, self._shapes, self._orders, strict=True)
        for index, (x, base, shape, order) in enumerate(described):
            is_merged = owners.setdefault(_torch.storage_address(x), base) != base
            if x.ndim != len(shape):
                sizes = [size if type(size) is int else -1 for size in shape]
                yield index, functools.partial(torch.reshape, shape=sizes)
                x = x.reshape(sizes)
            if order and not x.permute(order).is_contiguous():
                yield index, functools.partial(_dense_copy, order)
            elif is_merged:
                yield index, torch.clone


def _dense_copy(order: list[int], x: Tensor) -> Tensor:
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
