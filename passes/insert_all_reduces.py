"""Averages gradients over the ranks, in buckets that travel while the backward pass goes on.

1. Values marked `average` are gathered into flat buckets in the order in which they arise. A bucket
   is sent as soon as it is full. The first is small, so that the exchange starts early.
2. Whatever needs an average is put off, and so is the wait for its bucket, until the end of the
   graph or until another backward pass needs it.

    a = average(g); b = average(h)      ->      a, b = split(wait(all_reduce(cat(g, h) / ranks)))
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program, aten

FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20


@dataclasses.dataclass
class _Bucket:
    members: list[fx.Node] = dataclasses.field(default_factory=list)
    size: int = 0
    sent: fx.Node | None = None


def insert_all_reduces(program: Program) -> None:
    _Schedule(program).run()


class _Schedule:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._buckets: list[_Bucket] = []
        self._filling: dict[Any, _Bucket] = {}
        # In their order: the marked values that are under way, and the nodes that wait for them.
        self._blocked: dict[fx.Node, None] = {}

    def run(self) -> None:
        for node in self._program.nodes:
            is_blocked = any(arg in self._blocked for arg in node.all_input_nodes)
            cannot_wait = (
                node.target in (ir.average, ir.gradient)
                or ir.is_random(node)
                or ir.is_collective(node)
            )
            if node.op == "output" or ir.is_write(node) or (is_blocked and cannot_wait):
                self._receive(node)
            elif is_blocked:
                self._blocked[node] = None
            if node.target is ir.average:
                self._add(node)

    def _add(self, node: fx.Node) -> None:
        value = ir.val(node)
        kind = (node.args[1], value.dtype, value.device)
        if kind not in self._filling:
            self._filling[kind] = _Bucket()
            self._buckets.append(self._filling[kind])
        bucket = self._filling[kind]
        bucket.members.append(node)
        bucket.size += value.numel() * value.element_size()
        self._blocked[node] = None
        if bucket.size >= (FIRST_BUCKET_BYTES if bucket is self._buckets[0] else BUCKET_BYTES):
            self._send(self._filling.pop(kind))

    def _send(self, bucket: _Bucket) -> None:
        program, last = self._program, bucket.members[-1]
        _, group, ranks = last.args
        with program.before(last):
            parts = [program.emit(aten.reshape.default, m.args[0], [-1]) for m in bucket.members]
            # Divided first, so that a sum of finite gradients stays finite.
            share = program.emit(aten.div.Tensor, program.emit(aten.cat.default, parts), ranks)
            bucket.sent = program.emit(ir.collectives.all_reduce.default, share, "sum", group)

    def _receive(self, here: fx.Node) -> None:
        program = self._program
        for bucket in self._filling.values():
            self._send(bucket)
        for bucket in self._buckets:
            with program.before(here, like=bucket.sent):
                flat, start = program.emit(ir.collectives.wait_tensor.default, bucket.sent), 0
                for member in bucket.members:
                    value = ir.val(member)
                    part = program.emit(aten.slice.Tensor, flat, 0, start, start + value.numel())
                    part = program.emit(aten.reshape.default, part, list(value.shape))
                    # A copy, so that it keeps its layout and does not hold on to the bucket.
                    like = program.emit(aten.empty_like.default, member.args[0])
                    member.replace_all_uses_with(program.emit(aten.copy.default, like, part))
                    program.graph.erase_node(member)
                    del self._blocked[member]
                    start += value.numel()
        for node in self._blocked:
            here.prepend(node)
        self._buckets, self._filling, self._blocked = [], {}, {}
