"""What a step's function names itself. Only a call can show all that it reaches."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amppass import _torch


def variables(function: Any) -> dict[str, Any]:
    if inspect.ismethod(function):
        attributes = getattr(function.__self__, "__dict__", {})
        return {"self": function.__self__} | {f"self.{k}": v for k, v in attributes.items()}
    if not inspect.isfunction(function):
        return {}
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in code.co_names if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            found[name] = cell.cell_contents
    return found


def optimizers(function: Any) -> list[Optimizer]:
    """A library's wrapper has no groups of its own, and keeps the optimizer in an attribute."""
    found = [x for x in variables(function).values() if issubclass(type(x), Optimizer)]
    found += [vars(each).get("optimizer") for each in found]
    return [x for x in found if isinstance(x, Optimizer) and "param_groups" in vars(x)]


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
