"""Makes sure that the ranks send the same parameters, where that depends on which they use.

A collective pairs values by their place, so two heads of one size would be mixed without a sign.

1. With `process_group`, the gradients that a rank makes decide what it sends. Under `fully_shard`,
   the readers of a weight also decide its dtype, and whether it is gathered again.
2. Each rank describes its choices in a few bits. They are summed over the ranks, together with the
   vote on the flag if there is one. With `process_group`, the input `origins` adds which tensors
   the names stand for, and what those held at first. Its second half describes the parameters that
   have just been replaced, and is zero on a rank that has none.
3. If they differ, an assertion fails on every rank, and holds back the writes like any other.
4. Left alone: `DistributedDataParallel`, where the wrapper alone decides what is sent.

    all_reduce(votes)      ->      votes, total = split(all_reduce(cat(votes, bits)))
                                   assert total % ranks == 0
"""

from __future__ import annotations

import collections
import re
import zlib
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten, collectives
from amppass.passes.analysis.shard_traffic import late_readers, narrowed_dtype, scatter_buckets

_BITS = 32
DEMAND = (
    "the ranks must use the same parameters in the same order, and start from equal weights. Seed "
    "them alike before you build the model, or wrap it in DistributedDataParallel, which copies "
    "the weights of rank 0 and has find_unused_parameters=True for ranks that use different ones"
)


def compare_exchanges(program: Program) -> None:
    by_group: dict[Any, list[Any]] = collections.defaultdict(list)
    for node in program.exchanges:
        if (choice := _choice(node)) and node.args[2] != 1:
            by_group[node.args[1:3]].append(choice)
    for members in scatter_buckets(program):
        if members[0].args[2] != 1:
            by_group[members[0].args[1:3]].append([ir.notes(node).place for node in members])
    for (group, _), choices in by_group.items():
        # The first bit counts the ranks that answer. Under the "fake" backend that is one alone.
        bits = bits_of(zlib.crc32(repr(choices).encode()) | 1)
        _require_equal(program, torch.tensor(bits, dtype=torch.float32), group)


def bits_of(digest: int) -> list[float]:
    return [float(digest >> place & 1) for place in range(_BITS)]


def _choice(node: fx.Node) -> Any:
    if node.target is ir.gather:
        return narrowed_dtype(node), bool(late_readers(node))
    # The number in `weight@2` depends on how often a rank has traced.
    return node.target is ir.average and re.sub(r"@\d+", "", ir.notes(node).averages)


def _require_equal(program: Program, bits: torch.Tensor, group: str) -> None:
    emit, sums = program.emit, program.find(collectives.all_reduce.default)
    vote: Any = next((n for n in sums if ir.notes(n).is_vote and n.args[2] == group), None)
    with program.before(vote) if vote else program.after(max(program.exchanges)):
        own = program.add_constant(bits.to(program.device))
        means = (node for node in program.find(ir.average) if node.args[1] == group)
        if names := [name for node in means if (name := ir.notes(node).averages)]:
            program.averaged = names
            origins = program.state_input("origins", torch.float32, 2 * _BITS)
            own = emit(aten.constant_pad_nd.default, own, [0, _BITS])
            own = emit(aten.abs.default, emit(aten.sub.Tensor, own, origins))
        count = len(ir.val(own))
        joined = emit(aten.cat.default, [vote.args[0], own]) if vote else own
        sent = emit(collectives.all_reduce.default, joined, "sum", group)
        ir.notes(sent).is_vote, total = True, emit(collectives.wait_tensor.default, sent)
        if vote:
            [wait] = vote.users
            wait.replace_all_uses_with(emit(aten.slice.Tensor, total, 0, 0, -count))
        theirs = emit(aten.slice.Tensor, total, 0, len(ir.val(total)) - count)
        theirs = emit(aten.reshape.default, theirs, [-1, _BITS])
        ranks = emit(aten.clamp_min.default, emit(aten.slice.Tensor, theirs, 1, 0, 1), 1)
        # Not against `own`, which Inductor may keep in the buffer that the sum overwrites.
        same = emit(aten.eq.Scalar, emit(aten.remainder.Tensor, theirs, ranks), 0)
        program.add(aten._assert_async.msg, (emit(aten.all.default, same), DEMAND), {}, None)
    for node in (wait, vote) if vote else ():
        program.graph.erase_node(node)
