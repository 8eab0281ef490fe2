"""Torch's global settings: those that a trace depends on, and those that a step must keep."""

from __future__ import annotations

from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import refuse
from amppass.capture.guards.builder import Guards

_FLAGS = [
    (torch.backends.cudnn, ("enabled", "benchmark", "deterministic")),
    (torch.backends.cudnn.conv, ("fp32_precision",)),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, ("fp32_precision",)),
    (torch.backends.mkldnn, ("enabled",)),
]


def guard(guards: Guards) -> None:
    settings = [torch.is_grad_enabled, torch.get_default_dtype, _torch.default_device]
    settings += [torch.is_anomaly_enabled, torch.is_anomaly_check_nan_enabled]
    for setting in settings:
        now = guards.fetch(f"{guards.constant(setting)}()", f"{setting.__name__}()")
        guards.require_equal(now, setting())


def backend_flags() -> list[tuple[Any, str, Any]]:
    return [(holder, name, getattr(holder, name)) for holder, names in _FLAGS for name in names]


def require_unchanged(flags: list[tuple[Any, str, Any]], is_grad_enabled: bool, where: str) -> None:
    changed = [] if torch.is_grad_enabled() == is_grad_enabled else ["the grad mode"]
    for holder, name, value in flags:
        if getattr(holder, name) != value:
            setattr(holder, name, value)
            changed.append(f"the flag {name} of a backend")
    if changed:
        refuse(
            f"The step leaves {changed[0]} changed.",
            "Set it before the call, or in a with block.",
            where,
        )
