"""The format of `step.state_dict()`. docs/checkpoints.md describes it."""

from __future__ import annotations

import contextlib
import dataclasses
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from amppass._torch.sharding import local_of
from amppass.audit.schedule import AuditSchedule
from amppass.errors import AmpError
from amppass.ir.precision_plan import Action, PrecisionPlan, Repair
from amppass.options import DynamicScale, is_count, require, require_scale
from amppass.runtime import distributed_checkpoint
from amppass.runtime.state import State

FORMAT_VERSION = 6
_FACTORS = ("growth_factor", "backoff_factor", "growth_interval")
SCALER_KEYS = ("scale", *_FACTORS, "_growth_tracker")
_OWN_KEYS = (
    "format_version",
    "scaling",
    "_hysteresis_tracker",
    "consecutive_skips",
    "masters",
    "window",
    "widened",
    "repairs",
    "audits",
    "calls_without_dead_rows",
    "changing_sizes",
    "state_codes",
    "rounding_seed",
)
_WINDOW_KEYS = ("steps", "position", "finite", "fits", "loss_sum", "sums")
_COUNTS = (
    *("_growth_tracker", "_hysteresis_tracker", "consecutive_skips", "calls_without_dead_rows"),
    "rounding_seed",
)
_AUDIT_COUNTS = ("calls", "retry", "of_state")
_SCALINGS = ("dynamic", "fixed", "none")


def for_a_scaler(state: State) -> dict[str, Any]:
    return {
        "scale": state.read("loss_scale"),
        **{name: getattr(state.schedule, name) for name in _FACTORS},
        "_growth_tracker": state.read("clean_calls"),
    }


def save(state: State, steps: int) -> dict[str, Any]:
    distributed_checkpoint.wrap_planners()  # it gets every dict that it saves or fills from here
    return {
        **for_a_scaler(state),
        "format_version": FORMAT_VERSION,
        "scaling": state.scaling,
        "_hysteresis_tracker": state.read("budget"),
        "consecutive_skips": state.read("skips"),
        "masters": state.owned.as_saved(state.owned.wide_copies()),
        "window": {
            "steps": steps,
            "position": state.position,
            "finite": state.read("carried"),
            "fits": state.read("carried_fit"),
            "loss_sum": state.read("loss_sum"),
            "sums": state.owned.as_saved(
                {name: state.owned.sums[name].clone() for name in sorted(state.open_sums)}
            ),
        },
        "widened": sorted(state.plan.overflowed),
        "repairs": PrecisionPlan(tuple(state.plan.audited)).as_data(),
        "audits": dataclasses.asdict(state.audits),
        "calls_without_dead_rows": state.calls_without_dead_rows,
        "changing_sizes": state.history.changing_sizes,
        "state_codes": list(map(list, state.plan.state_codes)),
        "rounding_seed": state.read("rounding_seed"),
    }


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise AmpError(
            f"Cannot load this state dict: {error}. Nothing was loaded. Pass what state_dict() of "
            "this training step or of an enabled GradScaler returned."
        ) from None


def _require_keys(saved: Any, expected: tuple[str, ...], subject: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{subject} is a {type(saved).__name__}, not a dict")
    if missing := [key for key in expected if key not in saved]:
        raise ValueError(f"{subject} lacks {', '.join(missing)}")
    if unknown := [str(key) for key in saved if key not in expected]:
        raise ValueError(f"{subject} has the unknown keys {', '.join(unknown[:5])}")


def validate(saved: Any, steps: int) -> None:
    """Raise `ValueError` unless this is a whole state dict, of a step or of a `GradScaler`."""
    is_ours = isinstance(saved, Mapping) and "format_version" in saved
    if is_ours:
        version = saved["format_version"]
        require(is_count(version, 1), "format_version", version, "a positive integer")
        if version > FORMAT_VERSION:
            raise ValueError(f"its format version is {version}, so it needs a newer amppass")
    _require_keys(saved, SCALER_KEYS + _OWN_KEYS * is_ours, "it")
    require_scale("scale", saved["scale"])
    DynamicScale(**{name: saved[name] for name in _FACTORS})
    for name in _COUNTS:
        require(is_count(saved.get(name, 0), 0), name, saved.get(name), "an integer of 0 or more")
    if is_ours:
        require(saved["scaling"] in _SCALINGS, "scaling", saved["scaling"], f"one of {_SCALINGS}")
        _validate_window(saved["window"], steps)
        for name in ("widened", "changing_sizes"):
            require(_are_names(saved[name]), name, saved[name], "a list of strings")
        _validate_repairs(saved["repairs"])
        codes = saved["state_codes"]
        are_pairs = isinstance(codes, list) and all(_are_names(x) and len(x) == 2 for x in codes)
        require(are_pairs, "state_codes", codes, "a list of names, each with its code")
        _require_keys(audits := saved["audits"], (*_AUDIT_COUNTS, "paths"), "its audits")
        are_counts = all(is_count(audits[name], 0) for name in _AUDIT_COUNTS)
        require(are_counts and _are_names(audits["paths"]), "audits", audits, "counts and names")
        for name, table in (("masters", saved["masters"]), ("sums", saved["window"]["sums"])):
            entries = table.items() if isinstance(table, Mapping) else [(None, None)]
            if not all(isinstance(key, str) and _is_wide(value) for key, value in entries):
                raise ValueError(f"its {name} are not tensors of 32 bits or more, by name")
        _validate_values(saved["masters"], saved["window"])


def _validate_values(masters: Mapping[str, Tensor], window: Mapping[str, Any]) -> None:
    for name, master in masters.items():
        require(master.dtype == torch.float32, f"the master of {name}", master.dtype, "float32")
    # A window that has overflowed is dropped, whatever its sums hold.
    for name, total in window["sums"].items() if window["finite"] and window["fits"] else ():
        if not local_of(total).isfinite().all():
            raise ValueError(f"its window's sum for {name} is not finite")


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _validate_repairs(repairs: Any) -> None:
    require(isinstance(repairs, list), "repairs", repairs, "a list")
    for each in repairs:
        _require_keys(each, Repair._fields, "a repair")
        is_whole = (
            each["action"] in typing.get_args(Action)
            and _are_names(each["targets"])
            and _are_names([each["cause"], each["where"]])
            and all(isinstance(each[name], float) for name in ("before", "after"))
        )
        require(is_whole and each["targets"], "a repair", each, "one that an audit has made")


def _is_wide(value: Any) -> bool:
    inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return inexact and value.layout == torch.strided and value.element_size() >= 4


def _validate_window(window: Any, steps: int) -> None:
    _require_keys(window, _WINDOW_KEYS, "its window")
    position, size = window["position"], window["steps"]
    require(is_count(size, 1), "the window's steps", size, "a positive integer")
    require(
        is_count(position, 0) and position < size,
        "the window's position",
        position,
        f"below {size}",
    )
    for name in ("finite", "fits"):
        require(isinstance(window[name], bool), f"the window's {name}", window[name], "a bool")
    require(
        isinstance(window["loss_sum"], float),
        "the window's loss_sum",
        window["loss_sum"],
        "a float",
    )
    if position and size != steps:
        raise ValueError(
            f"it was saved inside a window of {size} calls, but accumulation_steps is {steps}"
        )
    if position and not window["sums"]:
        raise ValueError("its window is open and has no sums. To save without them, flush() first")


def scale_in(saved: Mapping[str, Any]) -> dict[str, Any]:
    """All that `restore_scale` reads."""
    return {k: saved[k] for k in (*SCALER_KEYS, "scaling", "_hysteresis_tracker") if k in saved}


def restore_scale(saved: Mapping[str, Any], state: State) -> None:
    """The options decide whether the scale is dynamic."""
    scaling = saved.get("scaling", "dynamic")
    if state.scaling == "dynamic" == scaling:
        state.use_schedule(
            dataclasses.replace(state.schedule, **{name: saved[name] for name in _FACTORS})
        )
        budget = saved.get("_hysteresis_tracker", state.schedule.hysteresis)
        state.assign(clean_calls=saved["_growth_tracker"], budget=budget)
    if scaling != "none" and state.scaling in ("dynamic", scaling):
        state.assign(loss_scale=saved["scale"])


def restore(saved: Mapping[str, Any], state: State) -> None:
    """Load a dict that has been validated."""
    restore_scale(saved, state)
    state.schedulers = None  # a resumed run may have made new ones
    if "format_version" in saved:
        window, skips = saved["window"], saved["consecutive_skips"]
        state.position, state.audits = window["position"], AuditSchedule(**saved["audits"])
        plan = PrecisionPlan.from_data(saved["repairs"]).with_overflows(saved["widened"])
        state.plan = plan.with_codes(dict(saved["state_codes"]))
        state.calls_without_dead_rows = saved["calls_without_dead_rows"]
        state.history.expect_changes(saved["changing_sizes"])
        restore_tensors(saved, state)
        state.assign(skips=skips, longest_skips=skips, carried=window["finite"])
        state.assign(loss_sum=window["loss_sum"], loss_count=state.position)
        state.assign(carried_fit=window["fits"], rounding_seed=saved["rounding_seed"])


def restore_tensors(saved: Mapping[str, Any], state: State) -> None:
    state.open_sums = frozenset(saved["window"]["sums"])
    state.owned.load(saved["masters"], saved["window"]["sums"])
