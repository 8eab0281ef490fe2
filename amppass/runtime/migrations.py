"""Reads what earlier releases have stored. `tests/fixtures/` has a file that each one wrote."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from amppass._torch.sharding import is_dtensor
from amppass.audit.schedule import AuditSchedule
from amppass.runtime.distributed_checkpoint import as_state_dict
from amppass.runtime.state import FIRST_SEED, PATIENCE


def migrated(saved: Any) -> Any:
    """A dict of an earlier format in today's. Anything else is left for the validation."""
    if not isinstance(saved, Mapping):
        return saved
    saved = as_state_dict(saved)
    if saved.get("format_version") == 1:
        window = saved.get("window")
        added = {"window": {**window, "fits": True}} if isinstance(window, Mapping) else {}
        saved = {**saved, **added, "format_version": 2, "widened": []}
    if saved.get("format_version") == 2:
        saved = {**saved, "format_version": 3, "repairs": [], "training_calls": 0}
    if saved.get("format_version") == 3 and "training_calls" in saved:  # its first form
        saved = dict(saved)
        saved["audits"] = dataclasses.asdict(AuditSchedule(calls=saved.pop("training_calls")))
    if saved.get("format_version") == 3:
        saved = {**saved, "format_version": 4, "calls_without_dead_rows": PATIENCE}
    if saved.get("format_version") == 4:
        saved = {**saved, "format_version": 5, "changing_sizes": []}
    if saved.get("format_version") == 5:
        saved = {**saved, "format_version": 6, "state_codes": [], "rounding_seed": FIRST_SEED}
        if isinstance(audits := saved.get("audits"), Mapping):
            saved["audits"] = {**audits, "of_state": 0}
    return saved


def pickled_state(state: Any) -> tuple[Mapping[str, Any], Any]:
    """A pickled step's state dict and last arguments. Early releases pickled the dict alone."""
    return (state, None) if isinstance(state, Mapping) else state


def without_strays(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A validated dict, without the optimizer state of parameters that had been replaced.

    Format 2 was once saved with such entries, under `None` for want of a name.
    """
    if "masters" not in saved:
        return saved
    masters = {key: wide for key, wide in saved["masters"].items() if not key.startswith("None.")}
    return {**saved, "masters": masters}


def without_shards(saved: Any) -> Any:
    """Earlier releases wrote the shards of one rank, which are of no use to the others.

    Training then goes on from the model and the optimizer, with a new window.
    """
    if not isinstance(saved, Mapping) or "format_version" not in saved:
        return saved
    masters, window = saved.get("masters", {}), saved.get("window", {})
    if any(map(_is_one_of_many, window.get("sums", {}).values())):
        window = window | {"position": 0, "loss_sum": 0.0, "sums": {}}
    masters = {} if any(map(_is_one_of_many, masters.values())) else masters
    return {**saved, "masters": masters, "window": window}


def _is_one_of_many(tensor: Any) -> bool:
    return is_dtensor(tensor) and tensor.device_mesh.size() > 1
