"""What the step computes from the weights after an update that is made outside the graph.

That work, such as an average of the weights, leaves the graph too. It becomes a function of its
own, which the runtime compiles and calls behind the last such update.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.capture.recording import Buffer, TraceContext, Values
from amppass.capture.replay.reconstruction import CallValues, Template, Templates, constant
from amppass.capture.replay.side_effects import Effect, Effects, When
from amppass.ir import aten


class Sequel:
    def __init__(
        self, context: TraceContext, values: Values, templates: Templates, effects: Effects
    ) -> None:
        self._program, self._values = context.program, values
        self._templates, self._effects = templates, effects
        # For each updated weight, the node that stands for its new value.
        self._updated: dict[fx.Node, Buffer] = {}
        # The number of effects up to the last update.
        self._place = 0

    def begin(self, weights: list[Tensor]) -> None:
        """The last effect has updated them."""
        self._place = len(self._effects.effects)
        for buffer in dict.fromkeys(self._values.alias(weight).buffer for weight in weights):
            if buffer.node not in self._updated or buffer.node.users:
                buffer.node = self._program.emit(aten.alias.default, buffer.node)
                self._updated[buffer.node] = buffer

    def forget_unread(self) -> None:
        """A stand-in for a new value is no write of the graph's."""
        for node, buffer in reversed(self._updated.items()):
            if buffer.node is node:
                buffer.node = node.all_input_nodes[0]

    def split_off(self) -> fx.Node | None:
        """Returns a node that cannot leave the graph, if there is one."""
        program = self._program
        if not self._updated:
            return None
        late = ir.descendants(program.graph, set(self._updated)) - {program.output}
        kept = [n for n in late if ir.is_random(n) or ir.is_foreign(n) or ir.is_collective(n)]
        nodes = sorted(late & ir.ancestors(program.output, *program.writes, *kept))
        results = {i: node for i, node in enumerate(program.outputs) if node in late}
        effects, unused = self._effects.effects, late.difference(nodes)
        last = {buffer: node for node, buffer in self._updated.items()}
        in_graph = [
            *(node for node, role in program.all_outputs if role.is_for_passes and node in late),
            *(results[i] for each in effects[: self._place] for i in each.reads & results.keys()),
            *(node for node in nodes if not _can_leave(node)),
            # Only the last of several updates can be seen.
            *(user for node in self._updated.keys() - last.values() for user in node.users),
        ]
        if in_graph := [node for node in in_graph if node not in unused]:
            return min((late & ir.ancestors(*in_graph)).difference(self._updated) or in_graph)
        if nodes:
            effects.insert(self._place, self._effect(nodes, results))
        self._remove(late, results)
        return None

    def _effect(self, nodes: list[fx.Node], results: dict[int, fx.Node]) -> Effect:
        inner = set(nodes) - self._updated.keys()
        for node in [node for node in nodes if node in self._updated]:
            self._write_before_update(node, inner)
        calls = [node for node in nodes if node in inner]
        operands = list(
            dict.fromkeys(x for n in calls for x in n.all_input_nodes if x not in inner)
        )
        operands += [node for node in results.values() if node not in inner]
        self._templates.take_used_outputs()
        buffers = {each.input: each for each in self._values.inputs} | self._updated
        planned = [self._operand(node, buffers.get(node), inner) for node in operands]

        def effect(is_applied: bool, reads: frozenset[int]) -> Effect:
            function = _function(operands, calls, list(results.values()), is_applied)
            given = constant((function, list(results))), lambda call: [p(call) for p in planned]
            return Effect(_run, (lambda call: call, *given), reads=reads)

        reads = self._templates.take_used_outputs()
        instead = effect(False, reads) if results else None
        return dataclasses.replace(effect(True, reads), when=When.APPLIED, instead=instead)

    def _write_before_update(self, updated: fx.Node, inner: set[fx.Node]) -> None:
        """A weight that is written on both sides of the update needs two writes."""
        target, before = self._updated[updated].input, updated.all_input_nodes[0]
        if target and before is not target and (later := _writes(target) & inner):
            proposal = self._effects.propose(before, target)
            first, last = ir.notes(proposal), ir.notes(later.pop().all_input_nodes[1])
            first.in_update, first.has_update = last.in_update, last.has_update
            self._program.write(target, proposal)

    def _operand(self, node: fx.Node, buffer: Buffer | None, inner: set[fx.Node]) -> Template:
        writes = _writes(node) if node.op == "placeholder" else set()
        # If the graph has written it, its old value is gone by then.
        if buffer and buffer.source and (not writes or writes & inner):
            return self._templates.source(buffer.source)
        is_tensor = isinstance(ir.val(node), Tensor)
        return self._templates.output(node) if is_tensor else self._templates.plan(ir.val(node))

    def _remove(self, late: set[fx.Node], results: dict[int, fx.Node]) -> None:
        program = self._program
        for index in results:
            with program.epilogue():
                program.set_output(index, program.scalar(False, torch.bool, program.device))
        for node in sorted(late, reverse=True):
            program.graph.erase_node(node)


def _can_leave(node: fx.Node) -> bool:
    is_atens = getattr(node.target, "namespace", "aten") == "aten"
    return node.target is ir.propose or (is_atens and not ir.is_random(node))


def _writes(target: fx.Node) -> set[fx.Node]:
    return {user for user in target.users if ir.is_write(user) and user.args[0] is target}


def _function(
    operands: list[fx.Node], calls: list[fx.Node], results: list[fx.Node], is_applied: bool
) -> Any:
    graph = fx.Graph()
    twins = {node: graph.placeholder(f"operand_{i}") for i, node in enumerate(operands)}
    for node in calls:
        if node.target is ir.propose:
            twins[node] = twins[node.all_input_nodes[0 if is_applied else -1]]
        elif is_applied or not ir.is_write(node):
            twins[node] = graph.node_copy(node, twins.__getitem__)
    # An operand may be the user's own tensor, which later calls change.
    graph.output([graph.call_function(aten.clone.default, (twins[node],)) for node in results])
    graph.eliminate_dead_code()
    return fx.GraphModule({}, graph).forward


def _run(call: CallValues, work: tuple[Any, list[int]], operands: list[Any]) -> None:
    function, places = work
    outputs = call.outputs = list(call.outputs)
    for place, result in zip(places, call.runtime.run_compiled(function, operands), strict=True):
        outputs[place] = result
