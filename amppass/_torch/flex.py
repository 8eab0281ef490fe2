"""The higher-order operators of `flex_attention`. Inductor makes a block-sparse kernel of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**20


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
        results = [op(*part[:4], *part._settings()) for _, part in self._parts()]
        return _joined([each[0] for each in results], self.q), _joined(
            [each[1] for each in results]
        )

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> list[Tensor]:
        from torch._higher_order_ops.flex_attention import create_fw_bw_graph

        parts = self._parts()
        first = parts[0][1]
        with torch.enable_grad():
            score = self.q.new_zeros((), requires_grad=True)
            place = [self.q.new_zeros((), dtype=torch.int32) for _ in range(4)]
            graphs = create_fw_bw_graph(first.score_mod, (score, *place), first.tables)  # type: ignore[arg-type]
        op = torch.ops.higher_order.flex_attention_backward
        given = out, logsumexp, grad, torch.zeros_like(logsumexp)
        if first is self:
            return list(op(*self[:3], *given, *graphs, *self._settings())[:3])
        of_q, sums = [], [torch.zeros_like(x, dtype=_wide(x)) for x in (self.k, self.v)]
        for rows, part in parts:
            found = op(*part[:3], *(x[:, :, rows] for x in given), *graphs, *part._settings())
            of_q.append(found[0])
            for total, term in zip(sums, found[1:3], strict=True):
                total.add_(term)
        return [_joined(of_q, self.q), *(total.to(self.q.dtype) for total in sums)]

    def _parts(self) -> list[tuple[slice, FlexCall]]:
        """Outside Inductor, torch holds every score several times. So it gets them in parts."""
        q, keys = self.q, self.k.shape[2]
        if type(q) is not Tensor:
            return [(slice(None), self)]
        count = max(1, max(q.numel() // 2, _SCORES_AT_ONCE) // max(1, len(q) * q.shape[1] * keys))
        if count >= q.shape[2]:
            return [(slice(None), self)]

        def score_mod(score: Tensor, b: Tensor, h: Tensor, row: Tensor, *rest: Tensor) -> Tensor:
            return self.score_mod(score, b, h, row + rest[-1], *rest[:-1])

        def mask_mod(b: Tensor, h: Tensor, row: Tensor, *rest: Tensor) -> Tensor:
            return self.mask_mod(b, h, row + rest[-1], *rest[:-1])

        shifted, parts = self._replace(score_mod=score_mod, mask_mod=mask_mod, blocks=()), []
        for start in range(0, q.shape[2], count):
            rows, tables = (
                slice(start, start + count),
                (*self.tables, q.new_full((), start, dtype=torch.int32)),
            )
            parts.append((rows, shifted._replace(q=q[:, :, rows], tables=tables)))
        return parts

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


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _joined(rows: list[Tensor], like: Tensor | None = None) -> Tensor:
    """In the layout of `like`, which torch's kernel gives its results too."""
    if len(rows) == 1:
        return rows[0]
    whole = torch.cat(rows, 2)
    order = (whole if like is None else like).dim_order()
    laid_out = torch.empty_permuted(whole.shape, order, dtype=whole.dtype, device=whole.device)
    return laid_out.copy_(whole)


def _kept_contiguous(blocks: Tensor) -> Tensor:
    """The kernel assumes this layout, and Inductor picks another for a mask that the step makes."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(blocks.contiguous().flatten(), [1]).view(blocks.shape)
