"""`torch.autocast` and `torch.inference_mode`, which the step may enter but which stay off."""

from __future__ import annotations

from typing import Any

import torch

from amppass.capture.base import PROGRAM, Owner, Rules, owner, stack


def register_modes(rules: Rules, autocast: dict[str, bool]) -> None:
    """`autocast` holds what the step believes of autocast, by device type."""
    grad_modes: list[torch.set_grad_enabled] = []

    def set_autocast(_: Any, *args: Any) -> None:
        autocast[args[0] if args[1:] else "cuda"] = args[-1]

    def autocast_dtype(original: Any, device_type: str) -> torch.dtype:
        """Code that follows autocast with casts of its own should leave them to the passes."""
        caller = next(frame for frame in stack() if owner(frame) is not Owner.AMPPASS)
        names = caller.f_code.co_names if owner(caller) in PROGRAM else ()
        casts_by_hand = "is_autocast_enabled" in names and "autocast" not in names
        return torch.float32 if casts_by_hand and autocast[device_type] else original(device_type)

    def enter_inference(_: Any, mode: torch.inference_mode) -> None:
        """Fake tensors have no inference form, and in a graph it means no more than no_grad."""
        grad_modes.append(torch.set_grad_enabled(not mode.mode))

    rules.patches |= {
        (torch, "is_autocast_enabled"): lambda _, device_type="cuda": autocast[device_type],
        (torch, "get_autocast_dtype"): autocast_dtype,
        (torch, "set_autocast_enabled"): set_autocast,
        (torch.inference_mode, "__enter__"): enter_inference,
        (torch.inference_mode, "__exit__"): lambda _, __, *error: grad_modes.pop().__exit__(*error),
    }
