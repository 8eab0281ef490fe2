"""Describes a trace so that it can be compared with one that skips other layers."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any, NamedTuple

from torch import Tensor, fx

from amppass import ir
from amppass.capture.base import OpKey
from amppass.capture.parts import Parts
from amppass.capture.recording import Buffer

# The `branch` of an input, and of what reads the forward pass once that is over.
INPUT, AFTERWARDS = -1, -2


@dataclasses.dataclass
class Branch:
    """One on a value that no weight has a part in."""

    line: str
    answer: bool
    is_drawn: bool
    # It must take its true course: it lies in the backward pass, or in front of an opaque call.
    is_fixed: bool
    # How many answers the trace has assumed before it.
    assumed: int
    # The node in front of it. Then how many matmuls and the like follow, up to the next branch.
    start: fx.Node
    work: int = 0


class Call(NamedTuple):
    constants: str
    # None stands for a value that has no key.
    operands: list[OpKey | None]
    is_view: bool


class Parameter(NamedTuple):
    readers: frozenset[OpKey]
    is_updated: bool
    # Its gradient is None unless this call makes one.
    starts_empty: bool


@dataclasses.dataclass
class Survey:
    branches: list[Branch]
    # The plan has served this trace. Without a plan, nothing speaks against looking for one.
    is_sound: bool
    calls: dict[OpKey, Call] = dataclasses.field(default_factory=dict)
    # By path.
    parameters: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    # All else that the step does, which must not depend on the layers that it skips.
    rest: Any = None


class Keys:
    """Names the values of the forward pass while it is recorded."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._output = parts, parts.context.program.output
        self.of: dict[fx.Node, OpKey] = {}
        self._counts = collections.Counter[Any]()
        self._last: fx.Node | None = None
        self._inputs = 0

    def catch_up(self, branch: int) -> None:
        for buffer in self._parts.values.inputs[self._inputs :]:
            assert buffer.input and buffer.source
            self.of[buffer.input], self._inputs = OpKey(INPUT, buffer.source.path), self._inputs + 1
        node = self._last.next if self._last else next(iter(self._output.graph.nodes))
        while node is not self._output:
            is_value = node.op == "call_function" and isinstance(
                ir.val(node), (Tensor, tuple, list)
            )
            if is_value and ir.notes(node).phase == "forward":
                self._add(node, branch)
            node, self._last = node.next, node

    def pass_over_the_latest(self) -> None:
        self._last = self._output.prev

    def _add(self, node: fx.Node, branch: int) -> None:
        place = node.target, node.meta["stack_trace"], ir.module_of(node)
        self._counts[branch, place] += 1
        self.of[node] = OpKey(branch, place, self._counts[branch, place])

    def calls(self, own: set[fx.Node]) -> dict[OpKey, Call]:
        """Of the finished trace, short of our `own` nodes. What is written needs no stand-in."""
        written = {value for buffer in self._parts.values.inputs for value in buffer.writes}
        found = {}
        for node in self._output.graph.nodes:
            made = [x for x in node.all_input_nodes if x in self.of and x.op != "placeholder"]
            made = [x for x in made if x not in written]
            if node in own or node.op == "placeholder":
                continue
            if node in self.of:
                operands: list[Any] = []
                constants = fx.map_arg((node.args, node.kwargs), operands.append)
                known = list(map(self.of.get, operands))
                found[self.of[node]] = Call(repr(constants), known, ir.is_view(node))
            elif made and ir.notes(node).phase != "backward":
                place = node.target, node.meta["stack_trace"]
                self._counts[AFTERWARDS, place] += 1
                key = OpKey(AFTERWARDS, place, self._counts[AFTERWARDS, place])
                found[key] = Call("", list(map(self.of.get, made)), is_view=False)
        return found

    def readers(self, buffer: Buffer) -> frozenset[OpKey]:
        assert buffer.input
        return frozenset(self.of[user] for user in buffer.input.users if user in self.of)


def is_by_optimizer(write: fx.Node) -> bool:
    return ir.notes(write).in_optimizer or bool(ir.notes(write).view)


def rest_of(parts: Parts, keys: Keys) -> Any:
    """What the step does outside its forward pass, short of gradients and the optimizer's work."""
    context, (of_update, _) = parts.context, parts.effects.update_state()
    changed = {
        snapshot.source.path: len(snapshot.read())
        for key, snapshot in parts.walker.snapshots.items()
        if snapshot.assigned and key not in of_update
    }
    assigned = {
        slot: texts for slot, texts in context.assigned_literals.items() if slot[0] in changed
    }
    writes = {
        buffer.source.path: count
        for buffer in parts.values.inputs
        if buffer.source and buffer.source.name != "grad"
        if (count := sum(not (x in keys.of or is_by_optimizer(x)) for x in buffer.writes))
    }
    calls = sum(effect.slot is None for effect in parts.effects.effects)
    return changed, assigned, writes, calls, set(context.literals), list(parts.calls.listed)
