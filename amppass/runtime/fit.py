"""Whether the tensors in a state dict belong to the model that a step trains."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from amppass.runtime.companions import unnumbered


def _saved_shapes(saved: Mapping[str, Any]) -> dict[str, torch.Size]:
    tensors = {**saved.get("masters", {}), **saved.get("window", {}).get("sums", {})}
    return {name: tensor.shape for name, tensor in tensors.items()}


def check_fit(saved: Mapping[str, Any], named: Mapping[str, Tensor], prefixes: Any = "") -> None:
    """Raise `ValueError` if the dict is another model's. Only names with a prefix are checked."""
    for name, shape in _saved_shapes(saved).items():
        tensor_name = name.partition("#")[0]
        tensor_name = tensor_name if tensor_name in named else unnumbered(tensor_name)
        if not name.startswith(prefixes):
            continue
        if tensor_name in named:
            have = named[tensor_name].shape
            # The sum of a sparse gradient has one more column, which marks the rows in use.
            is_sparse_sum = name in saved["window"]["sums"] and shape[1:] == (
                math.prod(have[1:]) + 1,
            )
            if shape != have and not (is_sparse_sum and shape[0] == have[0]):
                raise ValueError(
                    f"it is another model's: {name} is {list(shape)} there and {list(have)} here"
                )
        elif tensor_name.rpartition(".")[0] not in named:  # optimizer state
            raise ValueError(f"it is another model's: this step has no {name}")


def fitted(saved: Mapping[str, Any], named: Mapping[str, Tensor]) -> Mapping[str, Any]:
    """The dict with this step's names, since it may reach the model through another variable."""
    if not _fits(saved, named):
        # The shortest name is a tensor's own, not that of its optimizer state.
        parts = min(_saved_shapes(saved), key=len).partition("#")[0].split(".")
        for length in range(1, min(len(parts), 3)):  # `model.` or `self.model.`
            old, rest = ".".join(parts[:length]) + ".", ".".join(parts[length:])
            roots = {name.removesuffix(rest) for name in named if name.endswith(f".{rest}")}
            variables = [root for root in roots if "." not in root.removeprefix("self.")[:-1]]
            fits = [each for new in variables if _fits(each := _renamed(saved, old, new), named)]
            if len(fits) == 1 and (length == 1 or parts[0] == "self"):
                return fits[0]
    # A model that this call does not reach may belong to another branch of the step.
    reached = tuple({re.sub(r"^((self\.)?[^.]*).*", r"\1.", name) for name in named})
    check_fit(
        saved, named, reached if any(n.startswith(reached) for n in _saved_shapes(saved)) else ""
    )
    return saved


def _fits(saved: Mapping[str, Any], named: Mapping[str, Tensor]) -> bool:
    with contextlib.suppress(ValueError):
        check_fit(saved, named)
        return True
    return False


def _renamed(saved: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    def rename(table: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {new + k.removeprefix(old) if k.startswith(old) else k: v for k, v in table.items()}

    window = {**saved["window"], "sums": rename(saved["window"]["sums"])}
    return {**saved, "masters": rename(saved["masters"]), "window": window}


def check_visible_fit(saved: Mapping[str, Any], function: Any) -> None:
    """Before the first trace: check against the models that the function names itself."""
    variables: dict[str, Any] = {}
    if inspect.ismethod(function):
        attributes = getattr(function.__self__, "__dict__", {})
        variables = {"self": function.__self__} | {f"self.{k}": v for k, v in attributes.items()}
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable that is not assigned yet
            found = inspect.getclosurevars(function)
            variables = {**found.globals, **found.nonlocals}
    for root, model in variables.items():
        if isinstance(model, nn.Module):
            named = {
                f"{path}.{key}": value
                for path, module in model.named_modules(prefix=root, remove_duplicate=False)
                for table in ("_parameters", "_buffers", "__dict__")
                for key, value in getattr(module, table).items()
                if isinstance(value, Tensor)
            }
            check_fit(saved, named, f"{root}.")
