"""Whose code a frame runs, and how to refuse something at the user's line."""

from __future__ import annotations

import contextvars
import dis
import enum
import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import torch

from amppass import errors
from amppass.capture.base.registry import active_rules
from amppass.errors import CaptureError

_AMPPASS = os.path.dirname(errors.__file__) + os.sep
# These hold steps, so capture must follow their code as it does any library's.
_INTEGRATIONS = _AMPPASS + "integrations" + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep

# Packages that torch itself runs on. They count as part of the standard library.
_MACHINERY = ("typing_extensions", "sympy", "mpmath", "optree", "_distutils_hack")

# The refusals of the running capture. They count even if the step's own `except` swallows them.
refusals: contextvars.ContextVar[list[CaptureError]] = contextvars.ContextVar("refusals")


class Owner(enum.Enum):
    AMPPASS = enum.auto()
    TORCH = enum.auto()
    STDLIB = enum.auto()
    PACKAGE = enum.auto()
    USER = enum.auto()


# Code that is part of the program being trained, as opposed to the machinery under it.
PROGRAM = (Owner.PACKAGE, Owner.USER)


@functools.cache
def file_owner(filename: str) -> Owner:
    if filename.startswith(_AMPPASS):
        return Owner.PACKAGE if filename.startswith(_INTEGRATIONS) else Owner.AMPPASS
    if filename.startswith(_TORCH):
        return Owner.TORCH
    if installed := filename.partition(f"-packages{os.sep}")[2]:  # site- or dist-packages
        return Owner.STDLIB if installed.startswith(_MACHINERY) else Owner.PACKAGE
    return Owner.STDLIB if filename.startswith((_STDLIB, "<frozen")) else Owner.USER


def module_owner(name: str | None) -> Owner:
    if str(name).startswith("amppass.integrations."):
        return Owner.PACKAGE
    root = str(name).partition(".")[0]
    filename = getattr(sys.modules.get(root), "__file__", None)
    if filename:
        return file_owner(filename)
    return Owner.STDLIB if root in sys.stdlib_module_names else Owner.USER


def owner(frame: FrameType) -> Owner:
    filename = frame.f_code.co_filename
    if filename == "<string>":  # as are the methods that dataclass and namedtuple write
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("amppass.", "namedtuple_")):
            return Owner.AMPPASS if module.startswith("amppass.") else Owner.STDLIB
    return file_owner(filename)


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of the step that is being captured, innermost first."""
    frame = frame or sys._getframe(1)
    while frame and not (frame.f_code.co_name == "_run_step" and owner(frame) is Owner.AMPPASS):
        yield frame
        frame = frame.f_back


def caller() -> Owner | None:
    """Whose code has called ours."""
    return next((each for each in map(owner, stack()) if each is not Owner.AMPPASS), None)


def receiver_of(frame: FrameType) -> Any:
    """The object whose method a frame runs, or None."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first if hasattr(type(first), code.co_name) else None


def is_discarded() -> bool:
    """Whether the step throws away the result of the call that it is making."""
    frame = next(each for each in stack() if owner(each) is not Owner.AMPPASS)
    return next(instructions_left(frame)).opname == "POP_TOP"


def is_assigned_to_a_slice() -> bool:
    """Whether the result of what the step is doing goes straight into `x[a:b] = ...`."""
    frame = next(each for each in stack() if owner(each) is not Owner.AMPPASS)
    depth, has_slice = 0, False  # of the stack above that result
    for each in instructions_left(frame):
        if each.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return (each.opname, depth) == ("STORE_SLICE", 3) or (depth == 2 and has_slice)
        depth += dis.stack_effect(each.opcode, each.arg)
        has_slice |= each.opname == "BUILD_SLICE"
        if (depth < 1 and each.opname != "EXTENDED_ARG") or "JUMP" in each.opname:
            break
    return False


def instructions_left(frame: FrameType) -> Iterator[dis.Instruction]:
    return (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def describe_line(filename: str, line: int, function: str) -> str:
    """One entry of a traceback."""
    source = linecache.getline(filename, line).strip()
    return f'  File "{filename}", line {line}, in {function}\n    {source}\n'


def describe(frame: FrameType) -> str:
    return describe_line(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def innermost_line() -> str:
    """Describe the line of the program that is running, if there is one."""
    return next((describe(frame) for frame in stack() if owner(frame) in PROGRAM), "")


def refuse(problem: str, cure: str, where: str | None = None) -> NoReturn:
    """Raise `CaptureError`, by default at the lines of the program that are running."""
    if where is None:
        frames = [frame for frame in stack() if owner(frame) in PROGRAM]
        own = [frame for frame in frames if owner(frame) is Owner.USER]
        shown = dict.fromkeys(own[-1:] + own[:1] + frames[:1])
        where = "".join(map(describe, shown))
    error = CaptureError(f"{problem}\n{where}{cure}")
    refusals.get([]).append(error)
    raise error


def cannot_follow(problem: str, cure: str, has_effect: bool = False) -> NoReturn:
    """Trace again with a call around the running code opaque, or refuse if none can be."""
    if rules := active_rules():
        rules.escalation.escalate(stack(), has_effect)
    refuse(problem, cure)
