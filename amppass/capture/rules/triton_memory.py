"""The memory behind the tensors that a Triton kernel gets, as the operands of its launch.

A kernel finds elements by the strides that it was told, and two of its pointers may share memory.
So it gets all that a tensor is a view of, in the order that this has in plain PyTorch.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from amppass import ir, symbols
from amppass.capture.recording import Buffer, Values
from amppass.ir import Program, aten


class Memory:
    def __init__(self, program: Program, values: Values, buffer: Buffer) -> None:
        self._program, self._values, self._buffer = program, values, buffer
        # A write through a view may have given the buffer's node other strides.
        self._like = program.fake_like(ir.val(buffer.start))
        self._order = symbols.dim_order(self._like)
        with program.faking():
            self._is_dense = symbols.is_contiguous(self._like.permute(self._order))

    def offset_of(self, tensor: Tensor) -> Any:
        """In elements of the tensor's own dtype."""
        view = self._like
        with self._program.faking():
            for each in self._values.alias(tensor).views:
                view = each.op(view, *each.args, **each.kwargs)
        return view.storage_offset() - self._like.storage_offset() * self._like.itemsize // (
            view.itemsize
        )

    def read(self) -> fx.Node:
        program, node = self._program, self._buffer.node
        if self._is_dense:
            return program.permuted(node, self._order)
        memory = program.make(aten.zeros.default, node, [self._span()])
        return program.emit(aten.index_put.default, memory, [self._positions()], node)

    def write(self, memory: fx.Node) -> None:
        program, order = self._program, self._order
        if self._is_dense:
            new = program.permuted(memory, [*map(order.index, range(len(order)))])
        else:
            new = program.emit(aten.index.Tensor, memory, [self._positions()])
        self._buffer.node, self._buffer.zeroed = new, False
        self._buffer.writes.append(new)

    def _span(self) -> Any:
        steps = zip(self._like.shape, self._like.stride(), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if self._like.numel() else 0

    def _positions(self) -> fx.Node:
        """Of the elements of a tensor that has gaps, or is broadcast."""
        like, emit = self._like, self._program.emit
        every = emit(aten.arange.default, self._span(), device=like.device)
        return emit(aten.as_strided.default, every, list(like.shape), list(like.stride()))
