"""Runs short attention as batched matmuls on a CPU with native bf16.

Torch's fused CPU kernel is about three times slower in bf16 than in fp32. For long sequences, whose
weights would fill the memory, the fp32 kernel runs instead: see `emulation`.

    out = flash_attention(q, k, v)      ->      p = softmax(bmm(q, k.mT) * scale); out = bmm(p, v)
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten

# The most scores per head. Their 16-bit copy is then no larger than a few of the operands.
MAX_SCORES = 256 * 256
_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def unfuse_short_attention(program: Program) -> None:
    if not _torch.cpu_is_native(torch.bfloat16):
        return
    for forward in filter(_is_short, program.find(_FORWARD)):
        items = {user.args[1]: user for user in forward.users}
        backwards = list(items[1].users) if 1 in items else []
        if 0 in items and all(node.target is _BACKWARD for node in backwards):
            attention = _Attention(program, forward)
            for backward in backwards:
                gradients = attention.backward(backward)
                for item in backward.users:
                    item.replace_all_uses_with(gradients[item.args[1]])  # type: ignore[index]
            items[0].replace_all_uses_with(attention.out)
            # These ops count as random, so they would not go as dead code.
            for node in (*backwards, forward):
                for each in (*node.users, node):
                    program.graph.erase_node(each)
    program.remove_dead_code()


def _is_short(node: fx.Node) -> bool:
    q, k = map(ir.val, node.args[:2])
    is_static = all(type(size) is int for size in (*q.shape, *k.shape))
    if q.dtype != torch.bfloat16 or not is_static or q.shape[:2] != k.shape[:2]:
        return False
    return q.shape[2] * k.shape[2] <= MAX_SCORES


class _Attention:
    def __init__(self, program: Program, forward: fx.Node) -> None:
        self._program, emit = program, program.emit
        self._scale = forward.kwargs.get("scale")
        if self._scale is None:
            self._scale = ir.val(forward.args[0]).shape[-1] ** -0.5
        with program.before(forward):
            q, k, v = self._operands = list(map(self._packed, forward.args[:3]))
            # In bf16, a score of 100 would be off by 0.25, and its weight by 28%.
            scores = self._matmul(self._wide(q), self._t(self._wide(k)))
            scores = emit(aten.mul.Tensor, scores, self._scale)
            mask = forward.kwargs.get("attn_mask")
            scores = scores if mask is None else emit(aten.add.Tensor, scores, mask)
            if forward.args[4:] == (True,):
                ones = emit(
                    aten.ones.default, ir.val(scores).shape[-2:], dtype=torch.bool, device="cpu"
                )
                scores = emit(
                    aten.masked_fill.Scalar, scores, emit(aten.triu.default, ones, 1), -math.inf
                )
            # A row that is masked out gives zeros, as in the fused kernel.
            softmax = (aten._softmax.default, scores, -1, False)
            weights = (
                emit(*softmax) if mask is None else emit(aten._safe_softmax.default, scores, -1)
            )
            self._weights = self._narrow(weights)
            self.out = self._matmul(self._weights, v)

    def backward(self, node: fx.Node) -> list[fx.Node]:
        emit, (q, k, v) = self._program.emit, self._operands
        with self._program.before(node):
            grad, weights = self._packed(node.args[0]), self._wide(self._weights)
            of_weights = self._wide(self._matmul(grad, self._t(v)))
            of_scores = emit(
                aten._softmax_backward_data.default, of_weights, weights, -1, torch.float32
            )
            of_scores = self._narrow(emit(aten.mul.Tensor, of_scores, self._scale))
            return [
                self._matmul(of_scores, k),
                self._matmul(self._t(of_scores), q),
                self._matmul(self._t(self._weights), grad),
            ]

    def _packed(self, node: Any) -> fx.Node:
        return self._program.emit(aten.contiguous.default, node)

    def _matmul(self, a: fx.Node, b: fx.Node) -> fx.Node:
        return self._program.emit(aten.matmul.default, a, b)

    def _t(self, node: fx.Node) -> fx.Node:
        return self._program.emit(aten.transpose.int, node, -2, -1)

    def _wide(self, node: fx.Node) -> fx.Node:
        return self._program.emit(ir.cast, node, torch.float32)

    def _narrow(self, node: fx.Node) -> fx.Node:
        return self._program.emit(ir.cast, node, torch.bfloat16)
