"""One trace of a step, rewritten and ready to launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, pipeline
from amppass.capture import Call, Miss, Trace
from amppass.errors import AmpError
from amppass.lowering import Inductor, Runner, lower_eagerly
from amppass.options import Options
from amppass.randomness import RandomState
from amppass.runtime.scale_state import ScaleState


class Variant:
    def __init__(self, trace: Trace, options: Options) -> None:
        self.trace, self.check = trace, trace.check
        self.program = pipeline.rewrite(trace.program, options)
        self.traces = pipeline.Traces(trace.program, options)
        self.assumed = [value for _, value in trace.program.assumptions]
        self.random_state = RandomState(self.program)
        self._runner: Runner | None = None
        self._numbers: tuple[list[Any], list[Tensor]] = [], []
        self._waits_for_flag = any(effect.needs_update for effect in trace.effects)

    def module(self, function: Any, scale: ScaleState) -> fx.GraphModule:
        """The graph for a person to read or call."""

        def inputs_for(*args: Any, **kwargs: Any) -> list[Tensor]:
            fetched = self.check(function, args, kwargs)
            if isinstance(fetched, Miss):
                raise AmpError(f"This graph does not fit these arguments: {fetched}.")
            return [tensor.detach() for tensor in self.inputs(fetched, scale, trusted=0)]

        module = self.program.copy().module()
        module.meta["reports"] = dict(self.program.reports)
        module.inputs_for = inputs_for  # type: ignore[assignment]
        return module

    def lower(self, inductor: Inductor | None) -> None:
        if self._runner:
            return
        # A graph that creates optimizer state runs once, which is not worth a compile.
        if inductor and not self.trace.creates_optimizer_state:
            self._runner = inductor.lower(self.program)
        else:
            self._runner = lower_eagerly(self.program)

    def inputs(self, fetched: Sequence[Any], scale: ScaleState, trusted: int) -> list[Any]:
        inputs = [fetched[index] for index in self.trace.inputs]
        if self.trace.numbers:
            self._numbers_to_tensors(inputs)
        if self.program.state:
            state = scale.on(self.program.device)
            if self.assumed:
                state = state | {"trusted": torch.full((), trusted, device=self.program.device)}
            inputs += [state[name] for name in self.program.state]
        return inputs

    def _numbers_to_tensors(self, inputs: list[Any]) -> None:
        devices = self.trace.numbers
        values = [inputs[position] for position in devices]
        if values != self._numbers[0]:
            # One copy to each device, which the host does not wait for. Rows of two keep every
            # number aligned to 16 bytes, as Inductor's GPU kernels expect.
            rows = [(float(value), 0.0) for value in values]
            with torch.inference_mode(False):
                host = torch.tensor(rows, dtype=torch.float64, device="cpu")
                moved = {device: _send(host, device) for device in set(devices.values())}
                self._numbers = values, [moved[d][i, 0] for i, d in enumerate(devices.values())]
        for position, tensor in zip(devices, self._numbers[1], strict=True):
            inputs[position] = tensor

    def launch(self, fetched: Sequence[Any], scale: ScaleState, trusted: int) -> Call:
        assert self._runner
        call = Call(fetched, ())
        inputs = self.inputs(fetched, scale, trusted)
        if not self.assumed:  # freed now, their memory serves for the new ones
            for tensor in self.trace.stale_grads:
                tensor(call).grad = None
        with torch.no_grad(), _torch.DisableAutocast():
            call.outputs = self._runner(*inputs)
        return call

    def report(self, call: Call, name: str) -> Tensor | None:
        index = self.program.reports.get(name)
        return None if index is None else call.outputs[index]

    def wrong_guess(self, call: Call, trusted: int) -> list[int] | None:
        """If a branch went another way: the true answers, up to and including that one."""
        branches = self.report(call, "branches")
        seen = [] if branches is None else branches.tolist()
        for index in range(trusted, len(seen)):
            if seen[index] != self.assumed[index]:
                return [*self.assumed[:index], seen[index]]
        return None

    def finish(self, call: Call) -> Any:
        """Do to the user's Python objects what the step does, and return its result."""
        trace = self.trace
        withheld = self._waits_for_flag and bool(self.report(call, "skipped"))
        effects = [effect for effect in trace.effects if not (withheld and effect.needs_update)]
        arguments = [[build(call) for build in effect.args] for effect in effects]
        for effect, args in zip(effects, arguments, strict=True):
            effect.function(*args)
        if trace.creates_optimizer_state:
            move_step_counts(optimizer(call) for optimizer in trace.optimizers)
        for host_call in trace.host_calls:
            host_call(call)
        return trace.result(call)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda"
        else tensor.to(device)
    )


def move_step_counts(optimizers: Iterable[torch.optim.Optimizer]) -> bool:
    """Move 0-d state to its parameter's device, where the skip is decided. True if any moved."""
    moved = False
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if isinstance(parameter, Tensor) else ():
                if (
                    isinstance(value, Tensor)
                    and not value.ndim
                    and value.device != parameter.device
                ):
                    state[key], moved = value.to(parameter.device), True
    return moved
