"""Starts a backward pass anew where a custom `backward` ignores the gradient that it is given.

A fused loss computes its derivative in its forward, and returns that as it is if its own gradient
is 1. Without a seed there, the rest of the backward pass would not carry the loss scale.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.autograd.function import BackwardCFunction

from amppass import _torch, ir
from amppass.capture.base import PROGRAM, Rules, module_owner
from amppass.capture.parts import Rule
from amppass.capture.recording import tensors_in
from amppass.ir import aten

_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)


class CustomBackward(Rule):
    def register(self, rules: Rules) -> None:
        for name in {"apply", "apply_boxed"}.intersection(vars(BackwardCFunction)):
            rules.patches[BackwardCFunction, name] = self._apply

    def _apply(self, original: Callable[..., Any], context: Any, /, *grads: Any) -> Any:
        with self._context.internal():
            tensors = tensors_in(grads)
            is_followed = module_owner(_torch.function_of(context).__module__) in PROGRAM
            is_followed = is_followed and all(map(_is_plain, tensors))
            given = set(map(self._values.read, tensors)) if is_followed else set()
            start = min(map(ir.base_of, given), default=None)
        results = original(context, *grads)
        if start is None:
            return results

        def seeded(result: Any) -> Any:
            with self._context.internal():
                is_apart = _is_plain(result) and _is_apart(self._values.read(result), given, start)
            return self._recorder.mark(ir.seed, result) if is_apart else result

        return tuple(map(seeded, results)) if type(results) is tuple else seeded(results)


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is _torch.FakeTensor and value.layout == torch.strided
    return is_dense and hasattr(value, "amppass_alias")


def _is_apart(result: fx.Node, given: set[fx.Node], start: fx.Node) -> bool:
    """Whether it has values of its own, which none of the `given` gradients has a part in."""
    sources = ir.ancestors(result, stop=lambda node: not start < node)
    is_zero = ir.packet(ir.base_of(result)) in _ZEROS
    return not is_zero and sources.isdisjoint({*given, *map(ir.base_of, given)})
