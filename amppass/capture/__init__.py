"""Turns a Python function into a functional graph, with guards before it and effects after it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from amppass.capture.frames import running_tracer
from amppass.capture.guards import Miss
from amppass.capture.history import History, Restart
from amppass.capture.templates import Call
from amppass.capture.tracer import Trace, Tracer
from amppass.options import Options

__all__ = ["Call", "History", "Miss", "Trace", "capture", "running_tracer"]


def capture(
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: Options,
    history: History,
    answers: Sequence[int] = (),
) -> Trace:
    """Trace one call, changing nothing. `answers` settles its first branches on tensor data."""
    while True:
        # Each restart rules out a stand-in for good, so this ends.
        with contextlib.suppress(Restart):
            return Tracer(function, options, history, answers).trace(args, kwargs)
