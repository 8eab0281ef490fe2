"""Compiles the body of each `call` by itself, and has the step's kernels reach it through an op.

A graph in Inductor's cache can hold no Python object, so that op knows its body by a key.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.ir import Program
from amppass.ir.structure import structure_of


@dataclasses.dataclass
class CompiledBody:
    body: ir.Body
    run: _torch.Boxed


_compiled: weakref.WeakValueDictionary[str, CompiledBody] = weakref.WeakValueDictionary()


@torch.library.custom_op("amppass::call_compiled", mutates_args=())
def _call_compiled(key: str, operands: list[Tensor]) -> list[Tensor]:
    found = _compiled[key]
    return found.body.driver.run(found.run, operands)


_call_compiled.register_fake(lambda key, operands: _compiled[key].body(*operands))


def compile_bodies(
    program: Program, lower: Callable[[Program], _torch.Boxed], settings: str
) -> list[CompiledBody]:
    """`settings` tell one `lower` from another. Whoever runs the graph must keep the result."""
    used = []
    for node in program.find(ir.call):
        body, operands = ir.val(node.args[0]), list(node.args[1:])
        key = f"{settings} {body.driver!r} {structure_of(body.program)}"
        used.append(_compiled.get(key) or CompiledBody(body, _lowered(body.program, lower)))
        _compiled[key] = used[-1]
        node.target, node.args = torch.ops.amppass.call_compiled.default, (key, operands)
    for holder in program.graph.find_nodes(op="get_attr"):
        if isinstance(ir.val(holder), ir.Body):
            program.graph.erase_node(holder)
    return used


def _lowered(given: Program, lower: Callable[[Program], _torch.Boxed]) -> _torch.Boxed:
    """An output that is an input is handed through, since Inductor would copy it."""
    body = given.copy()
    computed = [node for node in body.outputs if node.op != "placeholder"]
    places = [[*body.inputs, *computed].index(node) for node in body.outputs]
    body.return_only(computed)
    run = lower(body)

    def with_inputs(inputs: list[Any]) -> list[Any]:
        values = [*inputs, *run(inputs.copy())]
        return [values[place] for place in places]

    return with_inputs
