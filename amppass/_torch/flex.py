"""The higher-order operators of `flex_attention`. Inductor makes a block-sparse kernel of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class FlexCall(NamedTuple):
    """Both functions take the `tables` after their usual arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    score_mod: Callable[..., Tensor]
    mask_mod: Callable[..., Tensor]
    tables: tuple[Tensor, ...]
    # The tensors of a `BlockMask`, in the order of its constructor. Without any, no block is empty.
    blocks: Sequence[Tensor | None]
    block_size: Sequence[int]
    scale: float
    kernel_options: Any

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result, and the statistics that `backward` needs."""
        op = torch.ops.higher_order.flex_attention
        out, logsumexp, _ = op(self.q, self.k, self.v, self.score_mod, *self._settings())
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> list[Tensor]:
        from torch._higher_order_ops.flex_attention import create_fw_bw_graph

        with torch.enable_grad():
            score = self.q.new_zeros((), requires_grad=True)
            place = [self.q.new_zeros((), dtype=torch.int32) for _ in range(4)]
            graphs = create_fw_bw_graph(self.score_mod, (score, *place), self.tables)  # type: ignore[arg-type]
        op, given = torch.ops.higher_order.flex_attention_backward, (grad, logsumexp * 0)
        return list(op(*self[:3], out, logsumexp, *given, *graphs, *self._settings())[:3])

    def _settings(self) -> tuple[Any, ...]:
        from torch.nn.attention import flex_attention as flex

        q, k = self.q, self.k
        options = flex._apply_kernel_options(q, k, self.v, True, self.kernel_options)
        if self.blocks:
            blocks = [None if each is None else _kept_contiguous(each) for each in self.blocks]
            parts: Any = (q.shape[2], k.shape[2]), *blocks, self.block_size, self.mask_mod
            mask = flex.BlockMask(*parts)
        else:
            mask = flex._create_empty_block_mask(q, k)
        layout = (*mask.as_tuple()[:-1], self.mask_mod)
        return layout, self.scale, options, self.tables, self.tables


def _kept_contiguous(blocks: Tensor) -> Tensor:
    """The kernel assumes this layout, and Inductor picks another for a mask that the step makes."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(blocks.contiguous().flatten(), [1]).view(blocks.shape)
