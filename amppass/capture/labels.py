"""A name and a role for each of the user's tensors. Saved state goes by these names."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from torch import Tensor, nn

from amppass import ir
from amppass.capture.history import free_name

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


def _identifier(label: str) -> str:
    """`model_0_weight` for `self.model.0.weight`."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", label.removeprefix("self."))) or "tensor"


def label_tensors(tracer: Tracer, arguments: list[str]) -> dict[str, Tensor]:
    """Label the graph's inputs and gradients. Returns the lasting tensors by name."""
    visitor = tracer.slots.visitor
    labels: dict[int, tuple[str, str]] = {}
    named: dict[str, Tensor] = {}

    def label(tensor: Tensor, path: str, role: str) -> str:
        if id(tensor) not in labels:
            path = path.removeprefix("step.")
            if role == "parameter":
                path = tracer.history.parameter_name(tensor, path)
            path = free_name(path, named)
            labels[id(tensor)], named[path] = (path, role), tensor
        return labels[id(tensor)][0]

    # A parameter's path in its model beats its place in an optimizer.
    for module, source in visitor.modules:
        for role, table in (("parameter", "_parameters"), ("buffer", "_buffers")):
            place = tracer.slots.places.get(id(vars(module).get(table)))
            for name, tensor in (place.original if place else vars(module).get(table, {})).items():
                if isinstance(tensor, Tensor):
                    label(tensor, f"{source.path}.{name}", role)
    written = {
        id(b.real) for b in tracer.values.inputs if b.is_written
    } | tracer.values.rebound.keys()
    for touched in tracer.tensors.touched.values():
        tensor, path = touched.tensor, touched.source.path
        is_trained = path not in arguments or id(tensor) in written
        if isinstance(tensor, nn.Parameter) or (touched.requires_grad and is_trained):
            label(tensor, path, "parameter")
        if id(tensor) in labels and touched.grad and touched.grad.initial is not None:
            label(touched.grad.initial, f"{labels[id(tensor)][0]}.grad", "grad")
    for optimizer, _ in visitor.optimizers:
        for owner, state in optimizer.state.items():
            place = tracer.slots.places.get(id(state))
            for key, value in place.original.items() if place and id(owner) in labels else ():
                if isinstance(value, Tensor):
                    label(value, f"{labels[id(owner)][0]}.{key}", "optimizer")
    for buffer in tracer.values.inputs:
        assert buffer.input and buffer.source
        path = buffer.source.path
        is_argument = f"{path}[".startswith(tuple(f"{name}[" for name in arguments))
        label(buffer.real, path, "argument" if is_argument else "state")
        name, role = labels[id(buffer.real)]
        trains = (
            role == "grad" or buffer.real.requires_grad or id(buffer.real) in tracer.values.rebound
        )
        is_carried = any(user.target is ir.propose for user in buffer.input.users)
        buffer.input.meta.update(source=name, role=role, trains=trains or is_carried)
        tracer.program.rename(buffer.input, _identifier(name))
    for node, leaf in tracer.backward.leaves.items():
        if labels.get(id(leaf), ("", ""))[1] == "parameter":
            node.meta.update(
                parameter=labels[id(leaf)][0], in_ddp=id(leaf) in tracer.distributed.wrapped
            )
    lasting = {name for name, role in labels.values() if role in ("parameter", "buffer", "state")}
    return {name: tensor for name, tensor in named.items() if name in lasting}
