"""Words a refusal for the user of a `Trainer`, who cannot change a line inside a library."""

from __future__ import annotations

import dataclasses
import traceback
from types import FrameType
from typing import Any

from torch import nn
from transformers import TrainerCallback

from amppass.capture.base import PROGRAM, Owner, owner, receiver_of
from amppass.errors import CaptureError

_FALLBACK = "pass fallback=True to attach, which leaves the training to the trainer."


def for_the_user(refusal: CaptureError, trainer: Any) -> CaptureError:
    """One that shows a line of the user's own stays as it is."""
    frames = [each for each, _ in traceback.walk_tb(refusal.__traceback__) if _is_in_step(each)]
    if not frames or any(owner(frame) is Owner.USER for frame in frames):
        return refusal
    problem = str(refusal).partition('\n  File "')[0]
    settings = _changed_settings(trainer.args, frames)
    cure = f"Change {' or '.join(settings)}, or " if settings else "Do without that, or "
    return CaptureError(f"{problem}\nIt happens in {_part(frames, trainer)}. {cure}{_FALLBACK}")


def _is_in_step(frame: FrameType) -> bool:
    is_ours = frame.f_globals.get("__name__", "").startswith("amppass.")
    return owner(frame) in PROGRAM and not is_ours


def _part(frames: list[FrameType], trainer: Any) -> str:
    """The innermost of the things that the user has chosen."""
    names = {id(module): name for name, module in trainer.model.named_modules(prefix="model")}
    for receiver in map(receiver_of, reversed(frames)):
        if isinstance(receiver, nn.Module) and id(receiver) in names:
            return f"the {type(receiver).__name__} at {names[id(receiver)]}"
        if isinstance(receiver, TrainerCallback):
            return f"the callback {type(receiver).__name__}"
        if hasattr(receiver, "param_groups"):
            return f"the optimizer {type(receiver).__name__}, which optim= chooses"
    return f"the loss of {type(trainer).__name__}"


def _changed_settings(args: Any, frames: list[FrameType]) -> list[str]:
    """Those that the running code names, and that do not have their defaults."""
    named = {name for frame in frames for name in frame.f_code.co_names}
    return [
        f"{field.name}={getattr(args, field.name)!r}"
        for field in dataclasses.fields(args)
        if field.name in named
        and isinstance(field.default, (bool, int, float, str, type(None)))
        and getattr(args, field.name) != field.default
    ]
