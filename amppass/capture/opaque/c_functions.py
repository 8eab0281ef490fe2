"""Finds the functions written in C that must not run in a trace, for their state or effects."""

from __future__ import annotations

import contextvars
import datetime
import io
import random
import sys
import threading
from types import FrameType
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import PROGRAM, Owner, cannot_follow, module_owner, owner, stack
from amppass.capture.guards import Reachable
from amppass.capture.opaque.escalation import Escalation
from amppass.capture.symbolic import AS_A_FORMAT, TOKEN

_AFTER = "Wrap that call in amppass.host, which makes it after the graph, on real values."
_BEFORE = "Do that before the call, and pass the result as an argument."
OUTSIDE = "Do that outside the step, or in an amppass.host function if the step needs no result."
# Modules written in C whose functions reach outside the process's Python state.
_IMPURE_MODULES = {
    "time": ("reads the clock or sleeps", OUTSIDE),
    **dict.fromkeys(
        ("posix", "nt", "io", "_io", "_csv", "_sqlite3"), ("uses files or the system", OUTSIDE)
    ),
    **dict.fromkeys(
        ("_socket", "select", "_posixsubprocess"), ("talks to another process", _AFTER)
    ),
}
_HARMLESS = set("fspath getpid _path_normpath _path_splitroot_ex cpu_count text_encoding".split())
_HARMLESS |= {"exc_info", "exception"}
# These open a file in C, where no hook sees it.
_FILE_READERS = ("fromfile", "from_file", "imread")
# These would pad or change the token in a string, and not the text that it stands for.
_TEXT_LAYOUT = set("ljust rjust center zfill expandtabs upper title swapcase".split())
_STATELESS = (contextvars.ContextVar, type(threading.Lock()), type(threading.RLock()))
# Modules that do their own business while the step runs, on the first call alone.
BYSTANDERS = (
    "importlib",
    "_frozen_importlib",
    "warnings",
    "_py_warnings",
    "linecache",
    "sympy",
    "torch.fx.experimental",
    _torch.SYMPY_MODULE,
    "logging",
    "torch.distributed.tensor",
    "torch.distributed.device_mesh",
)


class CFunctions:
    def __init__(self, reachable: Reachable, escalation: Escalation) -> None:
        self._reachable, self._escalation = reachable, escalation

    def check(self, frame: FrameType, function: Any) -> None:
        """Raising here keeps the function from running."""
        if owner(frame) in PROGRAM:
            self._escalation.builtin = frame, frame.f_lasti, function
        if owner(frame) is Owner.USER and _may_have_state(function):
            self._escalation.try_builtin(function, has_effect=True)
        problem = self._problem(function)
        # A trace that is given up would never release the lock.
        takes_lock = function.__name__ == "acquire"
        if problem is None and not takes_lock:
            return
        for caller in stack(frame):
            if caller.f_globals.get("__name__", "").startswith(BYSTANDERS):
                return
            if owner(caller) is not Owner.STDLIB:
                if owner(caller) in PROGRAM and problem:
                    action = f"The step {problem[0]} ({function.__qualname__})."
                    cannot_follow(action, problem[1], has_effect=True)
                elif owner(caller) in PROGRAM:
                    self._escalation.into_library(has_effect=True)
                return

    def _problem(self, function: Any) -> tuple[str, str] | None:
        holder, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        kind = type(holder)
        if name in _FILE_READERS:
            return _IMPURE_MODULES["io"]
        if kind is str and name in _TEXT_LAYOUT and TOKEN.search(str(holder)):
            return "lays out a string that holds a value from the graph", AS_A_FORMAT
        if kind is type(sys):
            if name in ("print", "input", "breakpoint"):
                return "uses the terminal", _AFTER
            return None if name in _HARMLESS else _IMPURE_MODULES.get(holder.__name__)  # type: ignore[union-attr]
        if issubclass(kind, random.Random):
            return "draws from Python's random generator", _BEFORE
        if holder is datetime.datetime or holder is datetime.date:
            return _IMPURE_MODULES["time"] if name in ("now", "utcnow", "today") else None
        sealed = self._reachable.sealed.get(id(holder))
        if issubclass(kind, io.IOBase) and holder in (sys.stdout, sys.stderr):
            return "uses a file", _AFTER
        if issubclass(kind, torch.Generator):
            return "reads or sets the state of a generator", OUTSIDE
        if sealed and not issubclass(kind, _STATELESS):
            return f"calls into {sealed.path}, whose state amppass cannot see", OUTSIDE
        return None


def _may_have_state(function: Any) -> bool:
    """Of a module's function in C. With no arguments, it can only read or change some state."""
    module, name = str(function.__module__), function.__name__
    if function.__module__ is None or name in _HARMLESS or module.startswith("numpy"):
        return False
    takes_nothing = function.__text_signature__ == "($module, /)"
    return takes_nothing or module == "gc" or module_owner(module) in PROGRAM
