"""Runs torch's real kernel for an op that cannot be traced on fake tensors.

An ATen op without a fake kernel is one opaque call, and autograd gives its derivative as usual. A
torch function that reads its operands in C++, as packing a sequence does, runs under real autograd,
and its derivative is a second call. Sparse and nested tensors pass between these as opaque objects.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from amppass import ir
from amppass.capture.base import Journal, Key, Rules, refuse, running_line
from amppass.capture.guards import Guards
from amppass.capture.opaque.calls import OpaqueCalls
from amppass.capture.opaque.objects import Opaque
from amppass.capture.opaque.operands import Planned
from amppass.capture.opaque.sites import Kind, Outcome
from amppass.capture.recording import TraceContext

# An operand or a result of a call: its key, and its place there.
CallSlot = tuple[Key, int]


class RealKernels:
    def __init__(self, context: TraceContext, calls: OpaqueCalls) -> None:
        self._context, self._calls = context, calls

    def register(self, rules: Rules) -> None:
        rules.run_op, rules.run_function = self._run_op, self.call

    def _run_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def require_dense(key: Key, planned: Planned, outcome: Outcome, leaves: list[Any]) -> None:
            if Opaque in map(type, leaves):
                self._context.rules.escalation.use_real_kernel()
                refuse(
                    f"{op} returns a kind of tensor that a graph cannot hold.", "Use a dense one."
                )

        run = functools.partial(ir.call_checked, op, running_line()) if ir.has_limits(op) else op
        with torch.no_grad():
            return self._calls.record(
                Kind.KERNEL, str(op), run, args, kwargs, on_results=require_dense
            )

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "a function of torch")
        attach = functools.partial(self._attach_derivative, name)
        return self._calls.record(Kind.KERNEL, name, function, args, kwargs, on_results=attach)

    def _attach_derivative(
        self, name: str, key: Key, planned: Planned, outcome: Outcome, leaves: list[Any]
    ) -> None:
        sources: dict[CallSlot, Tensor] = {(key, i): planned.operands[i] for i in outcome.sources}
        for operand in planned.operands:
            sources |= operand.amppass_depends_on if type(operand) is Opaque else {}
        with self._context.paused():
            made = [i for i, x in enumerate(outcome.leaves) if isinstance(x, Tensor) and x.grad_fn]
        for leaf in (leaves[i] for i in made if type(leaves[i]) is Opaque):
            leaf.amppass_depends_on = sources
        if dense := [i for i in made if type(leaves[i]) is not Opaque]:
            derivative = functools.partial(self._derivative, name, key, dense, list(sources))
            results = _WithDerivative.apply(
                derivative, [leaves[i] for i in dense], *sources.values()
            )
            for index, result in zip(dense, results, strict=True):
                leaves[index] = result

    def _derivative(
        self, name: str, key: Key, results: list[int], sources: list[CallSlot], *grads: Tensor
    ) -> Any:
        journal = self._calls.late(Guards.JOURNAL)
        function = functools.partial(_gradients, key, results, sources)
        return self._calls.record(
            Kind.KERNEL, f"the derivative of {name}", function, (journal, *grads), {}
        )


def _gradients(
    key: Key, results: list[int], sources: list[CallSlot], journal: Journal, *grads: Tensor
) -> Any:
    outputs = [journal.entries[key].outcome.leaves[index] for index in results]
    inputs = [journal.entries[at].outcome.sources[index] for at, index in sources]
    found = torch.autograd.grad(outputs, inputs, grads, retain_graph=True, allow_unused=True)
    return tuple(grad if grad is None else grad.to_dense() for grad in found)


class _WithDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Any, results: list[Tensor], *sources: Tensor) -> Any:
        ctx.derivative = derivative
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if torch.is_grad_enabled():
            refuse(
                "The step takes a second derivative of an op that has no fake kernel.",
                "Write that op with other torch functions.",
            )
        return None, None, *ctx.derivative(*grads)
