"""Has the backward pass compute again what is cheaper to compute than to hold.

1. An activation such as GELU is computed again for the next layer's weight gradient, if what it is
   made from is held for its own derivative anyway. The two then share a loop.
2. On a CPU, so is the result of a layer norm, from the statistics that its derivative holds. That
   takes a kernel of its own, so a GPU, which pays for each launch, holds the result.

    h = gelu(x); ...; dw = mm(t(h), g)      ->      h = gelu(x); ...; dw = mm(t(gelu(x)), g)
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten

# The most ops that are run again for one operand. GELU written out has nine.
MAX_RECOMPUTED = 16


def recompute_activations(program: Program) -> None:
    derivatives = [n for n in program.nodes if ir.is_heavy(n) and ir.notes(n).derivative]
    if derivatives:
        recomputer, previous = _Recomputer(program, derivatives[0]), None
        for node in derivatives:
            for operand in ir.factors(node):
                recomputer.serve(node, operand, previous)
            is_filled = ir.dtype_of(node) and symbols.known_positive(ir.val(node).numel())
            previous = node if is_filled else None
    program.remove_dead_code()


def _is_cheap(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_pointwise or node.target is ir.cast or ir.is_view(node)) and not ir.is_random(node)


class _Recomputer:
    def __init__(self, program: Program, backward: fx.Node) -> None:
        """`backward` is the first matmul of the backward pass."""
        self._program, self._backward = program, backward
        self._norms: dict[fx.Node, fx.Node] = {}

    def serve(self, user: fx.Node, operand: fx.Node, previous: fx.Node | None) -> None:
        """`previous` is the matmul of the backward pass in front of the user."""
        if not ir.base_of(operand) < self._backward:
            return
        chain = sorted(ir.ancestors(operand, stop=lambda node: not _is_cheap(node)))
        steps = list(filter(_is_cheap, chain))
        work = [node for node in steps if not ir.is_view(node) and node.target is not ir.cast]
        if len(chain) != len(steps) + 1 or _is_cheap(source := chain[0]):
            return
        twins: dict[fx.Node, fx.Node] = {}
        with self._program.before(user):
            if work and ir.is_heavy(source) and len(work) <= MAX_RECOMPUTED:
                # The derivative must read the source itself, and not just the result like ReLU's.
                if not any(self._is_held(node) for node in chain if node < work[0]):
                    return
            elif previous and (norm := self._normalized_again(source, previous)):
                twins[source] = norm
            else:
                return
            for step in steps:
                args, kwargs = fx.map_arg((step.args, step.kwargs), lambda a: twins.get(a, a))
                twins[step] = self._program.emit(step.target, *args, **kwargs)
        user.replace_input_with(operand, twins[operand])

    def _is_held(self, node: fx.Node) -> bool:
        return any(reader > self._backward for reader in node.users)

    def _normalized_again(self, result: Any, previous: fx.Node) -> fx.Node | None:
        norm = result.args[0] if result.target is operator.getitem else None
        if not norm or norm.target is not aten.native_layer_norm.default or result.args[1]:
            return None
        items, (x, _, weight, bias, _) = {item.args[1]: item for item in norm.users}, norm.args
        is_plain = ir.val(x).is_cpu and ir.val(previous).is_cpu and ir.dtype_of(x) == torch.float32
        if not is_plain or len(items) < 3 or not self._is_held(items[2]):
            return None
        if result not in self._norms:
            emit = self._program.emit
            # Reading one element of that matmul keeps Inductor from fusing this into the forward.
            corner = emit(aten.select.int, emit(aten.reshape.default, previous, [-1]), 0, 0)
            scale = emit(aten.where.self, emit(aten.isnan.default, corner), items[2], items[2])
            again = emit(aten.mul.Tensor, emit(aten.sub.Tensor, x, items[1]), scale)
            again = emit(aten.mul.Tensor, again, weight) if weight else again
            again = emit(aten.add.Tensor, again, bias) if bias else again
            self._norms[result] = self._program.laid_out_like(again, ir.val(result))
        return self._norms[result]
