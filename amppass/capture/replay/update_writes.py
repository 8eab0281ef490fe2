"""Which of a step's writes belong to the update, so that a window makes them once.

Each write is judged by what it is made from and where it is made. The first rule that fits decides.

1. The update: an optimizer makes it, or it is made from a gradient.
2. The update: it changes a trained parameter after the backward pass, outside any module's forward.
3. Every call: it is made from the batch, or inside a module's forward on the way to the loss.
4. The update: it follows the model. It averages or copies weights or buffers element by element,
   or it is computed from the weights alone after the last backward pass.
5. The update: it changes a trained parameter, or a tensor that the update writes too.
6. The update: it is the count that an average or an optimizer keeps of its updates.
7. Every call: all else, such as a tally.

A tensor's proposal is marked `has_update` if any of its writes is the update's, and `in_update` if
all are. Where they are of both kinds, each run of one kind ends in a further proposal, which is
marked `partial` and falls back to the value before that run.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from torch import fx

from amppass import ir, symbols
from amppass.capture.recording import Buffer
from amppass.ir import aten
from amppass.passes.analysis.gradient_flow import final_gradients, mixes, value_inputs


@dataclasses.dataclass(eq=False)
class _Changed:
    """A tensor that the step writes or assigns."""

    # The value that it starts from, if it has one, and each that it is given.
    start: fx.Node | None
    values: list[fx.Node]
    proposal: fx.Node


def mark_update(program: ir.Program, inputs: list[Buffer]) -> set[Any]:
    """Return the methods that keep an average, as the note `keeper` identifies them."""
    gradients = final_gradients(program)
    if not gradients:
        return set()
    writes = {buffer.input: buffer.writes for buffer in inputs if buffer.is_written}
    targets = {write.args[1]: write.all_input_nodes[0] for write in program.writes}
    changed = []
    for proposal in program.find(ir.propose):
        new, old = proposal.all_input_nodes[0], proposal.all_input_nodes[-1]
        if proposal in targets:
            changed.append(_Changed(targets[proposal], writes[targets[proposal]], proposal))
        else:
            changed.append(_Changed(old if old.op == "placeholder" else None, [new], proposal))
    for node in program.outputs:
        if ir.notes(node).state and node.target is not ir.propose:  # it is created
            changed.append(_Changed(None, node.all_input_nodes, node))
    differentiated = (buffer.input for buffer in inputs if buffer.real.requires_grad)
    trained = {node for node in differentiated if node and ir.notes(node).role != "state"}
    classifier = _Classifier(program, changed, gradients, trained)
    for each in changed:
        kinds = [value in classifier.update for value in each.values]
        notes = ir.notes(each.proposal)
        notes.in_update, notes.has_update = all(kinds), any(kinds)
        if any(kinds) and not all(kinds):
            _mark_runs(program, each, classifier.update)
    return classifier.keepers


def _mark_runs(program: ir.Program, tensor: _Changed, update: set[fx.Node]) -> None:
    before = tensor.start
    for in_update, run in itertools.groupby(tensor.values, key=update.__contains__):
        *_, last = run
        with program.after(last):
            before = program.replace_uses(last, ir.propose, last, before)
        notes = ir.notes(before)
        notes.partial, notes.in_update, notes.phase = True, in_update, "update"


class _Classifier:
    def __init__(
        self,
        program: ir.Program,
        changed: list[_Changed],
        gradients: set[fx.Node],
        trained: set[fx.Node],
    ) -> None:
        self._gradients, self._trained = gradients, trained
        self._program, self._changed, self._last_gradient = program, changed, max(gradients)
        self._tensors = {value: each for each in changed for value in each.values}
        self._tensors |= {each.start: each for each in changed if each.start}
        # The step may be a module's forward itself.
        seeds = (node for node in program.find(ir.seed) if not ir.notes(node).derivative)
        self._around = {name for node in seeds for name in node.meta["nn_module_stack"]}
        self._for_loss = ir.ancestors(*gradients)
        # What the loss reads itself, and not by way of a tensor that the step has written.
        self._read = ir.ancestors(*gradients, stop=self._tensors.__contains__)
        starts = gradients | {node for node in program.nodes if ir.notes(node).in_optimizer}
        self._after = ir.descendants(program.graph, starts)
        batch = set(filter(self._is_batch, program.nodes))
        from_batch = self._made_from(batch, lambda _: False)
        # A forward pass after the update reads the new weights, and still runs on every call.
        from_gradient = self._made_from(starts, lambda node: not self._is_parameter(node))
        self.update = {value for value in self._values() if value in from_gradient}
        self._forward = {
            value
            for value in set(self._values()) - self.update
            if self._in_forward(value) or (value in from_batch and not self._is_late(value))
        }
        self._sources = {value: self._walk(value) for value in self._open()}
        averages = self._find_followers()
        # The methods that keep an average.
        self.keepers = {ir.notes(value).keeper for value in averages} - {None}
        for each in changed:
            if each.start in trained or not self.update.isdisjoint(each.values):
                self.update.update(set(each.values) - self._forward)
        self._find_counts()

    def _values(self) -> list[fx.Node]:
        return sorted({value for each in self._changed for value in each.values})

    def _open(self) -> list[fx.Node]:
        return [v for v in self._values() if v not in self.update and v not in self._forward]

    def _made_from(self, starts: set[fx.Node], through: Callable[[fx.Node], bool]) -> set[fx.Node]:
        """What depends on these. A written tensor ends the trail, unless `through` accepts it."""
        found, carried = set(starts), set[fx.Node]()
        for node in self._program.nodes:
            if not carried.isdisjoint(value_inputs(node)):
                found.add(node)
            if node in found and (through(node) or node not in self._tensors):
                carried.add(node)
        return found

    def _is_parameter(self, node: fx.Node) -> bool:
        start = self._tensors[node].start if node in self._tensors else node
        return start is not None and ir.notes(start).role == "parameter"

    def _is_batch(self, node: fx.Node) -> bool:
        if node.op != "placeholder":
            return ir.is_random(node) and node in self._read
        role = None if node in self._tensors else ir.notes(node).role
        if role == "argument":  # a single number may be the rate of an average
            return node in self._read or symbols.hint(ir.val(node).numel()) > 1
        return role == "state" and node in self._read

    def _in_module(self, node: fx.Node) -> bool:
        return not self._around.issuperset(node.meta["nn_module_stack"])

    def _in_forward(self, node: fx.Node) -> bool:
        return self._in_module(node) and node < self._last_gradient and node not in self._after

    def _is_late(self, value: fx.Node) -> bool:
        """It changes a parameter after the backward pass, and not in another forward."""
        is_after = value > self._last_gradient and not self._in_module(value)
        return is_after and self._tensors[value].start in self._trained

    def _walk(self, value: fx.Node) -> tuple[set[fx.Node], bool]:
        """The tensors that a value is made from, and whether it mixes their elements."""

        def is_source(node: fx.Node) -> bool:
            return node is not value and (node in self._tensors or bool(ir.notes(node).role))

        past = ir.ancestors(value, stop=lambda node: is_source(node) or not value_inputs(node))
        sources = set(filter(is_source, past))
        return sources, any(map(mixes, past - sources))

    def _find_followers(self) -> set[fx.Node]:
        found: set[fx.Node] = set()
        while fresh := {value for value in self._open() if self._follows(value, bool(found))}:
            found |= fresh
            self.update |= fresh
        return found

    def _follows(self, value: fx.Node, has_company: bool) -> bool:
        own, (sources, mixes) = self._tensors[value], self._sources[value]
        others = [node for node in sources if self._tensors.get(node) is not own]
        if any(map(self._is_weight, others)):
            return not mixes or (value > self._last_gradient and not self._in_module(value))
        if mixes or not any(map(self._is_statistic, others)) or self._is_tally(value):
            return False
        # A plain copy of a buffer is a part of an average only if there is one.
        return has_company or len(others) < len(sources) or value is not own.values[0]

    def _is_weight(self, node: fx.Node) -> bool:
        tensor = self._tensors.get(node)
        if tensor and not self.update.isdisjoint(tensor.values):
            return True
        return self._is_parameter(node)

    def _is_statistic(self, node: fx.Node) -> bool:
        """A buffer that nothing but the forward changes, or a tensor that serves as one."""
        tensor = self._tensors.get(node)
        if tensor is None or tensor.start is None:
            return ir.notes(node).role == "buffer"
        if ir.notes(tensor.start).role == "buffer" and self._in_forward(tensor.values[0]):
            return True
        return tensor.start in self._for_loss and tensor.values[0] in self._forward

    def _is_tally(self, value: fx.Node) -> bool:
        """It adds to its old value, of which it forgets nothing."""
        own = self._tensors[value]
        if ir.packet(value) not in (aten.add, aten.sub) or value.args[0] is not own.start:
            return False
        return not any(own.start in ir.ancestors(arg) for arg in value.all_input_nodes[1:])

    def _find_counts(self) -> None:
        """A count steers the update and not the loss, or lies in a method that keeps an average."""
        last = max(self.update, default=self._last_gradient)
        late = [node for node, _ in self._program.assumptions if node > self._last_gradient]
        ends = self._forward | self._gradients
        in_reach = ir.ancestors(*self.update, stop=ends.__contains__)
        steering = in_reach | ir.ancestors(*(node for node in late if node < last))
        # An average that is kept every so many updates makes no write on the others.
        deciding = ir.ancestors(*late)
        for_loss = ir.ancestors(*self._gradients, stop=self.update.__contains__)
        for each in self._changed:
            held = {each.start, *each.values}
            if not all(value in self._sources for value in each.values):
                continue
            keepers = {ir.notes(value).keeper for value in each.values}
            stands_alone = all(self._sources[value][0] <= held for value in each.values)
            steers = held & steering or (None not in keepers and held & deciding)
            if keepers <= self.keepers or (stands_alone and steers and not held & for_loss):
                self.update.update(each.values)
