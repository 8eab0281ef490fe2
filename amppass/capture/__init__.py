"""Turns a Python function into a functional graph, with guards before it and effects after it.

The layers are `base`, `guards`, `recording`, `symbolic`, `state`, `replay`, `opaque` and `rules`,
and each imports only those before it. `tracer` builds their parts and runs the step.
"""

from __future__ import annotations

from typing import Any

from amppass.capture.base import History, Restart, active_rules, is_capturing
from amppass.capture.guards import Miss
from amppass.capture.replay import Call, Effect, Host, When
from amppass.capture.tracer import Request, Trace, Tracer
from amppass.options import Options


def note_window() -> None:
    """Called in a step whose gradients are summed in `.grad`: an overflow drops the whole sum."""
    if rules := active_rules():
        rules.note_window()


def capture(function: Any, request: Request, options: Options, history: History) -> Trace:
    """Trace one call, changing nothing."""
    concrete, history.tried = set(history.concrete), []
    while True:
        structure = history.structure()
        try:
            trace = Tracer(function, request, options, history).trace()
        except Restart as restart:  # each rules out a stand-in, so this ends
            history.concrete.update(restart.args)
            if history.structure() != structure:
                request.journal.void_answers()
            continue
        except BaseException:
            history.concrete = concrete
            raise
        if trace.raises:  # so the stand-ins were not to blame
            history.concrete = concrete
        return trace
