"""A warning that points at the user's call of the step."""

from __future__ import annotations

import sys
import warnings

from amppass.capture.base import Owner, owner, stack


def warn(message: str) -> None:
    frames = enumerate(stack(sys._getframe()), 1)
    levels = (level for level, frame in frames if owner(frame) is not Owner.AMPPASS)
    warnings.warn(message, RuntimeWarning, stacklevel=next(levels, 1))
