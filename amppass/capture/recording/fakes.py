"""The fake tensors that the step holds. Autograd needs each to be an object of its own.

Torch takes long to make one with symbolic sizes, and the layers of a model ask for the same ones.
So the first of each kind is kept, and the others are copied from it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.recording.subclasses import is_fake
from amppass.ir import Program
from amppass.ir.fake_results import Unrepeatable, kind_of


class Fakes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._first: dict[Any, Any] = {}

    def like(self, value: Tensor) -> Tensor:
        return self._kept(lambda: kind_of(value), lambda: self._program.fake_like(value))

    def view(self, op: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The result of a view op: a tensor, or a list of them."""
        fake = base if is_fake(base) else self._program.fake_like(base)

        def kind() -> Any:
            return op, kind_of((fake, fake.untyped_storage().nbytes(), args, *kwargs.items()))

        def make() -> Any:
            with self._program.faking():
                return op(fake, *args, **kwargs)

        return self._kept(kind, make)

    def _kept(self, kind: Callable[[], Any], make: Callable[[], Any]) -> Any:
        if torch.is_inference_mode_enabled():  # a copy would not be the same sort of tensor
            return make()
        try:
            key = kind()
        except Unrepeatable:
            return make()
        if key not in self._first:
            self._first[key] = make()
        first = self._first[key]
        is_single = isinstance(first, Tensor)
        return _torch.fake_twin(first) if is_single else list(map(_torch.fake_twin, first))
