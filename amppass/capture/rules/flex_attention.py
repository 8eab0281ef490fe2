"""Records `flex_attention` as an attention that the passes cast and Inductor compiles.

On CUDA it keeps its blocks and its two functions, for torch's block-sparse kernel. Where there is
no such kernel the mask is made whole. Without a `score_mod` the rest is then ordinary attention,
and with one it is two matmuls around the modified scores.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amppass.capture.base import Rules
from amppass.capture.recording import TraceContext, Values
from amppass.capture.rules.attention import Attention
from amppass.capture.rules.flex_pattern import BLOCKS, ForOneScore, Patterns, has_kernel
from amppass.capture.state import Walker
from amppass.capture.symbolic import Numbers

_MODULE = "torch.nn.attention.flex_attention"


class FlexAttention:
    def __init__(
        self,
        context: TraceContext,
        walker: Walker,
        values: Values,
        numbers: Numbers,
        attention: Attention,
    ) -> None:
        self._context, self._walker = context, walker
        self._patterns = Patterns(context, values, numbers)
        self._numbers, self._attention = numbers, attention

    def register(self, rules: Rules) -> None:
        substitute = functools.partial(self._context.while_tracing, traced=self._attend)
        rules.substitutes[f"{_MODULE}.flex_attention"] = substitute
        if module := sys.modules.get(_MODULE):
            rules.patches[module, "flex_attention"] = lambda _, *a, **k: self._attend(*a, **k)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: Any = None,
        block_mask: Any = None,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        kernel_options: Any = None,
        *,
        return_aux: Any = None,
    ) -> Any:
        qkv = query, key, value
        for name in ("mask_mod", "BLOCK_SIZE", *BLOCKS) if block_mask else ():
            self._walker.reach_attribute(block_mask, name)
        mask_mod = block_mask and _mask_mod_of(block_mask)
        out = None
        if has_kernel(*qkv, block_mask, kernel_options) and (
            pattern := self._patterns.record(query, score_mod, mask_mod, block_mask, kernel_options)
        ):
            out = self._attention.attend(
                *qkv, None, 0.0, False, self._numbers.fix(scale), enable_gqa, *pattern
            )
        wants_statistics = return_lse or return_aux is not None
        if out is not None and not wants_statistics:
            return out
        # Beside the kernel, this is dead code unless the step uses the statistics.
        places = [torch.arange(n, device=query.device) for n in (*query.shape[:3], key.shape[2])]
        mask = mask_mod and _whole_mask(mask_mod, places)
        if score_mod is None and not wants_statistics:
            return F.scaled_dot_product_attention(*qkv, mask, scale=scale, enable_gqa=enable_gqa)
        if enable_gqa:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in qkv[1:])
        scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        if score_mod is not None:
            scores = _for_each_score(score_mod, places, scores)
        scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
        is_empty = scores.isneginf().all(-1)
        finite = scores.masked_fill(is_empty[..., None], 0)
        if out is None:
            out = (finite.softmax(-1) @ value).masked_fill(is_empty[..., None], 0)
        lse = finite.logsumexp(-1).masked_fill(is_empty, -math.inf)
        if return_aux is None:
            return (out, lse) if return_lse else out
        self._walker.reach_attribute(return_aux, None)
        return out, sys.modules[_MODULE].AuxOutput(
            lse if return_aux.lse else None,
            scores.detach().amax(-1) if return_aux.max_scores else None,
        )


def _mask_mod_of(block_mask: Any) -> Any:
    """A mask that was made from blocks has no function of its own."""
    if block_mask.mask_mod is not sys.modules[_MODULE].noop_mask:
        return block_mask.mask_mod
    table, (rows, columns) = block_mask.to_dense().bool(), block_mask.BLOCK_SIZE
    return lambda b, h, q, k: table[b % table.shape[0], h % table.shape[1], q // rows, k // columns]


def _whole_mask(mask_mod: Any, places: list[Tensor]) -> Tensor:
    mask = _for_each_score(mask_mod, places)
    return mask[tuple(slice(None if step else 1) for step in mask.stride())]


def _for_each_score(function: Any, places: list[Tensor], *scores: Tensor) -> Tensor:
    """`function` takes a score, if there are any, and its batch, head, query and key."""
    for axis in reversed(range(len(places))):
        in_dims = (*[0] * len(scores), *(0 if i == axis else None for i in range(len(places))))
        function = torch.vmap(function, in_dims)
    with ForOneScore():
        return function(*scores, *places)
