"""Turns the gathers and scatters of sharded parameters into collectives that overlap with compute.

1. The parameters of one `fully_shard` call travel together, in one collective for each dtype.
2. One that is larger than the average call, such as an embedding, travels alone. Packed, it would
   be copied, and would live as long as its neighbours. There are fewer of these than calls.
3. So ranks that use the same parameters have the same buckets, each in the order of the model.
4. The gathers of one call start when those of the call before it have arrived.
5. A bucket of gradients is sent when its last one is made, and is waited for when the next is sent.

    a = gather(s); b = gather(t)      ->      a, b = split(wait(all_gather(cat(s, t))))
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program, aten, collectives
from amppass.ir.shards import chunk_length, padding_for
from amppass.passes.analysis.shard_traffic import buckets_by_unit, ready_after, scatter_buckets


def bucket_gathers(program: Program) -> None:
    previous: fx.Node | None = None
    for buckets in buckets_by_unit(program, ir.gather):
        unit = list(itertools.chain(*buckets))
        first = min(unit)
        for node in sorted(_made_for(unit, first)):
            first.prepend(node)
        with program.before(first):
            starts = [_start_gather(program, members) for members in buckets]
            arrivals = [program.emit(collectives.wait_tensor.default, each) for each in starts]
            wholes = [_unpacked(program, *pair) for pair in zip(arrivals, buckets, strict=True)]
        for member, whole in zip(unit, itertools.chain(*wholes), strict=True):
            program.hand_over(member, whole)
            program.graph.erase_node(member)
        if previous and _can_move_up(
            early := sorted(_made_for(starts, previous) | {*starts}), starts
        ):
            for node in reversed(early):
                previous.append(node)
        previous = arrivals[-1]


def bucket_scatters(program: Program) -> None:
    buckets = scatter_buckets(program)
    # Autograd gets to them when their whole module is done, which for the root is at the very end.
    for node in reversed(list(itertools.chain(*buckets))):
        if ready_after(node) is not node:
            ready_after(node).append(node)
    under_way: list[fx.Node] = []
    for members in buckets:
        last = max(members)
        program.put_off([node for node in members if node is not last], until=last)
        with program.before(min(members), like=last):
            start = _start_scatter(program, members)
            arrival = program.emit(collectives.wait_tensor.default, start)
            shards = _shards(program, arrival, members)
        waiting = ir.descendants_before(under_way, start)
        if start.args[0] not in waiting and not any(map(ir.is_pinned, waiting)):
            program.put_off(under_way, until=arrival)
        under_way = [arrival]
        for member, shard in zip(members, shards, strict=True):
            member.replace_all_uses_with(shard)
            program.graph.erase_node(member)


def _joined(program: Program, parts: list[fx.Node], dim: int) -> fx.Node:
    return program.emit(aten.cat.default, parts, dim) if parts[1:] else parts[0]


def _made_for(nodes: list[fx.Node], point: fx.Node) -> set[fx.Node]:
    """What the nodes are computed from, as far as that comes after the point."""
    found = ir.ancestors(*nodes, stop=lambda node: node < point)
    return {node for node in found.difference(nodes) if node > point}


def _can_move_up(nodes: list[fx.Node], starts: list[fx.Node]) -> bool:
    """Not if the shards come from an update in the same step."""
    others = (node for node in nodes if node not in starts)
    return not any(ir.is_pinned(n) or ir.is_heavy(n) for n in others)


def _rows_first(program: Program, node: Any, dim: int, length: int) -> fx.Node:
    node = program.emit(aten.movedim.int, node, dim, 0) if dim else node
    if extra := length - len(ir.val(node)):
        node = program.emit(
            aten.constant_pad_nd.default, node, padding_for(ir.val(node).ndim, extra)
        )
    return node


def _from_rows(program: Program, flat: fx.Node, member: Any, rows: int) -> fx.Node:
    """The member's value, from so many rows with their padding."""
    emit, shape, dim = program.emit, list(ir.val(member).shape), member.args[3]
    length = shape.pop(dim)
    node = emit(aten.reshape.default, flat, [rows, *shape])
    node = emit(aten.slice.Tensor, node, 0, 0, length) if length < rows else node
    return emit(aten.contiguous.default, emit(aten.movedim.int, node, 0, dim)) if dim else node


def _row_size(member: Any) -> int:
    return math.prod(n for dim, n in enumerate(ir.val(member).shape) if dim != member.args[3])


def _start_gather(program: Program, members: list[Any]) -> fx.Node:
    _, group, ranks, *_ = members[0].args
    parts = []
    for shard, _, _, dim, length in (member.args for member in members):
        rows = _rows_first(program, shard, dim, chunk_length(length, ranks))
        parts.append(program.emit(aten.reshape.default, rows, [-1]))
    flat = _joined(program, parts, 0)
    return program.emit(collectives.all_gather_into_tensor.default, flat, ranks, group)


def _unpacked(program: Program, arrived: fx.Node, members: list[Any]) -> list[fx.Node]:
    ranks, start, wholes = members[0].args[2], 0, []
    by_rank = program.emit(aten.reshape.default, arrived, [ranks, -1])
    for member in members:
        rows = chunk_length(member.args[4], ranks)
        part = program.emit(
            aten.slice.Tensor, by_rank, 1, start, start := start + rows * _row_size(member)
        )
        part = program.emit(aten.contiguous.default, part) if members[1:] else part
        wholes.append(_from_rows(program, part, member, ranks * rows))
    return wholes


def _start_scatter(program: Program, members: list[Any]) -> fx.Node:
    emit, (_, group, ranks, *_, wire), parts = program.emit, members[0].args, []
    for whole, _, _, dim, *_ in (member.args for member in members):
        rows = _rows_first(
            program, whole, dim, ranks * chunk_length(ir.val(whole).shape[dim], ranks)
        )
        parts.append(emit(aten.reshape.default, program.convert(rows, dtype=wire), [ranks, -1]))
    flat = emit(aten.reshape.default, _joined(program, parts, 1), [-1])
    return emit(collectives.reduce_scatter_tensor.default, flat, "sum", ranks, group)


def _shards(program: Program, arrived: fx.Node, members: list[Any]) -> list[fx.Node]:
    emit, (_, _, ranks, _, _, replicas, _), start, shards = program.emit, members[0].args, 0, []
    if replicas:
        sent = emit(collectives.all_reduce.default, arrived, "sum", replicas)
        arrived = emit(collectives.wait_tensor.default, sent)
    for member in members:
        rows = chunk_length(ir.val(member.args[0]).shape[member.args[3]], ranks)
        part = emit(aten.slice.Tensor, arrived, 0, start, start := start + rows * _row_size(member))
        shards.append(
            program.convert(_from_rows(program, part, member, rows), dtype=ir.dtype_of(member))
        )
    return shards
