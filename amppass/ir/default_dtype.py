"""Suits the dtype that nobody has chosen to the device."""

from __future__ import annotations

import functools
import logging

import torch

from amppass import _torch


def suited_dtype(usual: torch.dtype, device: torch.device) -> torch.dtype:
    """A default for the device. TRL's trainers ask for bf16 even on a GPU that only emulates it."""
    if device.type != "cuda" or _torch.is_native(device, usual):
        return usual
    _announce_float16()
    return torch.float16


@functools.cache
def _announce_float16() -> None:
    logging.getLogger(__name__).warning(
        "amppass: this GPU has no instructions for bfloat16, so the step runs in float16. "
        "Pass dtype=torch.bfloat16 to have it emulated instead."
    )
