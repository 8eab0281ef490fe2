"""Compiles the body of each `call` by itself, and has the step's kernels reach it through an op.

A graph in Inductor's cache can hold no Python object, so an op knows its body by a key.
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
from amppass.ir.flex import flex_pattern

Lower = Callable[[ir.Body], _torch.Boxed]


@dataclasses.dataclass
class CompiledBody:
    key: str
    body: ir.Body
    run: _torch.Boxed


_compiled: weakref.WeakValueDictionary[str, CompiledBody] = weakref.WeakValueDictionary()


@torch.library.custom_op("amppass::call_compiled", mutates_args=())
def _call_compiled(key: str, operands: list[Tensor]) -> list[Tensor]:
    found = _compiled[key]
    return found.body.driver.run(found.run, operands)


_call_compiled.register_fake(lambda key, operands: ir.call(_compiled[key].body, *operands))


# Inductor takes no op that both writes its operands and returns a list.
_library = torch.library.Library("amppass", "FRAGMENT")
_library.define("call_in_place(str key, Tensor[] reads, Tensor(a!)[] writes) -> ()")


def _call_in_place(key: str, reads: list[Tensor], writes: list[Tensor]) -> None:
    found, taken = _compiled[key], set(map(_torch.storage_address, writes))
    # Inductor drops a copy, even if that is read while its source is overwritten.
    safe = (x.clone() if _torch.storage_address(x) in taken else x for x in reads)
    given, written = (safe, iter(writes)), found.body.written
    operands = [next(given[place in written]) for place in range(len(reads) + len(writes))]
    found.body.driver.run(found.run, operands)


_library.impl("call_in_place", _call_in_place, "CompositeExplicitAutograd")
torch.library.register_fake("amppass::call_in_place", lambda *_: None, lib=_library)


def compiled(body: ir.Body, lower: Lower, settings: str) -> CompiledBody:
    """`settings` tell one `lower` from another. It is known for as long as someone keeps it."""
    key = f"{settings} {body.key}"
    return _compiled.get(key) or _compiled.setdefault(key, CompiledBody(key, body, lower(body)))


def compile_bodies(program: Program, lower: Lower, settings: str) -> list[CompiledBody]:
    """Whoever runs the graph must keep the result."""
    used = []
    for node in program.find(ir.call):
        body, operands = ir.val(node.args[0]), list(node.args[1:])
        used.append(compiled(body, lower, settings))
        key = used[-1].key
        node.target, node.args = torch.ops.amppass.call_compiled.default, (key, operands)
        if writes := [operands[place] for place in sorted(body.written)]:
            reads = [each for place, each in enumerate(operands) if place not in body.written]
            node.target, node.args = torch.ops.amppass.call_in_place.default, (key, reads, writes)
    for node in program.find(flex_pattern):  # Inductor builds these bodies into its own kernel
        program.use_constant(node, ir.val(node))
        program.graph.erase_node(node)
    for holder in program.graph.find_nodes(op="get_attr"):
        if isinstance(ir.val(holder), ir.Body):
            program.graph.erase_node(holder)
    return used


def handing_through(given: Program, lower: Callable[[Program], _torch.Boxed]) -> _torch.Boxed:
    """Compiles a body without the outputs that are inputs, since Inductor would copy those."""
    body = given.copy()
    computed = [node for node in body.outputs if node.op != "placeholder"]
    places = [[*body.inputs, *computed].index(node) for node in body.outputs]
    body.return_only(computed)
    run = lower(body)

    def with_inputs(inputs: list[Any]) -> list[Any]:
        values = [*inputs, *run(inputs.copy())]
        return [values[place] for place in places]

    return with_inputs
