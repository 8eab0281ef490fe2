"""Turns a Python function into a functional graph, with guards before it and effects after it."""

from __future__ import annotations

from typing import Any

from amppass.capture.base.frames import running_tracer
from amppass.capture.base.history import History, Restart
from amppass.capture.guards.builder import Miss
from amppass.capture.replay.host_calls import Host
from amppass.capture.replay.reconstruction import Call
from amppass.capture.replay.side_effects import Effect, When
from amppass.capture.tracer import Request, Trace, Tracer
from amppass.options import Options

__all__ = [
    "Call",
    "Effect",
    "History",
    "Host",
    "Miss",
    "Request",
    "Trace",
    "When",
    "capture",
    "running_tracer",
]


def capture(function: Any, request: Request, options: Options, history: History) -> Trace:
    """Trace one call, changing nothing."""
    concrete, history.tried = set(history.concrete), []
    while True:
        try:
            trace = Tracer(function, request, options, history).trace()
        except Restart:  # each rules out a stand-in, so this ends
            continue
        except BaseException:
            history.concrete = concrete
            raise
        if trace.raises:  # so the stand-ins were not to blame
            history.concrete = concrete
        return trace
