"""`torch.FloatTensor(data)` and its like, which read their data in C++ where no mode sees it."""

from __future__ import annotations

import functools
import linecache
import types
from typing import Any

import torch
from torch import Tensor

from amppass.capture.base import PROGRAM, Names, Rules, owner
from amppass.capture.opaque import holds_opaque
from amppass.capture.recording import TraceContext
from amppass.capture.rules.scalar_arguments import needs_rewrite
from amppass.capture.rules.type_override import TypeOverride, type_override

_TYPED = {
    (module, name): kind
    for module in (torch, torch.cuda)
    for name, kind in vars(module).items()
    if type(kind) is type(torch.FloatTensor)
}
_NAMES = frozenset({"Tensor", *(name for _, name in _TYPED)})


class _Module(types.ModuleType):
    """Passes for a module, but for the attributes that it is given."""

    def __init__(self, module: types.ModuleType, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, __getattr__=functools.partial(getattr, module))


class LegacyConstructors:
    def __init__(self, context: TraceContext) -> None:
        self._context = context

    def register(self, rules: Rules) -> None:
        for module, name in _TYPED:
            rules.substitutes[f"{module.__name__}.{name}"] = self._override

    def shadows(self, frame: types.FrameType, names: Names) -> dict[str, Any]:
        """By name, what the globals are to hold while the code of a frame runs."""
        is_named = not _NAMES.isdisjoint(names.attributes | names.globals)
        if not (is_named and owner(frame) in PROGRAM and _calls_one(frame.f_code)):
            return {}
        shadows = {id(torch): self._torch, id(Tensor): self._torch.Tensor}
        held = {name: id(frame.f_globals.get(name)) for name in names.globals}
        return {name: shadows[value] for name, value in held.items() if value in shadows}

    @functools.cached_property
    def _torch(self) -> Any:
        def overrides(holder: Any) -> dict[str, Any]:
            return {
                name: self._override(kind) for (at, name), kind in _TYPED.items() if at is holder
            }

        others = {
            "Tensor": self._override(Tensor),
            "cuda": _Module(torch.cuda, overrides(torch.cuda)),
        }
        return _Module(torch, overrides(torch) | others)

    def _override(self, kind: Any) -> TypeOverride:
        def construct(*args: Any, **kwargs: Any) -> Tensor:
            if not (self._context.is_tracing() and _is_changing_data(args)):
                return kind(*args, **kwargs)
            if kind is Tensor:
                return torch.tensor(args[0], dtype=torch.get_default_dtype(), **kwargs)
            return torch.tensor(args[0], dtype=kind.dtype, device="cuda" if kind.is_cuda else "cpu")

        # `x.type(kind)` goes by this name.
        return type_override(kind, construct, f"{kind.__module__}.{kind.__name__}")


def _calls_one(code: types.CodeType) -> bool:
    """Most code names these as types, and is better off with the real ones."""
    lines = {line for _, _, line in code.co_lines() if line}
    return any("Tensor(" in linecache.getline(code.co_filename, line) for line in lines)


def _is_changing_data(args: tuple[Any, ...]) -> bool:
    """Ints and a `torch.Size` are a shape."""
    if len(args) != 1 or isinstance(args[0], (int, torch.SymInt, torch.Size)):
        return False
    return holds_opaque(args) or needs_rewrite(torch.tensor, args, {})
