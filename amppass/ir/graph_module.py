"""The `GraphModule` that users get, which can be saved and loaded."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch
from amppass.ir.program import Program


class StepGraph(fx.GraphModule):
    """FX pickles a graph as source, and traces that on loading. This would freeze each random draw
    that takes no tensor. So the nodes are saved as they are, without their fake values.
    """

    @classmethod
    def of(cls, program: Program) -> StepGraph:
        shown = program.copy()
        shown.drop_held_outputs()
        module = cls(shown.constants, shown.graph, "TrainStep")
        module.meta.update(signature=shown.signature, reports=shown.signature.reports)
        return module

    def __reduce__(self) -> Any:
        attributes = map(str, (node.target for node in self.graph.find_nodes(op="get_attr")))
        constants = {name: operator.attrgetter(name)(self) for name in attributes}
        return load_graph, (list(map(_saved, self.graph.nodes)), constants, self.meta)


class _Reference(NamedTuple):
    """Stands for a node, an operator or a memory format, which `torch.save` cannot hold."""

    is_node: bool
    name: str


def _reference(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return _Reference(True, value.name)
    name = _torch.path_in_torch(value)
    return _Reference(False, name) if name else value


def _saved(node: fx.Node) -> Any:
    call = _torch.pytree.tree_map(_reference, (node.target, node.args, dict(node.kwargs)))
    plain = {key: x for key, x in node.meta.items() if isinstance(x, (str, int, float))}
    return node.op, node.name, call, plain


def load_graph(saved: list[Any], constants: dict[str, Any], meta: dict[str, Any]) -> StepGraph:
    """Saved files name this function, so it must stay where it is."""
    graph, nodes = fx.Graph(), dict[str, fx.Node]()

    def resolve(found: _Reference) -> Any:
        return nodes[found.name] if found.is_node else operator.attrgetter(found.name)(torch)

    for kind, name, call, plain in saved:
        target, args, kwargs = _torch.pytree.tree_map_only(
            _Reference, resolve, call, lambda x: isinstance(x, _Reference)
        )
        nodes[name] = graph.create_node(kind, target, args, kwargs, name)
        nodes[name].meta.update(plain)
    module = StepGraph(constants, graph, "TrainStep")
    module.meta.update(meta)
    return module
