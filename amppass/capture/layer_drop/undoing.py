"""Takes back what the graph does for a layer that plain PyTorch would have skipped.

1. Its buffers keep their values.
2. Its parameters get no gradient, so an optimizer leaves them and their state alone. Where
   gradients are summed over calls or ranks, that holds if all those of the layer are zero.
3. With the eager backend, whose draws are those of plain PyTorch, the generator is rewound.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.capture.layer_drop.survey import is_by_optimizer
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import Buffer, is_fake
from amppass.capture.replay import Effect
from amppass.ir import aten
from amppass.options import Options
from amppass.passes.analysis.gradient_flow import value_inputs

# Of each of these sets of layers, one must run.
_Need = frozenset[frozenset[int]]


def _needs(losses: set[fx.Node], layer_of: dict[fx.Node, int]) -> dict[fx.Node, _Need]:
    """When each value of the forward pass has a part in the loss.

    An encoder has none if all layers of its decoder are skipped.
    """
    needs: dict[fx.Node, _Need] = {}
    for node in sorted(ir.ancestors(*losses), reverse=True):
        of_users = {needs[user] for user in node.users if user in needs}
        ways = () if node in losses else itertools.product(*of_users)
        sets = {frozenset[int]().union(*each) for each in ways}
        sets |= {frozenset([layer_of[node]])} if node in layer_of else set()
        needs[node] = frozenset(x for x in sets if not any(other < x for other in sets))
    return needs


class Undoing(Rule):
    def __init__(self, parts: Parts, options: Options) -> None:
        super().__init__(parts)
        self._program, self._options = parts.context.program, options
        # By the id of a parameter: its `.grad` after the last backward pass, and that one's value.
        self._gradients: dict[int, tuple[Tensor, fx.Node]] = {}
        self._losses: set[fx.Node] = set()
        # For each parameter that an optimizer updates only if its layer runs: whether it does.
        self._flags: list[tuple[Tensor, fx.Node]] = []

    def note_backward(self, roots: list[Tensor]) -> None:
        self._losses.update(map(self._values.read, roots))
        for touched in list(self._tensors.touched.values()):
            if touched.grad and (grad := touched.tensor.grad) is not None and not grad.is_sparse:
                self._gradients[id(touched.tensor)] = grad, self._values.read(grad)

    def starts_empty(self, parameter: Tensor) -> bool:
        grad, _ = self._gradients.get(id(self._whole(parameter)), (None, None))
        return grad is None or is_fake(grad)

    def _whole(self, parameter: Tensor) -> Tensor:
        return self._tensors.wholes.get(id(parameter), parameter)

    def in_graph(self, layer_of: dict[fx.Node, int], flags: dict[int, fx.Node]) -> bool:
        """Layers go by the numbers of their branches. Returns whether it can be done."""
        needs, layers = _needs(self._losses, layer_of), collections.defaultdict(list)
        for buffer in self._values.inputs:
            if (need := needs.get(buffer.start)) and any(map(is_by_optimizer, buffer.writes)):
                layers[need].append(self._whole(buffer.real))
            self._gate(buffer, lambda write: flags.get(layer_of.get(write, 0)))
        for need, parameters in layers.items():
            choices = sorted(map(sorted, need))
            self._gate_update(parameters, [[flags[number] for number in each] for each in choices])
        draws = sorted(filter(ir.is_random, layer_of))
        if self._options.backend == "eager":
            for number, nodes in itertools.groupby(draws, layer_of.__getitem__):
                self._rewind(list(nodes), flags[number])
        operands = (ir.val(each) for node in draws for each in node.all_input_nodes)
        return not any(isinstance(each, torch.Generator) for each in operands)

    def _gate(self, buffer: Buffer, flag_for: Callable[[fx.Node], fx.Node | None]) -> None:
        """Each run of writes that have one flag is chosen by that."""
        program, before, writes = self._program, buffer.start, list[fx.Node]()
        for flag, run in itertools.groupby(buffer.writes, flag_for):
            writes += run
            if flag:
                with program.after(last := writes[-1]):
                    program.origin = last.meta
                    here = program.convert(flag, device=ir.val(last).device)
                    chosen = program.replace_uses(last, aten.where.self, here, last, before)
                writes.append(chosen)
                buffer.node = chosen if buffer.node is last else buffer.node
            before = writes[-1]
        buffer.writes = writes

    def _gate_update(self, parameters: list[Tensor], choices: list[list[fx.Node]]) -> None:
        found = [self._gradients[id(each)] for each in parameters if id(each) in self._gradients]
        lasting = [grad for grad, _ in found if not is_fake(grad)]
        # Zeros that are left in `.grad` get an update like any gradient.
        if not found or any(map(self._values.was_zeroed, lasting)):
            return
        options, program = self._options, self._program
        is_shared = options.process_group or program.groups
        is_summed = lasting or is_shared or options.accumulation_steps > 1
        choices = [[value for _, value in found]] if is_summed else choices
        either, both = (
            functools.partial(program.emit, op.default)
            for op in (aten.logical_or, aten.logical_and)
        )
        with program.after(max(map(max, choices))):
            if is_summed:
                choices = [[program.emit(aten.any.default, each) for each in choices[0]]]
            flag = functools.reduce(both, (functools.reduce(either, each) for each in choices))
        for parameter in parameters:
            self._flags.append((parameter, flag))
            for tensor in (parameter, *self._state_of(parameter)):
                if isinstance(tensor, Tensor) and (buffer := self._values.buffer_of(tensor)):
                    self._gate(buffer, lambda write: flag if is_by_optimizer(write) else None)

    def _tables_of(self, parameter: Tensor) -> Iterator[tuple[Any, dict[Any, Any]]]:
        tables = (vars(optimizer)["state"] for optimizer, _ in self._context.reachable.optimizers)
        return ((table, table[parameter]) for table in tables if parameter in table)

    def _state_of(self, parameter: Tensor) -> list[Any]:
        return _torch.pytree.tree_leaves([dict(own) for _, own in self._tables_of(parameter)])

    def _rewind(self, draws: list[fx.Node], flag: fx.Node) -> None:
        program = self._program
        results = _torch.pytree.tree_leaves(list(map(ir.val, draws)))
        for device in {each.device for each in results if isinstance(each, Tensor)}:
            with program.before(draws[0]):
                state = program.emit(ir.generator_state, flag, device)
            with program.after(draws[-1]):
                program.emit(ir.rewind_unless, flag, state, device)

    def in_effects(self) -> None:
        """Python's side of an update waits for the flag too, and `.grad` is left as None."""
        effects, flags = self._effects.effects, dict[Any, fx.Node]()
        for parameter, flag in self._flags:
            for table, own in self._tables_of(parameter):
                flags[id(own)] = flag
                # State that starts from constants may as well exist, which saves later traces.
                if not all(map(self._starts_from_a_constant, self._state_of(parameter))):
                    flags[id(table), id(parameter)] = flag
            if self.starts_empty(parameter) and ir.val(flag).is_cpu:
                flags[id(parameter), "grad"] = flag
        for index, effect in enumerate(effects):
            if effect.slot and (found := flags.get(effect.slot) or flags.get(effect.slot[0])):
                effects[index] = self._only_if(found, effect)

    def _starts_from_a_constant(self, value: Any) -> bool:
        buffer = self._values.buffer_of(value) if isinstance(value, Tensor) else None
        return buffer is not None and not value_inputs(buffer.start)

    def _only_if(self, flag: fx.Node, effect: Effect) -> Effect:
        answer, reads = self._templates.output(flag), self._templates.take_used_outputs()
        other = effect.instead or Effect(lambda: None, ())
        count = len(effect.args)

        def choose(has_run: Tensor, *args: Any) -> None:
            effect.function(*args[:count]) if has_run else other.function(*args[count:])

        args = answer, *effect.args, *other.args
        return dataclasses.replace(effect, function=choose, args=args, reads=effect.reads | reads)
