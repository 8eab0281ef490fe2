"""Notices an error that a stand-in may have caused, if the step catches it.

Code in C has no hook, and rejects a stand-in with a `TypeError`. The step's `except` would then
take a path that it never takes in plain PyTorch. A bare `except` would swallow a `Restart` too.
Only a trace function sees these, so one is set while a frame runs that has an `except`.
"""

from __future__ import annotations

import re
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any

import torch

from amppass.capture.base import PROGRAM, Owner, Restart, names_in, owner
from amppass.capture.guards import Proxy
from amppass.capture.replay import is_deliberate
from amppass.capture.symbolic import Number

_STAND_INS = (Proxy, Number, torch.SymInt, torch.SymFloat)
# A stand-in has these protocols just if its value has them.
_OF_A_PROTOCOL = re.compile(r"is not (iterable|subscriptable|callable)|has no len|cannot unpack")


class CaughtErrors:
    def __init__(self) -> None:
        self._errors: dict[Any, tuple[BaseException, TracebackType]] = {}
        self._frames: set[FrameType] = set()
        self._other_tracer: Any = None

    @property
    def errors(self) -> dict[Any, BaseException]:
        """By the instruction at which each has reached such a frame."""
        return {key: error.with_traceback(where) for key, (error, where) in self._errors.items()}

    def watch(self, frame: FrameType) -> None:
        """The frame is about to run."""
        if frame.f_code.co_name == "__exit__" and frame.f_back and owner(frame.f_back) in PROGRAM:
            self._note(*sys.exc_info()[1:])  # it may swallow the error
        if owner(frame) in PROGRAM and names_in(frame.f_code).catches:
            if not self._frames:
                self._other_tracer = sys.gettrace()
                sys.settrace(_ignore)
            self._frames.add(frame)
            frame.f_trace, frame.f_trace_lines = self._on_event, False

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return" and self._frames == {frame}:
            self.close()
        elif event == "return":
            self._frames.discard(frame)
        elif event == "exception":
            self._note(*arg[1:])
        return self._on_event

    def _note(self, error: Any, where: Any) -> None:
        is_suspect = isinstance(error, TypeError) and where and _is_suspect(error, where)
        if is_suspect or (isinstance(error, Restart) and where):
            self._errors[where.tb_frame.f_code, where.tb_lasti] = error, where

    def close(self) -> None:
        if self._frames:
            self._frames.clear()
            sys.settrace(self._other_tracer)


def _is_suspect(error: TypeError, where: TracebackType) -> bool:
    """Libraries catch such errors all the time, and each suspect costs a few more traces."""
    if is_deliberate(error.with_traceback(where)) or _OF_A_PROTOCOL.search(str(error)):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(where)]
    is_at_hand = any(issubclass(type(each), _STAND_INS) for each in frames[-1].f_locals.values())
    is_named = any(kind.__name__ in str(error) for kind in _STAND_INS)
    return is_at_hand or is_named or Owner.USER in map(owner, frames)


def _ignore(*_: Any) -> None:
    """A frame's own trace function is called only while the thread has one too."""
