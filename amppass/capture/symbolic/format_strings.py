"""Makes `"%.3f" % number` work on the trace's numbers.

`str.__mod__` asks a number for its value and offers no other hook. So for the time of the trace, a
format string is of a subclass, in slots and among the constants of the functions that are reached.
"""

from __future__ import annotations

import functools
import re
from types import CodeType
from typing import Any

from torch import Tensor

from amppass import _torch, symbols
from amppass.capture.base import active_rules
from amppass.capture.symbolic.scalars import Number

# What formatting gives in place of a text that is known only after the graph has run.
TOKEN = re.compile(r"<~amppass(\d+)~>")
AS_A_FORMAT = 'Give the width and the digits where the number is formatted, as in f"{loss:>9.3f}".'
_CONVERSION = re.compile(r"%(\(\w+\))?[-+ #0]*[\d.]*[deEfFgGi]")


class Format(str):
    __slots__ = ()

    def __mod__(self, values: Any) -> str:
        text, rules = str(self), active_rules()
        leaves = _torch.pytree.tree_leaves(values)
        if rules and any(
            type(x) is Number or isinstance(x, (Tensor, *symbols.SYMBOLIC)) for x in leaves
        ):
            return rules.strings.token(text.__mod__, values)
        return text % values


def as_format(text: str) -> str:
    return Format(text) if type(text) is str and _CONVERSION.search(text) else text


def with_formats(code: CodeType) -> CodeType:
    """The code itself if it has no format string."""
    return _with_formats(code, code.co_filename) or code


@functools.lru_cache(maxsize=8192)
def _with_formats(
    code: CodeType, filename: str
) -> CodeType | None:  # equal code may be in two files
    constants = tuple(
        with_formats(c) if isinstance(c, CodeType) else as_format(c) if isinstance(c, str) else c
        for c in code.co_consts
    )
    changed = any(new is not old for new, old in zip(constants, code.co_consts, strict=True))
    return code.replace(co_consts=constants) if changed else None
