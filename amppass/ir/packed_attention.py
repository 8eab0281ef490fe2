"""Attention on sequences that lie one behind another, with no padding between them.

The operands are `[rows, heads, width]`. Sequence i has the rows from `offsets[i]` up to
`offsets[i + 1]`, and at most `longest` of them. A query sees its own row, `before` rows in front of
that and `after` rows behind it. Those are operands, so a batch never needs a graph of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amppass.ir.ops import aten

Three = tuple[Tensor, Tensor, Tensor]
_SEQUENCES = (
    "Tensor offsets, SymInt longest, SymInt before, SymInt after, float dropout_p, float? scale"
)
_library = torch.library.Library("amppass", "FRAGMENT")
_library.define(
    f"packed_attention(Tensor q, Tensor k, Tensor v, {_SEQUENCES}) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.define(
    "packed_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor logsumexp, Tensor seed, {_SEQUENCES}) -> (Tensor, Tensor, Tensor)"
)
packed_attention = torch.ops.amppass.packed_attention.default
packed_attention_backward = torch.ops.amppass.packed_attention_backward.default


@torch.library.register_fake(packed_attention, lib=_library)
def _empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Three:
    """The result, each query's log of its sum of weights, and the seed of the dropout."""
    rows, heads = q.shape[:2]
    sums = q.new_empty(heads, rows, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(rows, heads, v.shape[2]), sums, q.new_empty(2, dtype=torch.int64)


@torch.library.register_fake(packed_attention_backward, lib=_library)
def _empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Three:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _for_flash(*sequences: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    offsets, longest, before, after, dropout, scale = sequences
    left, right = (-1 if each >= longest else each for each in (before, after))
    options = {"scale": scale, "window_size_left": left, "window_size_right": right}
    return (offsets, offsets, longest, longest, dropout, after == 0), options


@torch.library.impl(_library, "packed_attention", "CUDA")
def _forward_on_cuda(q: Tensor, k: Tensor, v: Tensor, *sequences: Any) -> Three:
    args, options = _for_flash(*sequences)
    out, sums, seed, *_ = aten._flash_attention_forward(q, k, v, *args, False, **options)
    return out, sums, seed.view(torch.int64)  # Inductor knows little of uint64


@torch.library.impl(_library, "packed_attention_backward", "CUDA")
def _backward_on_cuda(*operands: Any) -> Three:
    (*tensors, seed), (args, options) = operands[:7], _for_flash(*operands[7:])
    state = seed.view(torch.uint64)
    return aten._flash_attention_backward(*tensors, *args, state, state.new_empty(()), **options)


def _each_sequence(like: Tensor, *sequences: Any) -> Iterator[tuple[slice, bool, dict[str, Any]]]:
    """Its rows, whether it is causal, and the other options of the CPU's kernel."""
    offsets, _, before, after, _, scale = sequences
    for start, end in itertools.pairwise(offsets.tolist()):
        length, mask = end - start, None
        if before < length - 1 or 0 < after < length - 1:
            is_seen = like.new_ones(length, length, dtype=torch.bool).triu(-before).tril(after)
            mask = like.new_zeros(length, length).masked_fill(~is_seen, -torch.inf)
        if length:
            yield slice(start, end), mask is None and not after, {"attn_mask": mask, "scale": scale}


def _as_batch(*tensors: Tensor) -> list[Tensor]:
    return [each.transpose(0, 1)[None] for each in tensors]


@torch.library.impl(_library, "packed_attention", "CPU")
def _forward_on_cpu(q: Tensor, k: Tensor, v: Tensor, *sequences: Any) -> Three:
    out, sums, seed = _empty_results(q, k, v)
    *operands, result = _as_batch(q, k, v, out)
    for rows, causal, options in _each_sequence(q, *sequences):
        result[:, :, rows], sums[None, :, rows] = aten._scaled_dot_product_flash_attention_for_cpu(
            *(each[:, :, rows] for each in operands), 0.0, causal, **options
        )
    return out, sums, seed.zero_()


@torch.library.impl(_library, "packed_attention_backward", "CPU")
def _backward_on_cpu(*operands: Any) -> Three:
    gradients = _empty_gradients(*operands)
    given, results = [*_as_batch(*operands[:5]), operands[5][None]], _as_batch(*gradients)
    for rows, causal, options in _each_sequence(operands[0], *operands[7:]):
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(each[:, :, rows] for each in given), 0.0, causal, **options
        )
        for result, part in zip(results, parts, strict=True):
            result[:, :, rows] = part
    return gradients
