"""The operands of a node, by the names that its op's schema gives them."""

from __future__ import annotations

import functools
from typing import Any

from torch import fx

from amppass import _torch
from amppass.ir.nodes import is_view, packet
from amppass.ir.ops import aten


def ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


# Each element of the result is an element of the first argument.
REARRANGEMENTS = ops(
    "clone repeat flip roll index index_select gather take masked_select embedding _unsafe_index "
    "view_copy pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d"
)
# These read a tensor's memory as other numbers, or beyond the tensor's end.
_REINTERPRETATIONS = (aten.view.dtype, aten._neg_view.default, aten.as_strided.default)


def is_plain_view(node: fx.Node) -> bool:
    return is_view(node) and node.target not in _REINTERPRETATIONS


def under_views(node: fx.Node) -> fx.Node:
    while is_plain_view(node) or packet(node) is aten.clone:
        node = node.all_input_nodes[0]
    return node


@functools.cache
def written_names(op: _torch.OpOverload) -> list[str]:
    given = _torch.schema(op).arguments
    return [each.name for each in given if each.alias_info is not None and each.alias_info.is_write]


def arguments(node: fx.Node) -> dict[str, Any]:
    return _torch.by_name(node.target, node.args, node.kwargs)


def multiplicands(matmul: fx.Node) -> tuple[Any, ...]:
    """The two operands that a matmul multiplies, without what it adds."""
    return matmul.args[-2:]
