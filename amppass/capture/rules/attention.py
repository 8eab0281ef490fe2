"""Records attention as one node each way, so that its kernel can be chosen after the casts."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from amppass import _torch, ir
from amppass.capture.base import Rules
from amppass.capture.parts import Rule

_MIXABLE = {torch.float32, *ir.HALF_DTYPES}


class Attention(Rule):
    def register(self, rules: Rules) -> None:
        rules.functions[F.scaled_dot_product_attention] = self._call

    def _call(
        self,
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
        fix = self._numbers.fix
        if (dtypes := {query.dtype, key.dtype, value.dtype}) <= _MIXABLE and len(dtypes) > 1:
            # A step that was written for autocast may mix them, as PEFT does on a quantized base.
            query, key, value = query.float(), key.float(), value.float()
            if attn_mask is not None and attn_mask.dtype in _MIXABLE:
                attn_mask = attn_mask.float()
        args = (query, key, value, attn_mask, fix(dropout_p), bool(is_causal))
        if _has_fused_kernel(*args[:5]):
            return self.attend(*args, fix(scale), enable_gqa)
        return func(*args, scale=fix(scale), enable_gqa=enable_gqa)

    def attend(self, *args: Any) -> Tensor:
        """Takes the operands of `ir.attention`."""
        return _Attention.apply(self, *args)

    def record(self, op: Any, *args: Any) -> Any:
        backends = _torch.attention_backends()
        with self._context.internal(op, args[:1]):
            nodes = [self._values.read(arg) if isinstance(arg, Tensor) else arg for arg in args]
            node = self._context.program.emit(op, *nodes)
            ir.notes(node).attention_backends = backends
            return self._recorder.results(self._parts.draws.settle(node))


def _has_fused_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """False where torch would use plain matmuls in any dtype. Those trace as they are."""
    fused = set(_torch.attention_backends()) - {SDPBackend.MATH, SDPBackend.OVERRIDEABLE}
    trains_mask = mask is not None and mask.requires_grad
    if any(map(_torch.wrappers.is_compound, (q, k, v, mask))):  # its class has the first say
        return False
    if not fused or not q.ndim == k.ndim == v.ndim == 4 or trains_mask:
        return False
    return q.device.type != "cpu" or (not dropout and q.shape[-1] == v.shape[-1])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Attention, *args: Any) -> Tensor:
        out = rule.record(ir.attention, *args)
        ctx.save_for_backward(out, *args[:4])
        ctx.rule, ctx.options = rule, args[4:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.rule.record(ir.attention_backward, grad, *ctx.saved_tensors, *ctx.options)
        return None, *grads, *[None] * (1 + len(ctx.options))
