"""Records attention as one node each way, so that its kernel can be chosen after the casts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from amppass import _torch, ir

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


def traced_attention(
    tracer: Tracer,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    fix = tracer.numbers.fix
    args = (query, key, value, attn_mask, fix(dropout_p), bool(is_causal))
    if _has_fused_kernel(*args[:5]):
        return _Attention.apply(tracer, *args, fix(scale), enable_gqa)
    return func(*args, scale=fix(scale), enable_gqa=enable_gqa)


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """False where torch would use plain matmuls in any dtype. Those trace as they are."""
    fused = set(_torch.attention_backends()) - {SDPBackend.MATH, SDPBackend.OVERRIDEABLE}
    if (
        not fused
        or not q.ndim == k.ndim == v.ndim == 4
        or (mask is not None and mask.requires_grad)
    ):
        return False
    return q.device.type != "cpu" or (not dropout and q.shape[-1] == v.shape[-1])


def _record(tracer: Tracer, op: Any, *args: Any) -> Any:
    backends = _torch.attention_backends()
    with tracer.internal(op, args[:1]):
        nodes = [tracer.values.read(arg) if isinstance(arg, Tensor) else arg for arg in args]
        node = tracer.program.emit(op, *nodes)
        node.meta["attention_backends"] = backends
        return tracer.recorder.results(tracer.draws.settle(node))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tracer: Tracer, *args: Any) -> Tensor:
        out = _record(tracer, ir.attention, *args)
        ctx.save_for_backward(out, *args[:4])
        ctx.tracer, ctx.options = tracer, args[4:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = _record(ctx.tracer, ir.attention_backward, grad, *ctx.saved_tensors, *ctx.options)
        return None, *grads, *[None] * 5
