"""`torch.autocast` and `torch.inference_mode`, which the step may enter but which stay off."""

from __future__ import annotations

from typing import Any

import torch

from amppass.capture.base import Rules


def register_modes(rules: Rules, autocast: dict[str, bool]) -> None:
    """`autocast` holds what the step believes of autocast, by device type."""
    grad_modes: list[torch.set_grad_enabled] = []

    def set_autocast(_: Any, *args: Any) -> None:
        autocast[args[0] if args[1:] else "cuda"] = args[-1]

    def enter_inference(_: Any, mode: torch.inference_mode) -> None:
        """Fake tensors have no inference form, and in a graph it means no more than no_grad."""
        grad_modes.append(torch.set_grad_enabled(not mode.mode))

    rules.patches |= {
        (torch, "is_autocast_enabled"): lambda _, device_type="cuda": autocast[device_type],
        (torch, "set_autocast_enabled"): set_autocast,
        (torch.inference_mode, "__enter__"): enter_inference,
        (torch.inference_mode, "__exit__"): lambda _, __, *error: grad_modes.pop().__exit__(*error),
    }
