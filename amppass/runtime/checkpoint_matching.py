"""Whether the tensors in a state dict belong to the model that a step trains."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor

from amppass._torch.sharding import is_dtensor, local_of, shard_of, spec_of
from amppass.runtime import visible
from amppass.runtime.owned_tensors import OwnedTensors, spec_for, unnumbered

# By name: the shapes that a step has seen under it.
Shapes = Mapping[str, Set[torch.Size]]


def _saved_shapes(saved: Mapping[str, Any]) -> dict[str, set[torch.Size]]:
    """Several models may have shared a name."""
    shapes: dict[str, set[torch.Size]] = {}
    for table in (saved.get("masters", {}), saved.get("window", {}).get("sums", {})):
        for name, tensor in table.items():
            shapes.setdefault(unnumbered(name.partition("#")[0]), set()).add(local_of(tensor).shape)
    return shapes


def _is_sparse_sum(saved: torch.Size, have: torch.Size) -> bool:
    """It has one more column, which marks the rows in use."""
    return bool(have) and saved == (have[0], math.prod(have[1:]) + 1)


def check_fit(saved: Mapping[str, Any], named: Shapes, prefixes: Any = "") -> None:
    """Raise `ValueError` if the dict is another model's. Only names with a prefix are checked."""
    for name, shapes in _saved_shapes(saved).items():
        if not name.startswith(prefixes):
            continue
        if name in named:
            may_be_sparse = name in saved["window"]["sums"]
            pairs = itertools.product(shapes, named[name])
            if not any(a == b or (may_be_sparse and _is_sparse_sum(a, b)) for a, b in pairs):
                raise ValueError(
                    f"it is another model's: {name} is {list(min(shapes))} there and "
                    f"{list(min(named[name]))} here"
                )
        elif name.rpartition(".")[0] not in named:  # optimizer state
            raise ValueError(f"it is another model's: this step has no {name}")


def fitted(saved: Mapping[str, Any], named: Shapes) -> Mapping[str, Any]:
    """The dict with this step's names, since it may reach the model through another variable."""
    if not _fits(saved, named):
        # The shortest name is a tensor's own, not that of its optimizer state.
        parts = min(_saved_shapes(saved), key=len).split(".")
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


def _fits(saved: Mapping[str, Any], named: Shapes) -> bool:
    with contextlib.suppress(ValueError):
        check_fit(saved, named)
        return True
    return False


def _renamed(saved: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    def rename(table: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {new + k.removeprefix(old) if k.startswith(old) else k: v for k, v in table.items()}

    window = {**saved["window"], "sums": rename(saved["window"]["sums"])}
    return {**saved, "masters": rename(saved["masters"]), "window": window}


def sharded(saved: Mapping[str, Any], specs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The dict with this rank's part of each whole tensor that belongs to a DTensor."""

    def part(name: str, tensor: Tensor) -> Tensor:
        spec = spec_for(name, specs)
        is_whole = spec and not is_dtensor(tensor) and tensor.shape == spec.shape
        return shard_of(tensor, spec) if is_whole else tensor

    if not specs or "masters" not in saved:
        return saved
    masters, sums = (
        {name: part(name, tensor) for name, tensor in table.items()}
        for table in (saved["masters"], saved["window"]["sums"])
    )
    return {**saved, "masters": masters, "window": {**saved["window"], "sums": sums}}


def fitted_so_far(
    saved: Mapping[str, Any], function: Any, owned: OwnedTensors
) -> Mapping[str, Any]:
    """Check a dict against what earlier calls have seen, and what shows without a call."""
    models = visible.tensors_by_model(function)
    specs = {n: spec_of(x) for named in models.values() for n, x in named.items() if is_dtensor(x)}
    saved = sharded(saved, owned.specs | specs)
    shapes = {
        root: {name: {local_of(x).shape} for name, x in named.items()}
        for root, named in models.items()
    }
    if not owned.knows_a_model:
        for root, named in shapes.items():
            check_fit(saved, named, f"{root}.")
        return saved
    if _fits(saved, owned.shapes):
        return saved
    # The model may have been changed or replaced since the last call.
    now = {name: each for named in shapes.values() for name, each in named.items()}
    return fitted(saved, owned.shapes | now)
