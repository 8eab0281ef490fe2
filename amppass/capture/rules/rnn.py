"""Records an `nn.LSTM`, `GRU` or `RNN` as one node each way.

With dropout between its layers, each layer is a node. Where torch has to differentiate the steps
itself, as for a second derivative, they are traced one by one.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.capture.base import Rules
from amppass.capture.parts import Rule


class Rnn(Rule):
    # The function mode is on in a backward pass, so the steps of an RNN come back to this rule.
    _is_unrolling = False

    def register(self, rules: Rules) -> None:
        rules.functions |= dict.fromkeys(_torch.RNN_FUNCTIONS, self._call)

    def _call(self, func: Any, x: Tensor, *args: Any) -> Any:
        if isinstance(args[0], Tensor) and not args[0].is_floating_point():  # it is packed
            return self._context.rules.run_function(func, (x, *args), {})
        if self._is_unrolling or _torch.is_transforming():
            with _torch.unfused_rnn():
                return func(x, *args)
        state, weights, has_biases, count, dropout, trains, bidirectional, batch_first = args
        states = [state] if isinstance(state, Tensor) else list(state)
        dropout, nodes = self._numbers.fix(dropout), count if dropout and trains else 1
        x, share, last = x.transpose(0, 1) if batch_first else x, len(weights) // nodes, []
        for index in range(nodes):
            own = weights[index * share : (index + 1) * share]
            flat = torch.cat([weight.reshape(-1) for weight in own])
            h, c, *_ = [each.chunk(nodes)[index] for each in states] + [None]
            x = torch.dropout(x, dropout, True) if index else x
            tensors = (x, flat, h, c)
            layers = ir.Layers(
                *(func.__name__, count // nodes, has_biases, bidirectional),
                shapes=[list(weight.shape) for weight in own],
                needs_gradient=torch.is_grad_enabled()
                and any(each is not None and each.requires_grad for each in tensors),
            )
            x, *final = _Rnn.apply(self, layers, *tensors)
            last.append(final)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*last, strict=True))

    def record(self, op: Any, layers: ir.Layers, *tensors: Any) -> list[Tensor]:
        program = self._context.program
        with self._context.internal(op, tensors[:1]):
            nodes = [x if x is None else self._values.read(x) for x in tensors]
            # A step that is written for autocast may give 16-bit inputs to fp32 weights.
            convert = functools.partial(program.convert, dtype=ir.dtype_of(nodes[-3]))
            nodes = [convert(n) if n and ir.val(n).is_floating_point() else n for n in nodes]
            return self._recorder.results(program.emit(op, *nodes, json.dumps(layers)))

    def unrolled(self, layers: ir.Layers, x: Tensor, flat: Tensor, h: Tensor, c: Any) -> Any:
        self._is_unrolling = True
        try:
            return layers.call(x, layers.split(flat), h, c)
        finally:
            self._is_unrolling = False


class _Rnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: Rnn, layers: ir.Layers, *tensors: Any) -> tuple[Tensor, ...]:
        token, *results = rule.record(ir.rnn, layers, *tensors)
        ctx.save_for_backward(token, *tensors)
        ctx.rule, ctx.layers = rule, layers
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        token, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, *_step_by_step(ctx, given, *tensors)
        grads = ctx.rule.record(ir.rnn_backward, ctx.layers, *(*given, None)[:3], token, *tensors)
        return None, None, *(*grads, None)[:4]


def _step_by_step(ctx: Any, given: Any, *tensors: Any) -> list[Tensor | None]:
    """The gradients, as ops that can be differentiated again."""
    # Through views, so that a gradient stops there if one operand was made from another.
    operands: Any = [each if each is None else each.view_as(each) for each in tensors]
    wanted = [each for each in operands if each is not None and each.requires_grad]
    results = ctx.rule.unrolled(ctx.layers, *operands)
    found = iter(torch.autograd.grad(results, wanted, given, create_graph=True))
    return [next(found) if each is not None and each.requires_grad else None for each in operands]
