"""Draws from a `torch.Generator` of the user's, which Inductor's graphs cannot hold.

The generator's state goes through the graph as a tensor, and each draw is an opaque op from one
state to the next. So the draws are the ones that eager mode makes. The state is on the host, so a
CUDA graph is split at each of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program, aten


class _Hole(NamedTuple):
    """Where an argument goes that is only known at run time."""

    kind: str
    position: int


# Each call that `draw` can make, by its description, which is all that a cached graph holds.
_calls: dict[str, tuple[Any, Any]] = {}


@torch.library.custom_op("amppass::draw", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def draw(
    call: str, state: Tensor, like: Tensor, tensors: list[Tensor], sizes: list[int]
) -> tuple[Tensor, Tensor]:
    generator = torch.Generator(like.device).set_state(state.clone())
    given: dict[str, Any] = {"tensor": tensors, "size": sizes, "generator": [generator]}
    op, arguments = _calls[call]
    args, kwargs = _torch.pytree.tree_map_only(
        _Hole,
        lambda hole: given[hole.kind][hole.position],
        arguments,
        lambda x: isinstance(x, _Hole),
    )
    return op(*args, **kwargs).contiguous(), generator.get_state()


@draw.register_fake
def _draw_shapes(call: str, state: Tensor, like: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return like.new_empty(like.shape), torch.empty_like(state)


def thread_generator_states(program: Program) -> list[torch.Generator]:
    """Returns the generators whose states are now the graph's last inputs and last outputs."""
    generators = []
    for held in list(program.graph.find_nodes(op="get_attr")):
        generator = ir.val(held)
        if isinstance(generator, torch.Generator):
            with program.before(held):
                state = program.add_input(
                    "generator_state", program.fake_like(generator.get_state())
                )
            for node in sorted(held.users):
                state = _replace_draw(program, node, state)
            program.add_output(state)
            program.graph.erase_node(held)
            generators.append(generator)
    return generators


def _replace_draw(program: Program, node: fx.Node, state: fx.Node) -> fx.Node:
    given: dict[str, list[fx.Node]] = {"tensor": [], "size": [], "generator": []}

    def hole(arg: fx.Node) -> Any:
        kind = (
            "tensor"
            if ir.dtype_of(arg)
            else "size"
            if isinstance(ir.val(arg), torch.SymInt)
            else "generator"
        )
        given[kind].append(arg)
        return _Hole(kind, len(given[kind]) - 1)

    call = node.target, _torch.pytree.tree_map_only(fx.Node, hole, (node.args, dict(node.kwargs)))
    _calls[repr(call)], value = call, ir.val(node)
    with program.before(node):
        like = program.emit(
            aten.empty.memory_format, list(value.shape), dtype=value.dtype, device=value.device
        )
        drawn = program.emit(
            torch.ops.amppass.draw.default, repr(call), state, like, given["tensor"], given["size"]
        )
        node.replace_all_uses_with(program.item(drawn, 0))
        state = program.item(drawn, 1)
    program.graph.erase_node(node)
    return state


def with_generators(run: _torch.Boxed, generators: list[torch.Generator]) -> _torch.Boxed:
    def run_and_advance(inputs: list[Any]) -> Any:
        outputs = run([*inputs, *(generator.get_state() for generator in generators)])
        for generator, state in zip(generators, outputs[-len(generators) :], strict=True):
            generator.set_state(state)
        return outputs

    return run_and_advance if generators else run
