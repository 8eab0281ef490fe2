"""Records `flex_attention` as ordinary attention, which the passes cast and Inductor compiles.

The mask is made whole. Without a `score_mod` the rest is one of torch's fused kernels, and with
one it is two matmuls around the modified scores.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amppass.capture.base import Rules
from amppass.capture.recording import TraceContext
from amppass.capture.state import Walker
from amppass.ir import aten

_MODULE = "torch.nn.attention.flex_attention"


class FlexAttention:
    def __init__(self, context: TraceContext, walker: Walker) -> None:
        self._context, self._walker = context, walker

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
        sizes = (*query.shape[:3], key.shape[2])
        places = [torch.arange(size, device=query.device) for size in sizes]
        mask = None if block_mask is None else self._mask(block_mask, places)
        if score_mod is None and not return_lse and return_aux is None:
            return F.scaled_dot_product_attention(
                query, key, value, mask, scale=scale, enable_gqa=enable_gqa
            )
        if enable_gqa:
            key, value = (x.repeat_interleave(sizes[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
        if score_mod is not None:
            scores = _for_each_score(score_mod, places, scores)
        scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
        is_empty = scores.isneginf().all(-1)
        finite = scores.masked_fill(is_empty[..., None], 0)
        out = (finite.softmax(-1) @ value).masked_fill(is_empty[..., None], 0)
        lse = finite.logsumexp(-1).masked_fill(is_empty, -math.inf)
        if return_aux is None:
            return (out, lse) if return_lse else out
        self._walker.reach_attribute(return_aux, None)
        return out, sys.modules[_MODULE].AuxOutput(
            lse if return_aux.lse else None,
            scores.detach().amax(-1) if return_aux.max_scores else None,
        )

    def _mask(self, block_mask: Any, places: list[Tensor]) -> Tensor:
        for name in ("mask_mod", "BLOCK_SIZE"):
            self._walker.reach_attribute(block_mask, name)
        if block_mask.mask_mod is not sys.modules[_MODULE].noop_mask:
            mask = _for_each_score(block_mask.mask_mod, places)
            return mask[tuple(slice(None if step else 1) for step in mask.stride())]
        rows, columns = (x // n for x, n in zip(places[2:], block_mask.BLOCK_SIZE, strict=True))
        return block_mask.to_dense().bool()[..., rows[:, None], columns]


def _for_each_score(function: Any, places: list[Tensor], *scores: Tensor) -> Tensor:
    """`function` takes a score, if there are any, and its batch, head, query and key."""
    for axis in reversed(range(len(places))):
        in_dims = (*[0] * len(scores), *(0 if i == axis else None for i in range(len(places))))
        function = torch.vmap(function, in_dims)
    with _Gathering():
        return function(*scores, *places)


class _Gathering(TorchFunctionMode):
    """Torch reads the value of a 0-d index, which has many under `vmap`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if type(args[1]) is tuple else (args[1],)
            if all(isinstance(each, (Tensor, int)) for each in index):
                return aten.index(table, [torch.as_tensor(i, device=table.device) for i in index])
        return func(*args, **(kwargs or {}))
