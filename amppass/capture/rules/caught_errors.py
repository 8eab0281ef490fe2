"""Notices an error that a stand-in has caused, if the step catches it.

Code in C has no hook, and rejects a stand-in with a `TypeError`. The step's `except` would then
take a path that it never takes in plain PyTorch. A bare `except` would swallow a `Restart` too.
Only a trace function sees these, so one is set while a frame runs that may catch them.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from amppass.capture.base import PROGRAM, History, Restart, names_in, owner
from amppass.capture.replay import is_deliberate


class CaughtErrors:
    def __init__(self, history: History) -> None:
        self._history = history
        # Each that has reached such a frame, by its place and its text.
        self.errors: dict[tuple[str, int, str], BaseException] = {}
        self._frames: set[FrameType] = set()
        self._other_tracer: Any = None

    def watch(self, frame: FrameType) -> None:
        """The frame is about to run."""
        if owner(frame) in PROGRAM and names_in(frame.f_code).catches_type_errors:
            if not self._frames:
                self._other_tracer = sys.gettrace()
                sys.settrace(_ignore)
            self._frames.add(frame)
            frame.f_trace, frame.f_trace_lines = self._note, False

    def _note(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._frames == {frame}:
            self.close()
        elif event == "return":
            self._frames.discard(frame)
        elif event == "exception" and isinstance(error := arg[1], (TypeError, Restart)):
            key = frame.f_code.co_filename, frame.f_lineno, str(error)
            error = error.with_traceback(arg[2])
            is_known = key in self._history.own_errors or is_deliberate(error)
            if isinstance(error, Restart) or not is_known:
                self.errors[key] = error
        return self._note

    def close(self) -> None:
        if self._frames:
            self._frames.clear()
            sys.settrace(self._other_tracer)


def _ignore(*_: Any) -> None:
    """A frame's own trace function is called only while the thread has one too."""
