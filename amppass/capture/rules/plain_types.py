"""Shadows of `type` and `isinstance`, to which a stand-in is of the type that it stands for."""

from __future__ import annotations

import sys
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import is_capturing
from amppass.capture.guards import Pending, Proxy
from amppass.capture.rules.type_override import type_override
from amppass.capture.symbolic import Format, Number

_EXAMPLES: dict[type, Any] = {torch.SymInt: 2, torch.SymFloat: 2.0, torch.SymBool: True}
_PLAIN: dict[type, type] = {kind: type(example) for kind, example in _EXAMPLES.items()}
_PLAIN |= {_torch.FakeTensor: torch.Tensor, Format: str}


def _plain_type(value: Any) -> type:
    kind = type(value)
    if not is_capturing():  # another thread shares the globals that hold the shadows
        return kind
    if kind is Pending:
        value.amppass_on_use()
    return value.__class__ if issubclass(kind, (Number, Proxy)) else _PLAIN.get(kind, kind)


def _type(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 3:  # a new class belongs to the module of the code that makes it
        args = *args[:2], {"__module__": sys._getframe(2).f_globals.get("__name__"), **args[2]}
    found = _plain_type(*args) if len(args) == 1 else type(*args, **kwargs)
    return SHADOWS["type"] if found is type and is_capturing() else found


def _isinstance(value: Any, kinds: Any, /) -> bool:
    if type(value) is Pending:
        _plain_type(value)
    return isinstance(value, kinds) or (
        type(value) in _EXAMPLES and isinstance(_EXAMPLES[type(value)], kinds)
    )


SHADOWS = {"type": type_override(type, _type), "isinstance": _isinstance}
