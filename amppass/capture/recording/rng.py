"""Random draws. When a checkpoint rewinds the generator, the graph reuses the forward's nodes."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any, NoReturn

import torch
from torch import fx

from amppass import _torch, ir
from amppass.capture.base import Rules, refuse
from amppass.ir import Program

_DROPOUT = ir.aten.native_dropout.default


@dataclasses.dataclass(frozen=True)
class _GeneratorState:
    """What the step gets in place of a generator's state."""

    device_type: str
    draws: int

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.__getitem__(name)

    def __getitem__(self, _: Any) -> NoReturn:
        refuse("The step reads the state of torch's random generator.", "Do that before the call.")


class Draws:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._drawn: dict[str, list[fx.Node]] = collections.defaultdict(list)
        self._position: dict[str, int] = collections.defaultdict(int)
        self._generators: dict[int, fx.Node] = {}

    def register(self, rules: Rules) -> None:
        """Replace the functions that save and restore the generators."""
        for module, kind in ((torch, "cpu"), (torch.random, "cpu"), (torch.cuda, "cuda")):
            rules.patches[module, "get_rng_state"] = functools.partial(self._get_state, kind)
            rules.patches[module, "set_rng_state"] = self._set_state

    def _get_state(self, device_type: str, *_: Any, **__: Any) -> _GeneratorState:
        return _GeneratorState(device_type, self._position[device_type])

    def _set_state(self, _: Any, new_state: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(new_state, _GeneratorState) or _torch.current_autograd_node() is None:
            refuse(
                "The step sets the state of torch's random generator.",
                "Do that before the call, or draw from a torch.Generator of your own.",
            )
        self._position[new_state.device_type] = new_state.draws

    def generator(self, generator: torch.Generator) -> fx.Node:
        key = _torch.generator_identity(generator)
        if key not in self._generators:
            self._generators[key] = self._program.add_constant(generator)
        return self._generators[key]

    def settle(self, node: fx.Node) -> Any:
        """The node itself, or the earlier one that made the draw that it repeats."""
        own_generator = any(
            isinstance(ir.val(arg), torch.Generator) for arg in node.all_input_nodes
        )
        if not ir.is_random(node) or own_generator:
            return node
        device_type = _first_tensor(node).device.type
        drawn, position = self._drawn[device_type], self._position[device_type]
        self._position[device_type] += 1
        if position == len(drawn):
            drawn.append(node)
            return node
        earlier = drawn[position]
        if (earlier.target, _first_tensor(earlier).shape) != (
            node.target,
            _first_tensor(node).shape,
        ):
            refuse(
                "A checkpointed function draws other random numbers when it is recomputed.",
                "Make it do the same in both passes.",
            )
        repeated = self._mask_again(node, earlier) if node.target is _DROPOUT else earlier
        self._program.graph.erase_node(node)
        return repeated

    def _mask_again(self, dropout: Any, earlier: fx.Node) -> tuple[fx.Node, fx.Node]:
        """CUDA's dropout draws and multiplies in one op. Only its mask needs to be held."""
        emit, (x, share, trains) = self._program.emit, dropout.args
        mask, gain = self._program.item(earlier, 1), 1 / (1 - share) if share < 1 else 0.0
        kept = emit(ir.aten.mul.Tensor, x, mask)
        return kept if trains is False else emit(ir.aten.mul.Tensor, kept, gain), mask


def _first_tensor(node: fx.Node) -> torch.Tensor:
    return _torch.pytree.tree_leaves(ir.val(node))[0]
