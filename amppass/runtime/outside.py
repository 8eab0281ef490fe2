"""Runs the work that follows a graph: an optimizer that cannot be traced, and its sequel."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amppass import _torch, ir
from amppass.capture.base.optimizer_methods import is_half
from amppass.errors import AmpError
from amppass.ir.compact_tensor import expand
from amppass.runtime import masters

Compiled = Callable[[Callable[..., Any], Sequence[Any]], Any]


class Outside:
    """`new_step` makes what compiles a function, and calls it with a list of arguments."""

    def __init__(self, new_step: Callable[[], Compiled]) -> None:
        self._new_step = new_step
        self._steps = weakref.WeakKeyDictionary[Callable[..., Any], Compiled]()

    def run_compiled(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if function not in self._steps:
            self._steps[function] = self._new_step()
        with torch.no_grad():
            return self._steps[function](function, operands)

    def step_optimizer(
        self,
        optimizer: Optimizer,
        gradients: Sequence[Any],
        loss: list[Any],
        args: Any,
        kwargs: Any,
    ) -> None:
        """`loss` holds what the closure has returned in the graph, if there is one."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        for held in _torch.pytree.tree_leaves(list(optimizer.state.values())):
            expand(_torch.sharding.local_of(held))  # a kernel needs real memory
        with contextlib.ExitStack() as undo:
            for weight, gradient in zip(weights, gradients, strict=True):
                if is_half(weight) and (weight.requires_grad or gradient is not None):
                    undo.enter_context(_as_master(weight))
                undo.callback(setattr, weight, "grad", weight.grad)
                weight.grad = gradient
            closure = [_replayed(optimizer, weights, *loss)] if loss else []
            optimizer.step(*closure, *args, **kwargs)


@contextlib.contextmanager
def _as_master(weight: Tensor) -> Iterator[None]:
    """The parameter is its fp32 master for a while, even to code in C, and keeps its identity.

    A `.data` of another dtype would cost it its place in autograd, and with that DDP's hooks.
    """
    stored, found = weight.detach(), masters.of(weight)
    with torch.no_grad():
        kept = found.kept if found else stored.float()
        wide = ir.follow(kept, stored)
        wide = kept.copy_(wide) if kept.is_floating_point() else wide
    other = nn.Parameter(wide)
    _torch.swap_contents(weight, other)
    try:
        yield
    finally:
        _torch.swap_contents(weight, other)
        with torch.no_grad():
            masters.write(stored, kept, other.detach())  # it may have been given other memory
        masters.file(weight, kept, None, found.loaded_at if found else 0)


def _replayed(optimizer: Optimizer, weights: list[Tensor], loss: Any) -> Callable[[], Any]:
    """The graph has run the closure once, on the weights as they were."""
    versions = [list(map(_torch.version, weights))]

    def closure() -> Any:
        if not versions or versions.pop() != list(map(_torch.version, weights)):
            raise AmpError(
                f"{type(optimizer).__name__} runs its closure again, or on other weights, and its "
                "step cannot be traced. Use another optimizer, or leave this step uncompiled."
            )
        return loss

    return closure
