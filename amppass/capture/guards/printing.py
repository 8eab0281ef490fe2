"""How the user would write a call that the guard code makes."""

from __future__ import annotations

import re

_SIGNS = dict(
    pair.split(":")
    for pair in "add:+ sub:- mul:* truediv:/ floordiv:// mod:% pow:** lt:< le:<= gt:> ge:>= "
    "eq:== ne:!= and_:& or_:| xor:^ lshift:<< rshift:>> matmul:@".split()
)
_LONGEST = 120


def spell(name: str, arguments: list[str]) -> str:
    if name in _SIGNS and len(arguments) == 2:
        text = f" {_SIGNS[name]} ".join(map(_grouped, arguments))
    elif name == "getitem":
        return f"{_grouped(arguments[0])}[{arguments[1]}]"
    else:
        text = f"{name}({', '.join(arguments)})"
    return text[:_LONGEST]


def _grouped(operand: str) -> str:
    return f"({operand})" if " " in re.sub(r"\(.*\)|\[.*\]", "", operand) else operand
