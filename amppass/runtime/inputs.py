"""The calling convention: the values that a graph gets, in the order of its signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import ir
from amppass.capture import Trace
from amppass.ir.compact_tensor import compacted, expand
from amppass.runtime.kept_inputs import InputsGone
from amppass.runtime.state import State, send


class Inputs:
    """The user's tensors and numbers come first, as the guards have fetched them."""

    def __init__(self, trace: Trace, program: ir.Program) -> None:
        self._trace, self._device = trace, program.device
        described = program.signature.inputs
        pairs = zip(described, program.inputs, strict=True)
        self._owned = [(*each, ir.val(node)) for each, node in pairs if each.is_owned]
        self._places = {each.name: i for i, each in enumerate(described) if not each.is_owned}
        masters = (name for role, name, _ in self._owned if role == "master")
        self._grads = {name for name in masters if ir.Input("grad", name) in described}
        self.sums = frozenset(name for role, name, _ in self._owned if role == "sum")
        # By name, the dtype of the codes that it takes in the place of a tensor.
        given = dict(zip(described, map(ir.val, program.inputs), strict=True))
        coded = (name for role, name, _ in self._owned if role == "scales")
        self._codes = {name: given[ir.Input("optimizer", name)].dtype for name in coded}
        self._read = {position for position, node in enumerate(program.inputs) if node.users}
        self._averaged = dict.fromkeys(program.averaged)
        self._numbers: tuple[list[Any], list[Tensor]] = [], []

    def for_call(self, fetched: Sequence[Any], state: State, trusted: int = 0) -> list[Any]:
        """A master or a sum that does not exist yet is made, and state gets the form it needs."""
        inputs, lasting = self.of_user(fetched), self._trace.lasting
        if self._averaged and (bits := state.origins.new_bits(lasting, fetched, self._averaged)):
            state.assign(origins=bits)
        controls = state.on(self._device) if self._owned else {}
        owned, has_met = state.owned, False
        for role, name, like in self._owned:
            if role == "sum":
                inputs.append(owned.sum(name, like, name in state.open_sums))
            elif role == "master":
                given = inputs[self._places[name]], like, name in self._grads
                master = owned.master(*given)
                if master is None and name in lasting.tensors and not has_met:
                    has_met = True  # the tensor is new, though the trace is not
                    owned.meet(lasting, fetched)
                    owned.adopt_loaded()
                    master = owned.master(*given)
                inputs.append(owned.make_master(name, *given) if master is None else master)
            elif role == "scales":
                parts = compacted(inputs[self._places[name]], self._codes[name])
                inputs[self._places[name]] = parts.values
                inputs.append(parts.scales)
            elif name == "trusted":
                inputs.append(torch.full((), trusted, device=like.device))
            else:
                inputs.append(controls[name])
        for each in inputs if ir.CompactTensor in map(type, inputs) else ():
            expand(each)
        return inputs

    def for_dry_run(self, fetched: Sequence[Any], state: State, scale: float) -> list[Any]:
        """For a graph whose only control is the loss scale. The state stays as it is.

        An input that the graph does not read may be None.
        """
        inputs = self.of_user(fetched)
        for role, name, like in self._owned:
            if role != "master":
                inputs.append(torch.full((), scale, dtype=torch.float32, device=self._device))
            elif (stored := inputs[self._places[name]]) is None or len(inputs) not in self._read:
                inputs.append(None)
            else:
                inputs.append(state.owned.peek(name, stored, like))
        if any(inputs[position] is None for position in self._read):
            raise InputsGone
        return inputs

    def note_written(self, inputs: list[Any], state: State) -> None:
        """After a call, since a `.grad` that anyone else writes loses its master."""
        for name in self._grads:
            state.owned.note_written(inputs[self._places[name]])

    def of_user(self, fetched: Sequence[Any]) -> list[Any]:
        inputs = [fetched[index] for index in self._trace.inputs]
        if devices := self._trace.numbers:
            values = [inputs[position] for position in devices]
            if values != self._numbers[0]:
                self._numbers = values, _as_tensors(values, list(devices.values()))
            for position, tensor in zip(devices, self._numbers[1], strict=True):
                inputs[position] = tensor
        return inputs


def _as_tensors(numbers: list[Any], devices: list[torch.device]) -> list[Tensor]:
    """With one copy to each device, which the host does not wait for."""
    # Rows of two keep every number aligned to 16 bytes, as Inductor's GPU kernels expect.
    rows = [(float(number), 0.0) for number in numbers]
    with torch.inference_mode(False):
        host = torch.tensor(rows, dtype=torch.float64, device="cpu")
        moved = {device: send(host, device) for device in set(devices)}
        return [moved[device][i, 0] for i, device in enumerate(devices)]
