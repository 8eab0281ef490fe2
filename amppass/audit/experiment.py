"""Runs one batch in fp32 and in 16 bits, and compares the values."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.audit.fp8_errors import errors_in_fp8
from amppass.audit.graphs import GradientGraph, GradientGraphs, parameter_gradients
from amppass.audit.interpreter import SHARE_OF_FREE_MEMORY, OpFailed, WrongGuess, free_bytes
from amppass.audit.sketch import Sketch, relative_error, sketch
from amppass.ir import PrecisionPlan

# Gives the inputs of a graph, for a loss scale.
Binder = Callable[[ir.Program, float], Sequence[Any]]
Sketches = dict[str, Sketch]
# A layer is the parameters of one module. By its name, the ids of their gradients.
Layers = dict[str, list[str]]


@dataclasses.dataclass
class Measurement:
    """One run in 16 bits beside the run in fp32."""

    exact: Sketches
    mixed: Sketches
    layers: Layers
    # The op that has raised, in 16 bits alone.
    failed: fx.Node | None = None

    def error_of(self, ids: Iterable[str]) -> float:
        if not self.mixed.keys() >= set(ids := list(ids)):
            return math.inf
        return relative_error((self.exact[each], self.mixed[each]) for each in ids)

    def error_in(self, *layers: str) -> float:
        return self.error_of(each for layer in layers for each in self.layers[layer])


class Experiment:
    """Runs the batch in fp32 when it is made. That raises `WrongGuess` or `OpFailed`.

    The first `trusted` branches are not checked. With `must_agree`, a run in 16 bits fails if it
    takes another branch than fp32 does.
    """

    def __init__(
        self, graphs: GradientGraphs, bind: Binder, trusted: int, must_agree: bool
    ) -> None:
        self.graphs, self._bind = graphs, bind
        self._trusted = trusted if must_agree else None
        self.layers: Layers = collections.defaultdict(list)
        for node in parameter_gradients(graphs.base):
            name = ir.notes(node).parameter
            self.layers[name.rpartition(".")[0] or name].append(ir.notes(node).value_id)
        self._gradients = {each for ids in self.layers.values() for each in ids}
        self._watched = self._gradients
        self.exact: Sketches = {}
        self._run(graphs.exact, 1.0, self._gradients, self.exact, trusted=trusted)

    def look_inside(self) -> None:
        """Sketch every value in fp32, and not just the gradients."""
        if self._watched is self._gradients:
            nodes = filter(_is_worth_watching, self.graphs.base.nodes)
            self._watched = {ir.notes(node).value_id for node in nodes} - {""}
            self._run(self.graphs.exact, 1.0, self._watched, self.exact)

    def measure(
        self,
        plan: PrecisionPlan,
        scale: float,
        inside: bool = False,
        patches: Mapping[str, Tensor] | None = None,
    ) -> Measurement:
        """A patch is an exact value, which takes the place of the rounded one with its id."""
        found = Measurement(self.exact, {}, self.layers)
        watched = self._watched if inside else self._gradients
        try:
            self._run(self.graphs.mixed(plan), scale, watched, found.mixed, patches, self._trusted)
        except (OpFailed, WrongGuess) as failure:
            found.failed = failure.node
        return found

    def errors_in_fp8(self, plan: PrecisionPlan, scale: float) -> dict[fx.Node, float]:
        graph = self.graphs.mixed(plan)
        return errors_in_fp8(graph, self._bind(graph.program, scale))

    @functools.cached_property
    def noise_in_fp32(self) -> Measurement:
        """A run in fp32 in which each matmul's result loses its last bit."""
        found = Measurement(self.exact, {}, self.layers)

        def blur(node: fx.Node, value: Any) -> Any:
            if ir.notes(node).value_id in self._gradients:
                found.mixed[ir.notes(node).value_id] = sketch(value)
            if ir.is_heavy(ir.op_behind(node)) and ir.dtype_of(node) == torch.float32:
                return (value.view(torch.int32) & ~1).view(torch.float32)
            return value

        self.graphs.exact.run(self._bind(self.graphs.exact.program, 1.0), blur)
        return found

    def exact_values(self, ids: Collection[str]) -> dict[str, Tensor]:
        """Whole, on the host."""
        room = SHARE_OF_FREE_MEMORY * free_bytes(torch.device("cpu"))
        if sum(4 * self.exact[each].size for each in ids) > room:
            raise MemoryError
        values = {}

        def keep(node: fx.Node, value: Any) -> Any:
            if ir.notes(node).value_id in ids:
                values[ir.notes(node).value_id] = value.to("cpu", copy=True)
            return value

        exact = self.graphs.exact
        exact.run(self._bind(exact.program, 1.0), keep)
        return values

    def _run(
        self,
        graph: GradientGraph,
        scale: float,
        watched: set[str],
        sketches: Sketches,
        patches: Mapping[str, Tensor] | None = None,
        trusted: int | None = None,
    ) -> None:
        def visit(node: fx.Node, value: Any) -> Any:
            name = ir.notes(node).value_id
            if name in watched and isinstance(value, Tensor):
                factor = scale ** graph.degrees.get(name, 0)
                if patches and name in patches and patches[name].shape == value.shape:
                    value = torch.empty_like(value).copy_(patches[name] * factor)
                sketches[name] = sketch(value).divided_by(factor)
            return value

        graph.run(self._bind(graph.program, scale), visit, trusted)


def _is_worth_watching(node: fx.Node) -> bool:
    """A view holds nothing new, unless it picks what an op will narrow."""
    value = ir.val(node)
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    is_new = node.op == "call_function" and ir.base_of(node) is node
    return is_dense and not ir.is_unwritten(node) and (is_new or any(map(ir.is_heavy, node.users)))
