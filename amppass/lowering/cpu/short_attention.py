"""Runs short attention as batched matmuls on a CPU with native bf16.

Torch's fused CPU kernel is about three times slower in bf16 than in fp32. For long sequences, whose
weights would fill the memory, the fp32 kernel runs instead: see `emulation`.

    out = flash_attention(q, k, v)      ->      p = softmax(bmm(q, k.mT) * scale); out = bmm(p, v)
"""

from __future__ import annotations

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.attention_kernels import ByMatmuls, Operands
from amppass.ir.operands import arguments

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
            with program.before(forward):
                attention = _by_matmuls(program, forward)
            for backward in backwards:
                with program.before(backward):
                    gradients = attention.backward(*backward.args[:4])
                for item in backward.users:
                    program.hand_over(item, gradients[item.args[1]])  # type: ignore[index]
            program.hand_over(items[0], attention.out)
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


def _by_matmuls(program: Program, forward: fx.Node) -> ByMatmuls:
    given = arguments(forward)
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
    return ByMatmuls(program, Operands(*map(given.get, names)))  # type: ignore[arg-type]
