"""The `GraphModule` that users get, which can be saved and loaded."""

from __future__ import annotations

import operator
import textwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from amppass import _torch
from amppass.ir.body import Body
from amppass.ir.program import Program


class StepGraph(fx.GraphModule):
    """FX pickles a graph as source, and traces that on loading. This would freeze each random draw
    that takes no tensor. So the nodes are saved as they are, without their fake values.
    """

    @classmethod
    def of(cls, program: Program) -> StepGraph:
        shown = program.copy()
        shown.drop_held_outputs()
        constants = {
            n: ShownBody(x) if isinstance(x, Body) else x for n, x in shown.constants.items()
        }
        module = cls(constants, shown.graph, "TrainStep")
        module.meta.update(signature=shown.signature, reports=shown.signature.reports)
        return module

    @property
    def code(self) -> str:
        """That of the step, and then that of each body that it calls."""
        bodies = ((n, x) for n, x in self.named_children() if isinstance(x, ShownBody))
        return super().code + "".join(body.listing(name) for name, body in bodies)

    def __reduce__(self) -> Any:
        attributes = map(str, (node.target for node in self.graph.find_nodes(op="get_attr")))
        constants = {name: operator.attrgetter(name)(self) for name in attributes}
        return load_graph, (list(map(_saved, self.graph.nodes)), constants, self.meta)


class ShownBody(nn.Module):
    """A `Body` in a form that can be read and saved."""

    def __init__(self, body: Body) -> None:
        super().__init__()
        self.body, self.driver, self.key = StepGraph.of(body.program), body.driver, body.key

    def forward(self, *operands: Tensor) -> list[Tensor]:
        return self.driver.run(lambda inputs: self.body(*inputs), operands)

    def listing(self, name: str) -> str:
        code = self.body.code.strip().replace("def forward(", f"def {name}(", 1)
        comment = textwrap.fill(str(self.driver), 100, initial_indent="# ", subsequent_indent="# ")
        return f"\n\n{comment}\n{code}\n"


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
