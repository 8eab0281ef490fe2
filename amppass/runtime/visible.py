"""What a step's function names itself. Only a call can show all that it reaches."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from torch import Tensor, nn

from amppass import _torch


def variables(function: Any) -> dict[str, Any]:
    if inspect.ismethod(function):
        attributes = getattr(function.__self__, "__dict__", {})
        return {"self": function.__self__} | {f"self.{k}": v for k, v in attributes.items()}
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            found = inspect.getclosurevars(function)
            return {**found.globals, **found.nonlocals}
    return {}


def tensors_by_model(function: Any) -> dict[str, dict[str, Tensor]]:
    """By variable: the tensors of each model as they are now, under the step's names for them."""
    return {
        root: {
            f"{path}.{key}": value
            for path, module in model.named_modules(prefix=root, remove_duplicate=False)
            for table in (*_torch.MODULE_TENSOR_TABLES, "__dict__")
            for key, value in getattr(module, table).items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        for root, model in variables(function).items()
        if isinstance(model, nn.Module)
    }
