"""Gives each attention the kernel that suits its dtype, now that the dtype is known.

1. Torch chooses among the kernels that the user allows. Chosen during the fp32 trace, flash
   attention would never be picked on CUDA. A `flex_attention` has just one kernel.
2. An attention that stays in fp32 may also use the kernels that take fp32, if none of those that
   are allowed is sure to.
3. cuDNN's comes last if its lengths change and cannot be rounded, since it compiles for each.
4. The efficient kernel cannot share a head of the keys. It gets copies, if the alternative is to
   store all scores.
5. The backward node becomes the derivative of that kernel, from `ir.attention_kernels`.

    out = attention(q, k, v)    ->    out, lse, ... = _scaled_dot_product_flash_attention(q, k, v)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.nn.attention import SDPBackend

from amppass import ir
from amppass.ir import Program
from amppass.ir import attention_kernels as kernels

_ON_CUDA: dict[SDPBackend, type[kernels.Attention]] = {
    SDPBackend.FLASH_ATTENTION: kernels.Flash,
    SDPBackend.CUDNN_ATTENTION: kernels.Cudnn,
    SDPBackend.EFFICIENT_ATTENTION: kernels.Efficient,
}
_ON_CPU: dict[SDPBackend, type[kernels.Attention]] = {SDPBackend.FLASH_ATTENTION: kernels.CpuFlash}


def choose_attention_kernels(program: Program) -> None:
    forwards: dict[fx.Node | None, kernels.Attention] = {}
    results: dict[fx.Node, fx.Node] = {}
    masks: kernels.Masks = {}

    def forward(node: fx.Node, args: Any) -> kernels.Attention:
        given = kernels.Operands(*args[:7])
        if pattern := args[8:]:
            return kernels.Flex(program, given, pattern)
        return _kernel_for(program, args, ir.notes(node).attention_backends)(program, given, masks)

    for node in program.nodes:
        if node.target is ir.attention:
            with program.before(node):
                ir.notes(program.origin).site = ir.notes(node).site
                forwards[node] = forward(node, node.args)
            results[node] = forwards[node].out
            ir.notes(results[node]).precision = ir.notes(node).precision
        elif node.target is ir.attention_backward:
            grad, _, *args = node.args
            with program.before(node):
                ir.notes(program.origin).site = ir.notes(node).site
                attention = forwards.get(ir.forward_of(node)) or forward(node, args)
                gradients = attention.backward(grad, *args[:3])
                for item in node.users:  # a `.grad` must have the layout of its tensor
                    results[item] = program.laid_out_like(gradients[item.args[1]], ir.val(item))  # type: ignore[index]
    for old, new in results.items():
        program.hand_over(old, new)
    for node in reversed(program.nodes):
        if node in results or node.target is ir.attention_backward:
            program.graph.erase_node(node)
    program.remove_dead_code()


def _kernel_for(program: Program, args: Any, allowed: list[SDPBackend]) -> type[kernels.Attention]:
    q, k, _, mask, dropout, causal, _, gqa = fx.map_arg(args, ir.val)
    if q.dtype not in ir.HALF_DTYPES and SDPBackend.MATH not in allowed:
        allowed = [*allowed, *ir.FP32_ATTENTION_BACKENDS]
    choice = functools.partial(kernels.backend_for, program, args)
    if gqa and not dropout and _needs_repeated_heads(choice, allowed):
        return kernels.Efficient
    backend = choice(allowed)
    changes = any(type(x.shape[2]) is not int for x in (q, k))
    is_cudnn = backend == SDPBackend.CUDNN_ATTENTION
    if is_cudnn and changes and not kernels.Cudnn.can_hide_keys(q, k, mask, causal):
        other = choice([*(each for each in allowed if each != backend), SDPBackend.MATH])
        backend = backend if other == SDPBackend.MATH else other
    return (_ON_CPU if q.is_cpu else _ON_CUDA).get(backend, kernels.ByMatmuls)


def _needs_repeated_heads(choice: Callable[..., SDPBackend], allowed: list[SDPBackend]) -> bool:
    efficient, by_matmuls = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
    if efficient not in allowed or choice([*allowed, by_matmuls]) != by_matmuls:
        return False
    return choice([efficient, by_matmuls], repeats_heads=True) == efficient
