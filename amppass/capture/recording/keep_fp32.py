"""The `keep_fp32` option, matched against the modules and ops of a trace."""

from __future__ import annotations

import fnmatch
import warnings
from typing import Any

from torch import nn

from amppass import _torch
from amppass.capture.guards import Guards, Source
from amppass.options import is_aten_op


class KeepFp32:
    def __init__(self, entries: tuple[Any, ...], modules: list[tuple[nn.Module, Source]]) -> None:
        self._entries = [entry for entry in entries if not is_aten_op(entry)]
        self._ops = {_torch.op_name(op) or op.__name__ for op in entries if is_aten_op(op)}
        # Grows while the step runs.
        self._modules = modules
        self._indexed = 0
        # By id: the module's names in `named_modules()` of the models that hold it, longest first.
        self._names: dict[int, list[str]] = {}
        self._kept: set[int] = set()
        self._matched: set[int] = set()

    def _index(self) -> None:
        fresh, self._indexed = self._modules[self._indexed :], len(self._modules)
        for root, source in fresh:
            if id(root) in self._names:
                continue
            variable = source.path.rpartition(".")[2]
            for name, module in root.named_modules(remove_duplicate=False):
                names = self._names.setdefault(id(module), [])
                names += [name or variable, f"{variable}.{name}".rstrip(".")]
                matches = {i for i, e in enumerate(self._entries) if _matches(e, module, names)}
                if matches:
                    self._matched |= matches
                    self._kept.update(map(id, module.modules()))

    def name(self, module: nn.Module) -> str:
        self._index()
        return self._names.get(id(module), [type(module).__name__])[0]

    def reason(self, op_names: tuple[str, ...], modules: tuple[nn.Module, ...]) -> str | None:
        self._index()
        for name in self._ops.intersection(op_names):
            return f"keep_fp32 names aten.{name}"
        for module in modules if self._entries else ():
            if id(module) in self._kept or any(_matches(e, module, []) for e in self._entries):
                return f"keep_fp32 names {self.name(module)}"
        return None

    def finish(self, guards: Guards) -> None:
        """Guard the modules that were named as objects, and warn of a misspelt pattern."""
        self._index()
        named = set(map(id, self._entries))
        for module, source in self._modules:
            if id(module) in named:
                guards.require(f"{source} is {guards.constant(module)}", f"{source.path} changed")
        for index, entry in enumerate(self._entries):
            if isinstance(entry, str) and index not in self._matched:
                warnings.warn(f"keep_fp32 pattern {entry!r} matches no module", stacklevel=2)


def _matches(entry: Any, module: nn.Module, names: list[str]) -> bool:
    if isinstance(entry, str):
        return any(fnmatch.fnmatchcase(name, entry) for name in names)
    return isinstance(module, entry) if isinstance(entry, type) else module is entry
