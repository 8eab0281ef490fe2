"""The ops that keep an `nn.LSTM`, `GRU` or `RNN` one node each way, however long its sequence.

They call torch's own kernel, which is cuDNN's on a GPU. What that keeps for its derivative cannot
pass through a graph. So the forward files it under a token, which the backward takes as an operand.
"""

from __future__ import annotations

import itertools
import json
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from amppass import _torch


class Layers(NamedTuple):
    """What the ops need to know besides their tensors. An op takes it as JSON."""

    function: str  # its name in torch, such as "lstm"
    depth: int
    has_biases: bool
    bidirectional: bool
    # Of the weights and biases, which arrive as one flat tensor.
    shapes: list[list[int]]
    needs_gradient: bool

    def split(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split(list(map(math.prod, self.shapes)))
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def call(self, x: Tensor, weights: list[Tensor], h: Tensor, c: Tensor | None = None) -> Any:
        state, function = h if c is None else (h, c), getattr(torch, self.function)
        options = self.has_biases, self.depth, 0.0, self.needs_gradient, self.bidirectional, False
        return function(x, state, weights, *options)


_library = torch.library.Library("amppass", "FRAGMENT")
_OPERANDS = "Tensor x, Tensor weights, Tensor h, Tensor? c, str layers"
_GRADIENTS = "Tensor grad_out, Tensor grad_h, Tensor? grad_c"
# The results are the token, the output, the last h and, for an LSTM, the last c.
_library.define(f"rnn({_OPERANDS}) -> Tensor[]")
_library.define(f"rnn_backward({_GRADIENTS}, Tensor token, {_OPERANDS}) -> Tensor[]")
rnn, rnn_backward = torch.ops.amppass.rnn.default, torch.ops.amppass.rnn_backward.default
# By the memory of a token: the results of its forward, and the leaves that they come from.
_unfinished = WeakIdKeyDictionary()


def layers_of(text: Any) -> Layers:
    return Layers(*json.loads(text))


def _run(x: Tensor, weights: Tensor, h: Tensor, c: Tensor | None, layers: Layers) -> Any:
    with _torch.autograd_restored(), torch.set_grad_enabled(layers.needs_gradient):
        x, *states = [_packed(each) for each in (x, h, c) if each is not None]
        parts = [part.detach() for part in layers.split(_packed(weights))]
        _torch.lay_out_for_cudnn(parts, layers.function, layers.depth, layers.bidirectional, states)
        leaves = [leaf.requires_grad_(layers.needs_gradient) for leaf in (x, *states, *parts)]
        return layers.call(x, parts, *states), leaves


def _packed(x: Tensor) -> Tensor:
    """A copy, since Inductor may reuse a tensor's memory while autograd still needs it."""
    return x.detach().clone(memory_format=torch.contiguous_format)


def _forward(x: Tensor, weights: Tensor, h: Tensor, c: Tensor | None, text: str) -> list[Tensor]:
    layers, token = layers_of(text), x.new_empty(1, dtype=torch.uint8)
    results, leaves = _run(x, weights, h, c, layers)
    if layers.needs_gradient:
        _unfinished[token.untyped_storage()] = results, leaves
    return [token, *map(_packed, results)]


def _backward(*args: Any) -> list[Tensor]:
    *given, token, x, weights, h, c, text = args
    # A second backward pass through the same forward runs that again.
    results, leaves = _unfinished.pop(token.untyped_storage(), None) or _run(
        x, weights, h, c, layers_of(text)
    )
    with _torch.autograd_restored(), torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad(results, leaves, given[: len(results)])
    of_x, *of_states = map(_packed, gradients[: len(results)])
    return [of_x, torch.cat([g.flatten() for g in gradients[len(results) :]]), *of_states]


def _forward_shapes(x: Tensor, weights: Tensor, h: Tensor, c: Any, text: str) -> list[Tensor]:
    width = h.shape[2] * (1 + layers_of(text).bidirectional)
    states = [state.new_empty(state.shape) for state in (h, c) if state is not None]
    return [x.new_empty(1, dtype=torch.uint8), x.new_empty((*x.shape[:2], width)), *states]


def _backward_shapes(*args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.islice(args, 4, 8) if x is not None]


_library.impl("rnn", _forward, "CompositeExplicitAutograd")
_library.impl("rnn_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(rnn, _forward_shapes, lib=_library)
torch.library.register_fake(rnn_backward, _backward_shapes, lib=_library)
