"""Runs a function that a user has given in `passes`, which takes an ordinary `GraphModule`.

The function need not know what a `Program` keeps on its nodes. Afterwards each node that it has
added or changed gets its fake value and its source line, and the verifier does the rest.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from collections.abc import Container
from typing import Any, NoReturn

import torch
from torch import fx
from torch.fx.passes.infra.pass_base import PassResult

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program

# Without these, the later passes would leave a gradient unscaled or unchecked, or a write ungated.
_MARKERS = (ir.seed, ir.gradient, ir.propose)
# The key in `meta["custom"]`, which `fx.Transformer` carries over to the nodes that it makes.
_PLACE = "amppass_node"


def name_for(function: Any, taken: Container[str]) -> str:
    function = getattr(function, "func", function)  # of a `functools.partial`
    name = getattr(function, "__name__", type(function).__name__)
    numbered = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(each for each in numbered if each not in taken)


@dataclasses.dataclass(frozen=True)
class UserPass:
    name: str
    function: Any

    def __call__(self, program: Program) -> None:
        program.remove_dead_code()
        # A copy, since the function may keep the module, and the later passes go on changing ours.
        old, lent = program.nodes, program.copy().module()
        lent.meta["signature"] = program.signature
        for place, node in enumerate(lent.graph.nodes):
            node.meta["custom"] = {_PLACE: place}
        result = self.function(lent)
        module = result.graph_module if isinstance(result, PassResult) else result
        module = lent if module is None else module
        if not isinstance(module, fx.GraphModule):
            self._fail(f"must return a GraphModule or None, not {type(module).__name__}")
        try:
            module.graph.lint()
        except RuntimeError as error:
            self._fail(f"has left a broken graph: {str(error).splitlines()[0]}")
        ends = _outputs(program.graph)
        gated = {index for index, node in enumerate(ends) if ir.is_gated(node)}
        graph = fx.Graph()
        outputs = graph.graph_copy(module.graph, {})
        graph.output(tuple(outputs) if isinstance(outputs, (list, tuple)) else (outputs,))
        program.use_graph(graph)
        self._describe_nodes(program, module, old)
        self._compare(list(map(_described, ends)), list(map(_described, _outputs(graph))))
        for index, node in enumerate(_outputs(graph)):
            if index in gated and not ir.is_gated(node):
                self._fail(
                    f"hands out new state as the node {node}, around the gate, so a skipped call "
                    "would change it. Change the `new` operand of its propose or commit instead"
                )
        self._count_markers(old, program.nodes)

    def _describe_nodes(self, program: Program, module: fx.GraphModule, old: list[fx.Node]) -> None:
        inputs = [node for node in old if node.op == "placeholder"]
        if len(program.inputs) != len(inputs):
            self._fail(f"must keep the {len(inputs)} inputs, and has left {len(program.inputs)}")
        for node, same in zip([*program.inputs, program.output], [*inputs, old[-1]], strict=True):
            node.meta = dict(same.meta)
        for node in program.nodes[:-1]:
            if node.op == "placeholder":
                continue
            place = node.meta.pop("custom", {}).get(_PLACE)
            before = None if place is None else old[place]
            if before and (node.target is before.target or ir.is_heavy(node)):
                node.meta = before.meta | node.meta
            neighbors = [*filter(None, [before]), *reversed(node.all_input_nodes), old[-1]]
            origin = max(neighbors, key=lambda each: each.op == "call_function").meta
            node.meta = {key: origin[key] for key in ir.ORIGIN_KEYS if key in origin} | node.meta
            node.meta["val"] = self._value(program, module, node, before)

    def _value(
        self, program: Program, module: fx.GraphModule, node: fx.Node, before: fx.Node | None
    ) -> Any:
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(module)
            program.constants[str(node.target)] = constant
            return program.fake_like(constant) if isinstance(constant, torch.Tensor) else constant
        if before and node.target is before.target and _operands(node) == _operands(before):
            return ir.val(before)  # evaluating it again could make up new symbols
        is_aten = isinstance(node.target, _torch.OpOverload) or node.target is operator.getitem
        if not is_aten and not (before and node.target is before.target):
            self._fail(
                f"has added {node.format_node()}. A node must call an overload of an operator, "
                "such as torch.ops.aten.relu.default"
            )
        try:
            return program.evaluate(node.target, node.args, node.kwargs)
        except Exception as error:
            self._fail(f"has left a node that cannot run, {node.format_node()}: {error}")

    def _compare(self, before: list[str], after: list[str]) -> None:
        if len(before) != len(after):
            self._fail(f"must keep the {len(before)} outputs, and has left {len(after)}")
        for index, (was, now) in enumerate(zip(before, after, strict=True)):
            if was != now:
                self._fail(f"has changed output {index} from {was} to {now}")

    def _count_markers(self, *graphs: list[fx.Node]) -> None:
        before, after = (collections.Counter(node.target for node in each) for each in graphs)
        for marker in _MARKERS:
            if after[marker] != before[marker]:
                self._fail(f"must keep the {before[marker]} nodes that call {marker}")

    def _fail(self, problem: str) -> NoReturn:
        raise AmpError(f"Your pass {self.name} {problem}.")


def _described(arg: Any) -> Any:
    value = ir.val(arg) if isinstance(arg, fx.Node) else arg
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def _outputs(graph: fx.Graph) -> Any:
    return graph.output_node().args[0]


def _operands(node: fx.Node) -> Any:
    """Equal for two calls whose operands have the very same fake values."""
    return repr(fx.map_arg((node.args, node.kwargs), lambda arg: id(ir.val(arg))))
