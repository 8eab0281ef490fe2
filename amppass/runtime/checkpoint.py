"""The format of `step.state_dict()`. docs/reference.md describes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from amppass.errors import AmpError
from amppass.options import DynamicScale, is_count, require, require_scale
from amppass.runtime.scale_state import ScaleState

FORMAT_VERSION = 1
_FACTORS = ("growth_factor", "backoff_factor", "growth_interval")
_SCALER_KEYS = ("scale", *_FACTORS, "_growth_tracker")
_OWN_KEYS = ("format_version", "scaling", "_hysteresis_tracker")
_SCALINGS = ("dynamic", "fixed", "none")


def save(state: ScaleState) -> dict[str, Any]:
    return {
        "scale": state.read("loss_scale"),
        **{name: getattr(state.schedule, name) for name in _FACTORS},
        "_growth_tracker": state.read("clean_calls"),
        "format_version": FORMAT_VERSION,
        "scaling": "dynamic" if state.is_dynamic else "fixed" if state.is_used else "none",
        "_hysteresis_tracker": state.read("budget"),
    }


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A state dict that has been checked whole."""

    scaling: str = "none"
    scale: float = 1.0
    factors: dict[str, Any] = dataclasses.field(default_factory=dict)
    clean_calls: int = 0
    budget: int | None = None

    def apply_to(self, state: ScaleState) -> None:
        """A fixed scale is an option of the step, not state, so only a dynamic one is loaded."""
        if state.is_dynamic and self.scaling != "none":
            factors = self.factors if self.scaling == "dynamic" else {}
            schedule = dataclasses.replace(state.schedule, **factors)
            budget = schedule.hysteresis if self.budget is None else self.budget
            state.assign(schedule, self.scale, self.clean_calls, budget)


def parse(saved: Any) -> Checkpoint:
    try:
        return _parse(saved)
    except ValueError as error:
        raise AmpError(
            f"Cannot load this state dict: {error}. Nothing was loaded. Pass what state_dict() of "
            "an amppass step or of an enabled GradScaler returned."
        ) from None


def _parse(saved: Any) -> Checkpoint:
    if not isinstance(saved, Mapping):
        raise ValueError(f"it is a {type(saved).__name__}, not a dict")
    version = saved.get("format_version", FORMAT_VERSION)
    require(is_count(version, 1), "format_version", version, "a positive integer")
    if version > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}, so it needs a newer amppass")
    expected = _SCALER_KEYS + (_OWN_KEYS if "format_version" in saved else ())
    if missing := [key for key in expected if key not in saved]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if unknown := [str(key) for key in saved if key not in expected]:
        raise ValueError(f"it has the unknown keys {', '.join(unknown[:5])}")
    scaling = saved.get("scaling", "dynamic")
    require(scaling in _SCALINGS, "scaling", scaling, f"one of {_SCALINGS}")
    require_scale("scale", saved["scale"])
    factors = {name: saved[name] for name in _FACTORS}
    DynamicScale(**factors)
    for name in ("_growth_tracker", "_hysteresis_tracker"):
        require(is_count(saved.get(name, 0), 0), name, saved.get(name), "an integer of 0 or more")
    return Checkpoint(
        scaling, saved["scale"], factors, saved["_growth_tracker"], saved.get("_hysteresis_tracker")
    )
