"""The line of the user's program that a guard or a branch stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import CodeType, FrameType

from amppass.capture.base.bytecode import names_in
from amppass.capture.base.frames import PROGRAM, Owner, describe_line, file_owner, owner, stack
from amppass.capture.base.registry import is_capturing

# Code and a line in it. The first line means that the code is about to run.
Position = tuple[CodeType, int]


def running_frame() -> FrameType | None:
    """The innermost frame of the user's own code, or else of a package."""
    in_package = None
    for frame in stack() if is_capturing() else ():
        if frame.f_code.co_filename == "<string>" and frame.f_code.co_name.startswith("__"):
            continue  # a dataclass's own method
        if owner(frame) is Owner.USER:
            return frame
        if in_package is None and owner(frame) in PROGRAM:
            in_package = frame
    return in_package


def running_position() -> Position | None:
    frame = running_frame()
    return frame and (frame.f_code, frame.f_lineno)


def running_line() -> str:
    position = running_position()
    return on_one_line(*position) if position else ""


def line_for(path: str, position: Position | None, program: Sequence[CodeType]) -> str:
    """A slot is guarded before the code that names it runs, so its line is found by its name."""
    if position and position[1] != position[0].co_firstlineno:
        return on_one_line(*position)
    own = sorted(program, key=lambda code: file_owner(code.co_filename) is not Owner.USER)
    names = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*?\]", "", path))
    for code in [position[0], *own] if position else own:
        lines = names_in(code).lines
        if line := next(filter(None, map(lines.get, reversed(names))), None):
            return on_one_line(code, line)
    position = position or next(((code, code.co_firstlineno) for code in own), None)
    return on_one_line(*position) if position else ""


def on_one_line(code: CodeType, line: int) -> str:
    place, _, source = describe_line(code.co_filename, line, code.co_name).partition("\n")
    return f"{place.strip()}: {source.strip()}" if source.strip() else place.strip()
