"""Where each node is folded away: under its phase, and then its module or its parameter.

    ("forward", "model", "blocks", "0", "qkv")      ("update", "model", "head", "weight")

A node keeps its place from pass to pass.
"""

from __future__ import annotations

from torch import fx

from amppass import ir

BoxPath = tuple[str, ...]


class Places:
    """Give it the graphs of one step in the order of the passes."""

    def __init__(self) -> None:
        self._by_name: dict[str, BoxPath] = {}
        # By node name: the parameter whose gradient, state or new value it holds.
        self._owners: dict[str, str] = {}

    def of(self, graph: fx.Graph) -> dict[fx.Node, BoxPath]:
        """All nodes but the output, in the graph's order."""
        self._note_owners(graph)
        calls = [node for node in graph.nodes if node.op == "call_function"]
        phases = self._phases(calls)
        new = {n: p for n, p in zip(calls, phases, strict=True) if n.name not in self._by_name}
        for node, phase in new.items():
            self._by_name[node.name] = self._place(node, phase)
        for node in reversed(new):
            self._follow_users(node)
        places = {node: self._by_name[node.name] for node in calls}
        return {
            node: places[node] if node in places else _beside_first_user(node, places)
            for node in graph.nodes
            if node.op != "output" and (node in places or node.users)
        }

    def _note_owners(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            role, source = ir.notes(node).role, (ir.notes(node).source or "")
            if role in ("grad", "optimizer"):
                self._owners[node.name] = source.rpartition(".")[0]
            elif owner := source if role == "parameter" else ir.notes(node).parameter:
                self._owners[node.name] = owner

    def _phases(self, calls: list[fx.Node]) -> list[str]:
        """A node that a pass has added is in the phase of the node before it."""
        if not self._by_name:
            return [ir.notes(node).phase for node in calls]
        phases, phase = [], "forward"
        for node in calls:
            phase = self._by_name.get(node.name, (phase,))[0]
            phases.append(phase)
        return phases

    def _place(self, node: fx.Node, phase: str) -> BoxPath:
        module = ir.module_of(node)
        if phase == "forward" or (phase == "backward" and module):
            return _under(phase, module)
        if node.name not in self._owners and (source := self._owned_input(node)):
            self._owners[node.name] = self._owners[source.name]
        if phase == "update" or node.name not in self._owners:
            return _under(phase, self._owners.get(node.name, ""))
        # A gradient, and what follows it, stays with the module that has made it.
        made_in = (self._by_name.get(arg.name, ()) for arg in node.all_input_nodes)
        return next((place for place in made_in if place[:1] == (phase,)), (phase,))

    def _follow_users(self, node: fx.Node) -> None:
        """A part of the update that serves just one parameter, such as its zeros, goes there."""
        served = {self._by_name.get(user.name, ()) for user in node.users} - {()}
        if self._by_name[node.name] == ("update",) and len(served) == 1:
            self._by_name[node.name] = next((p for p in served if p[0] == "update"), ("update",))

    def _owned_input(self, node: fx.Node) -> fx.Node | None:
        """An op on a list, such as the stack of all the norms, belongs to no one parameter."""
        if node.args and isinstance(node.args[0], (list, tuple)):
            return None
        return next((arg for arg in node.all_input_nodes if arg.name in self._owners), None)


def _under(phase: str, name: str) -> BoxPath:
    return (phase, *name.split(".")) if name else (phase,)


def _beside_first_user(node: fx.Node, places: dict[fx.Node, BoxPath]) -> BoxPath:
    """The step's arguments stand outside all phases."""
    return () if ir.notes(node).role == "argument" else places.get(min(node.users), ())
