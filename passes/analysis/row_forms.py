"""Works out how an op treats rows once for all the layers that call it alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from amppass.ir import Program
from amppass.passes.analysis.placements import Placement
from amppass.passes.analysis.row_ops import Form, Operand, form_for_operand, form_for_result


class Forms:
    """For one look at a graph, since a later guard can show two sizes to be equal."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._kinds: dict[fx.Node, int] = {}
        self._numbers: dict[Any, int] = {}
        # Each with the operands of the node that it was worked out for.
        self._known: dict[Any, tuple[Form | None, list[fx.Node]]] = {}

    def for_result(self, node: fx.Node, placement: Placement, index: int = 0) -> Form | None:
        question = "result", index, placement
        return self._once(node, question, lambda: form_for_result(node, placement, index))

    def for_operand(self, node: fx.Node, operand: fx.Node, placement: Placement) -> Form | None:
        question = "operand", node.all_input_nodes.index(operand), placement
        return self._once(node, question, lambda: form_for_operand(node, operand, placement))

    def _once(self, node: fx.Node, question: Any, find: Callable[[], Form | None]) -> Form | None:
        if node not in self._kinds:
            kind = self._program.kind_of_call(node)
            self._kinds[node] = self._numbers.setdefault(kind, len(self._numbers))
        key, own = (self._kinds[node], question), node.all_input_nodes
        if not (known := self._known.get(key)):
            known = self._known[key] = find(), own
        form, theirs = known
        if not form:
            return None
        operands = (Operand(own[theirs.index(x.node)], x.placement, x.shape) for x in form.operands)
        return Form(tuple(operands), form.results)
