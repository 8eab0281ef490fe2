"""What an optimizer of 16-bit weights sees in a trace. `base.optimizer_methods` has the rule."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from amppass.capture.base import Rules, Widening
from amppass.capture.parts import Rule
from amppass.capture.recording import TraceContext


class HalfWeights(Rule):
    def register(self, rules: Rules) -> None:
        rules.widening = lambda: _Casts(self._context)


class _Casts(Widening):
    def __init__(self, context: TraceContext) -> None:
        super().__init__()
        self._provenance = context.provenance
        self._is_converting = False
        self._provenance.view = self._view

    def _view(self) -> str | None:
        return "converts" if self._is_converting else "wide" if self.is_on else None

    @contextlib.contextmanager
    def _converting(self) -> Iterator[None]:
        self._is_converting = True
        try:
            yield
        finally:
            self._is_converting = False

    def widen(self, stored: Tensor) -> Tensor:
        with self._converting():
            return stored.float()

    def write_back(self, stored: Tensor, wide: Tensor) -> None:
        with self._converting():
            stored.copy_(wide)

    def narrow(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        with self._converting():
            return wide.to(dtype)
