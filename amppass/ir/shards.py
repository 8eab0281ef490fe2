"""The ops that gather a sharded parameter and scatter its gradient, and their collectives.

Each stays one node until a pass puts it into a bucket. Run by itself, it sends its tensor alone.
Shards are cut as by `torch.chunk`, so the last ones may be short or empty.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amppass.ir.ops import aten, collectives


def chunk_length(length: int, ranks: int) -> int:
    return -(-length // ranks)


def shard_bounds(length: int, ranks: int, rank: int) -> tuple[int, int]:
    chunk = chunk_length(length, ranks)
    return min(rank * chunk, length), min((rank + 1) * chunk, length)


def padding_for(ndim: int, extra: int) -> list[int]:
    """For `constant_pad_nd`, at the end of the first dimension."""
    return [0, 0] * (ndim - 1) + [0, extra]


@torch.library.custom_op("amppass::gather", mutates_args=())
def _gather(shard: Tensor, group: str, ranks: int, dim: int, length: int) -> Tensor:
    rows = shard.movedim(dim, 0)
    extra = chunk_length(length, ranks) - len(rows)
    padded = aten.constant_pad_nd(rows, padding_for(rows.ndim, extra)).contiguous()
    whole = collectives.wait_tensor(collectives.all_gather_into_tensor(padded, ranks, group))
    return whole[:length].movedim(0, dim).contiguous()


@torch.library.custom_op("amppass::scatter_sum", mutates_args=())
def _scatter_sum(
    whole: Tensor, group: str, ranks: int, dim: int, rank: int, replicas: str, wire: torch.dtype
) -> Tensor:
    """This rank's shard of the sum, also over `replicas` if that names a group."""
    total = whole.to(wire)
    for name in filter(None, (group, replicas)):
        total = collectives.wait_tensor(collectives.all_reduce(total.contiguous(), "sum", name))
    start, end = shard_bounds(whole.shape[dim], ranks, rank)
    return total.narrow(dim, start, end - start).to(whole.dtype).contiguous()


def _resized(like: Tensor, dim: int, length: int) -> Tensor:
    return like.new_empty([length if d == dim else size for d, size in enumerate(like.shape)])


@_scatter_sum.register_fake
def _shard_shape(whole: Tensor, group: str, ranks: int, dim: int, rank: int, *_: Any) -> Tensor:
    start, end = shard_bounds(whole.shape[dim], ranks, rank)
    return _resized(whole, dim, end - start)


_gather.register_fake(lambda shard, group, ranks, dim, length: _resized(shard, dim, length))
gather, scatter_sum = torch.ops.amppass.gather.default, torch.ops.amppass.scatter_sum.default
