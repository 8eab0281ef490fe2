"""The bytes that are alive while each kernel of a graph runs."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program
from amppass.passes.analysis.stored_values import Kernels, kernels_of
from amppass.symbols import SymbolValues

WEIGHTS, STATE, GRADIENTS, ACTIVATIONS = KINDS = (
    "weights",
    "optimizer state",
    "gradients",
    "activations",
)
_KINDS_OF_INPUTS = {
    "optimizer": STATE,
    "scales": STATE,
    "grad": GRADIENTS,
    "sum": GRADIENTS,
    "argument": ACTIVATIONS,
}
# By kind, the bytes at each moment.
Timeline = dict[str, list[int]]


class Block(NamedTuple):
    """The memory of one kernel."""

    kind: str
    # Of its result, and of what it needs only while it runs.
    size: int
    scratch: int = 0
    # It exists before and after the graph.
    is_resident: bool = False


class Launch(NamedTuple):
    key: Hashable
    block: Block
    reads: Sequence[Hashable]
    # A piece that is compiled by itself ends with it, and holds its operands up to here.
    ends_piece: bool = False


def timeline_of(launches: Sequence[Launch]) -> Timeline:
    last = {key: at for at, each in enumerate(launches) for key in (each.key, *each.reads)}
    count, start = len(launches), 0
    for end in (at for at, each in enumerate(launches) if each.ends_piece):
        piece = launches[start : end + 1]
        operands = {key for each in piece for key in each.reads} - {each.key for each in piece}
        last |= {key: max(last[key], end) for key in operands}
        start = end + 1
    changes = {kind: [0] * (count + 1) for kind in KINDS}
    for at, (key, block, *_) in enumerate(launches):
        start, end = (0, count) if block.is_resident else (at, last[key] + 1)
        for size, begins, ends in ((block.size, start, end), (block.scratch, at, at + 1)):
            changes[block.kind][begins] += size
            changes[block.kind][ends] -= size
    return {kind: list(itertools.accumulate(each[:-1])) for kind, each in changes.items()}


def peak_of(timeline: Timeline) -> int:
    return max(map(sum, zip(*timeline.values(), strict=True)))


def resident_in(timeline: Timeline) -> int:
    return sum(each[0] for each in timeline.values())


class Footprint:
    """The memory of a graph, for any sizes.

    `created` are the places of the outputs that are new optimizer state. They count as they will
    in the calls that follow.
    """

    def __init__(self, program: Program, fused: bool, created: Sequence[int] = ()) -> None:
        self.program, self.fused, outputs = program, fused, program.outputs
        self._created = {ir.base_of(outputs[index]) for index in created}

    @functools.cached_property
    def kernels(self) -> Kernels:
        return kernels_of(self.program, self.fused)

    def blocks(self, sizes: SymbolValues) -> dict[fx.Node, Block]:
        measure, blocks = _Measure(sizes, self.program.device), {}
        for node, kind in self._kinds.items():
            size, is_given = measure(ir.val(node)), node.op in ("placeholder", "get_attr")
            if node in self._created:  # op by op, the old state and the new exist side by side
                blocks[node] = Block(STATE, size, 0 if self.fused else size, is_resident=True)
            elif ir.is_write(node) or node.target is ir.collectives.wait_tensor.default:
                blocks[node] = Block(kind, 0)
            elif ir.notes(node).is_emulated:
                operands = measure(list(map(ir.val, node.all_input_nodes)))
                blocks[node] = Block(kind, size, 2 * (operands + size))
            elif node.target is ir.follow and not self.fused:
                blocks[node] = Block(kind, size, 2 * size)
            elif is_given or ir.dtype_of(node):
                blocks[node] = Block(kind, size, 0, is_given)
            else:  # its results get their memory from here on, each by itself
                blocks[node] = Block(kind, 0, size + self._inside(node))
        if self._created and not self.fused:
            extra = sum(blocks[node].size for node in self._created)
            blocks[self.program.output] = Block(STATE, 0, extra)
        return blocks

    def timeline(self, sizes: SymbolValues) -> Timeline:
        blocks = self.blocks(sizes)
        kernels = self.kernels.items()
        return timeline_of([Launch(n, blocks[n], x, ir.notes(n).ends_piece) for n, x in kernels])

    def _inside(self, node: Any) -> int:
        """What the body of a call holds."""
        if not (called := ir.body_of(node)):
            return 0
        body = Footprint(called.program, self.fused).timeline({})
        return peak_of(body) - resident_in(body)

    @functools.cached_property
    def _kinds(self) -> dict[fx.Node, str]:
        kinds: dict[fx.Node, str] = {}
        read_in = collections.defaultdict(set)
        for node, reads in self.kernels.items():
            for source in reads:
                read_in[source].add("update" if node.op == "output" else ir.notes(node).phase)
        shapes = {
            repr(sorted(map(str, ir.val(node).shape)))
            for node in self.program.inputs
            if ir.notes(node).role == "parameter"
        }
        for node, reads in self.kernels.items():
            said, shape = ir.notes(node), getattr(ir.val(node), "shape", None)
            is_like_a_weight = shape is not None and repr(sorted(map(str, shape))) in shapes
            if node.op == "placeholder":
                kinds[node] = _KINDS_OF_INPUTS.get(said.role or "", WEIGHTS)
            elif reads and all(kinds[each] == WEIGHTS for each in reads):
                kinds[node] = WEIGHTS
            elif not is_like_a_weight:
                kinds[node] = ACTIVATIONS
            elif any(kinds[each] == STATE for each in reads):
                kinds[node] = STATE
            else:
                is_gradient = said.phase != "forward" or "update" in read_in[node]
                kinds[node] = GRADIENTS if is_gradient else ACTIVATIONS
        return kinds


class _Measure:
    """The bytes of fake tensors. Equal calls share one, so they are counted by shape."""

    def __init__(self, sizes: SymbolValues, device: torch.device) -> None:
        self._sizes, self._device = sizes, device
        self._known: dict[Any, int] = {}

    def __call__(self, value: Any) -> int:
        tensors = (x for x in _torch.pytree.tree_leaves(value) if isinstance(x, torch.Tensor))
        here = (x for x in tensors if x.device == self._device)
        return sum(x.itemsize * math.prod(map(self._length, x.shape)) for x in here)

    def _length(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        expr = symbols.expression(size)
        if expr not in self._known:
            self._known[expr] = symbols.value_of(size, self._sizes)
        return self._known[expr]
