"""The FLOPs of matmuls, convolutions and attention, counted as `FlopCounterMode` counts them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx
from torch.utils import flop_counter

from amppass import _torch
from amppass.ir.nodes import CONVOLUTIONS, MATMULS, is_attention_kernel, packet, val
from amppass.ir.ops import grouped_mm, scaled_mm
from amppass.ir.packed_attention import packed_attention, packed_attention_backward
from amppass.ir.recurrent import rnn, rnn_backward
from amppass.symbols import typical


def flops_of(node: fx.Node) -> int | None:
    """None for a node of another kind."""
    if packet(node) in MATMULS:
        left, right = map(_shape, node.args[-2:])
        return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)
    if node.target in (grouped_mm, scaled_mm):  # the groups share out one of the three sizes
        left, right = map(_shape, node.args[:2])
        return 2 * left[-2] * left[-1] * right[-1]
    if packet(node) in CONVOLUTIONS:
        args, out = _torch.pytree.tree_map(_concrete, (fx.map_arg(node.args, val), val(node)))
        return flop_counter.flop_registry[packet(node)](*args, out_val=out)
    if node.target in (rnn, rnn_backward):  # each weight is used once for each token
        x, weights = map(_shape, node.args[-5:-3])
        return (2 if node.target is rnn else 4) * math.prod(x[:2]) * weights[0]
    if is_attention_kernel(node):
        return _attention_flops(node, is_backward="backward" in _torch.op_name(node.target))
    return None


def _attention_flops(node: fx.Node, is_backward: bool) -> int:
    query, key, value = map(_shape, node.args[is_backward : is_backward + 3])
    if node.target in (packed_attention, packed_attention_backward):
        # As if each row were a sequence, whose one query sees as many keys as the longest has.
        longest = typical(fx.map_arg(node.args[-5], val))
        query, key, value = (
            torch.Size([*query[:2], length, shape[2]])
            for length, shape in ((1, query), (longest, key), (longest, value))
        )
    # A shared head of keys is multiplied once for each of its heads of queries.
    key, value = (query[:-2] + shape[-2:] for shape in (key, value))
    if is_backward:
        return flop_counter.sdpa_backward_flop_count((*query[:-1], value[-1]), query, key, value)
    return flop_counter.sdpa_flop_count(query, key, value)


def _shape(node: Any) -> torch.Size:
    return _concrete(val(node))


def _concrete(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.Size(map(typical, value.shape))
    return typical(value) if isinstance(value, torch.SymInt) else value
