"""Readable names for the inputs of a graph."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from amppass.capture.guards import Source


def identifier(path: str) -> str:
    """`model_0_weight` for `step.self.model.0.weight`."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", path.removeprefix("step.self."))) or "tensor"


def tensor_labels(
    modules: Iterable[tuple[nn.Module, Source]], optimizers: Iterable[tuple[Optimizer, Source]]
) -> dict[int, str]:
    """By id: the path of a parameter in its model, which beats its place in an optimizer."""
    labels: dict[int, str] = {}
    for module, source in modules:
        for name, parameter in module.named_parameters(recurse=False):
            labels.setdefault(id(parameter), f"{source.path}.{name}")
    for optimizer, _ in optimizers:
        for owner, state in optimizer.state.items():
            if id(owner) in labels and isinstance(state, dict):
                tensors = ((key, x) for key, x in state.items() if isinstance(x, Tensor))
                labels |= {id(x): f"{labels[id(owner)]}.{key}" for key, x in tensors}
    return labels
