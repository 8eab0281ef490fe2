"""Lets the loss scale travel through the backward pass, and takes it off where it must.

1. A value stays scaled through every op that is homogeneous in it (see `analysis.scale_degrees`).
2. It is unscaled in front of anything else: a parameter, a clamp in a hook, a sum with a true
   value, an output, a write. So user code never sees a scaled number.
3. A true gradient that is about to be narrowed again is scaled again first. So is one that is
   summed with other ranks' shards, since theirs may be scaled.
4. Degree 2, as in a double backward, is brought back to 1 at once.
5. A gradient that leaves early gets a `gradient` marker, so that it is checked before the op that
   could hide an infinity. This is done without a loss scale too.

    clamp(mm(unscale(scale(g)), w))      ->      clamp(gradient(unscale(mm(scale(g), w))))
"""

from __future__ import annotations

from typing import Any

from torch import fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import gradient_flow
from amppass.passes.analysis.scale_degrees import Degrees


def sink_unscales(program: Program) -> None:
    for node in program.find(ir.unscale):
        program.bypass(node)
    _Walk(program).run()


class _Walk:
    def __init__(self, program: Program) -> None:
        self._program, self._scale = program, program.control("loss_scale")
        self._degrees, self._flow = Degrees(), gradient_flow(program)
        self._true: dict[fx.Node, fx.Node] = {}
        self._checked: dict[fx.Node, fx.Node] = {}

    def run(self) -> None:
        degrees = self._degrees
        for node in self._program.nodes:
            if node.target is ir.cast and ir.dtype_of(node) in ir.HALF_DTYPES:
                self._scale_again(node)
            elif node.target is ir.scatter_sum and self._scale:
                self._scale_again(node, always=True)
            degree = degrees.derive(node)
            if degree is None:
                self._release_inputs(node)
                degree = 0
            # Without a scale, the walk goes on as if there were one, to find the same exits.
            degrees[node] = 1 if node.target is ir.seed and not self._scale else degree
            if degree == 2 and ir.dtype_of(node):
                self._lower_degree(node)

    def _scale_again(self, cast: fx.Node, always: bool = False) -> None:
        source: Any = cast.args[0]
        if not (always or source in self._flow) or self._degrees[source] != 0:
            return
        with self._program.before(cast):
            scaled = (
                self._program.emit(ir.scale, source, self._scale)
                if self._scale
                else self._program.emit(ir.seed, source)
            )
        self._degrees[scaled] = 1
        cast.replace_input_with(source, scaled)

    def _lower_degree(self, node: fx.Node) -> None:
        if self._scale:
            with self._program.after(node):
                node = self._program.replace_uses(node, ir.unscale, node, self._scale)
        self._degrees[node] = 1

    def _release_inputs(self, node: fx.Node) -> None:
        for scaled in self._degrees.scaled_inputs(node):
            true = self._true_value(scaled)
            if node.target is not ir.gradient:
                if true not in self._checked:
                    with self._program.after(true):
                        self._checked[true] = self._program.emit(ir.gradient, true)
                true = self._checked[true]
            node.replace_input_with(scaled, true)

    def _true_value(self, scaled: fx.Node) -> fx.Node:
        if self._scale and scaled not in self._true:
            with self._program.after(scaled):
                self._true[scaled] = self._program.emit(ir.unscale, scaled, self._scale)
        return self._true.get(scaled, scaled)
