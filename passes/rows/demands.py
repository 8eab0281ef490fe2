"""What a packed graph needs from each batch. The pass and the probe both work from this."""

from __future__ import annotations

import collections
import enum
from typing import Any, NamedTuple

from torch import fx

from amppass import ir, symbols
from amppass.ir import Program
from amppass.ir.flops import flops_of
from amppass.ir.omission import BEFORE, BEHIND, MIDDLE
from amppass.passes.analysis.placements import row_count
from amppass.passes.analysis.row_ops import Form
from amppass.passes.analysis.row_slices import Sliced
from amppass.passes.rows.attention import Attention, has_packed_kernel
from amppass.passes.rows.liveness import Liveness, Work
from amppass.passes.rows.sets import ALL, RowSet, Sight, Spread, atom_of


class Layout(enum.Enum):
    """How an attention runs, which depends on what a batch's mask hides."""

    # It gets padded operands, since its mask is more than sequences and a window.
    PADDED = enum.auto()
    PACKED = enum.auto()
    # Some live query sees no key, as the last pad in front of a sequence does.
    PACKED_WITH_BLIND_ROWS = enum.auto()


class Packing(NamedTuple):
    """All that tells one packed graph of a trace from another."""

    # One for each of `Demands.attentions`.
    layouts: tuple[Layout, ...]
    # Each list has a multiple of so many rows.
    multiple: int


def root_of(rows: RowSet, total: Any) -> tuple[RowSet, Any]:
    """The set from whose list this one's is made, and the number of rows that it is taken from."""
    while isinstance(atom := atom_of(rows), Spread):
        rows, total = atom.base, atom.slice.count
    return rows, total


def rows_in(work: Work) -> Any:
    """The number of all rows, of which the op computes some."""
    how = work.how
    if isinstance(how, Form):
        return row_count(how.placement)
    return how.slice.count if isinstance(how, Sliced) else row_count(how.queries)


def differs_by_layer(liveness: Liveness) -> bool:
    """Whether the layers that an abridged graph leaves out would need lists of their own."""
    sides = collections.defaultdict(set)
    for node, work in liveness.work.items():
        if layer := ir.notes(node).layer:
            sight = work.how.sight if isinstance(work.how, Attention) else None
            sides[layer.stack, work.set, sight].add(layer.side)
    return any(MIDDLE in each and each != {BEFORE, MIDDLE, BEHIND} for each in sides.values())


class Demands:
    def __init__(self, program: Program, liveness: Liveness) -> None:
        work = liveness.work
        roots = dict(root_of(each.set, rows_in(each)) for each in work.values())
        # The sets that need a list, each with the number of rows that it is taken from.
        self.lists = {rows: total for rows, total in roots.items() if rows != ALL}
        # The attentions that a packed kernel could run, forward and backward, by what they see.
        self.attentions: dict[tuple[Sight, RowSet], list[fx.Node]] = {}
        derivatives = collections.defaultdict(list)
        for node in program.find(ir.attention_backward):
            derivatives[ir.forward_of(node)].append(node)
        for node, each in work.items():
            if node.target is ir.attention and isinstance(each.how, Attention):
                is_alike = all(x in work and work[x].set == each.set for x in derivatives[node])
                if is_alike and has_packed_kernel(program, node, each.how):
                    group = self.attentions.setdefault((each.how.sight, each.set), [])
                    group += [node, *derivatives[node]]
        heavy = filter(ir.is_heavy, program.nodes)
        flops = {node: (flops_of(node) or 0) * ir.layers_behind(program, node) for node in heavy}
        whole = sum(flops.values()) or 1
        # Of the FLOPs of all matmuls and convolutions, by a list and the rows that it stands for.
        self.shares: dict[tuple[RowSet, Any, Any], float] = collections.defaultdict(float)
        for node in flops.keys() & work.keys():
            total = rows_in(work[node])
            self.shares[(*root_of(work[node].set, total), total)] += flops[node] / whole

    def share_skipped(self, counts: dict[RowSet, int], sizes: symbols.SymbolValues) -> float:
        """In a call whose lists have so many rows."""
        return sum(
            share * (1 - counts.get(rows, int(root.xreplace(sizes))) / int(total.xreplace(sizes)))
            for (rows, root, total), share in self.shares.items()
        )
