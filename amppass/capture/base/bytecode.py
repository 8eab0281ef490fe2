"""The names that a code object mentions, which bound the slots that it can reach."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_CELL_HANDLING = {"MAKE_CELL", "LOAD_CLOSURE"}
_FIELD = re.compile(r"{([\w.]+)")
_NUMBER_FORMATS = tuple("bcdeEfFgGnoxX%")
_PADDED_FIELD = re.compile(r"%(\(\w+\))?-?[\d*.]+[sra]|{[^{}]*:[^{}]*(\ds?}|{)")
_COVER_ARITHMETIC = {"Exception", "BaseException", "ValueError"}
_COVER_ARITHMETIC |= {"ArithmeticError", "OverflowError", "ZeroDivisionError"}
# Before Python 3.11, any `except` starts like that.
_BARE_EXCEPT = "PUSH_EXC_INFO" if sys.version_info >= (3, 11) else "POP_TOP", "POP_TOP"
_DOTTED_NAME = re.compile(r"[A-Za-z_][\w.]*")


@dataclasses.dataclass
class Names:
    attributes: set[str] = dataclasses.field(default_factory=set)
    globals: set[str] = dataclasses.field(default_factory=set)
    # Attributes and globals that are assigned or deleted.
    stored: set[str] = dataclasses.field(default_factory=set)
    # The first line on which each name occurs.
    lines: dict[str, int] = dataclasses.field(default_factory=dict)
    # Globals that the code uses for nothing but calls.
    called: set[str] = dataclasses.field(default_factory=set)
    # The x of each `x.__dict__`.
    opened: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    # It has a format with a width that a string would accept.
    pads: bool = False
    # It has an `except`, and that may catch an error of arithmetic.
    catches: bool = False
    catches_arithmetic: bool = False
    # The variables and attributes that it tests with `is`.
    tested: set[str] = dataclasses.field(default_factory=set)


def _strings(constants: tuple[Any, ...] | frozenset[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)
        elif isinstance(constant, str) and _DOTTED_NAME.fullmatch(constant):
            yield from constant.split(".")
        elif isinstance(constant, str):
            yield from fields_in(constant)


def fields_in(text: str) -> list[str]:
    """The attributes that a format string may read: `avg` in "{meter.avg:.2f}", and in "{avg}".

    Torch's modules fill the second form from their `__dict__`.
    """
    return [name for field in _FIELD.findall(text) for name in field.split(".") if name]


def pads(text: Any) -> bool:
    """Whether this is a format string that gives a string a width, as "%-9s" and "{:>9}" do."""
    return isinstance(text, str) and bool(_PADDED_FIELD.search(text))


def is_identity_test(following: Iterable[dis.Instruction]) -> bool:
    """Whether these instructions start by asking if a value `is` a constant, such as None."""
    kind = next((x.opname for x in following if x.opname not in ("LOAD_CONST", "EXTENDED_ARG")), "")
    return kind == "IS_OP" or kind.endswith("_NONE")


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    # A string may be on its way to getattr or attrgetter.
    names = Names(attributes=set(_strings(code.co_consts)))
    previous: Any = None
    line = code.co_firstlineno
    starts = dict(dis.findlinestarts(code))
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        kind, name = instruction.opname, instruction.argval
        line = starts.get(instruction.offset) or line
        if kind in _ATTRIBUTE_LOADS:
            names.attributes.add(name)
            if name == "__dict__":
                names.opened.add(previous[-1] if isinstance(previous, tuple) else previous)
        elif kind in _GLOBAL_LOADS:
            names.globals.add(name)
            # From Python 3.11 on, the low bit says that a call follows.
            if sys.version_info < (3, 11) or (instruction.arg or 0) & 1:
                names.called.add(name)
        elif kind in ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"):
            names.stored.add(name)
        elif kind == "IMPORT_NAME":
            names.imports.add(name)
        elif kind == "FORMAT_WITH_SPEC" or (kind == "FORMAT_VALUE" and (instruction.arg or 0) & 4):
            names.pads |= not (isinstance(previous, str) and previous.endswith(_NUMBER_FORMATS))
        # From Python 3.13 on, one instruction can load or store two locals.
        for each in name if "FAST" in kind and isinstance(name, tuple) else [name]:
            if isinstance(each, str) and "FREE" not in kind and kind not in _CELL_HANDLING:
                names.lines.setdefault(each, line)
        previous = name
    names.pads |= "format" in names.globals or any(map(pads, code.co_consts))
    for loaded, name in ((i, x.argval) for i, x in enumerate(instructions) if "LOAD" in x.opname):
        if is_identity_test(instructions[loaded + 1 : loaded + 3]):
            names.tested.update(name if type(name) is tuple else [name])
    kinds = [each.opname for each in instructions]
    has_bare_except = _BARE_EXCEPT in itertools.pairwise(kinds)
    names.catches_arithmetic = has_bare_except or not _COVER_ARITHMETIC.isdisjoint(code.co_names)
    names.catches = has_bare_except or any(kind.endswith("EXC_MATCH") for kind in kinds)
    return names
