"""Saving and restoring the generators that a graph draws from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from amppass import _torch, ir


class RandomState:
    def __init__(self, program: ir.Program, always: bool = False) -> None:
        """With `always`, it covers the CPU's generator even if no node draws yet."""
        drawn = _torch.pytree.tree_leaves([ir.val(n) for n in program.nodes if ir.is_random(n)])
        devices = {value.device for value in drawn if isinstance(value, torch.Tensor)}
        self._generators = [
            *([torch.default_generator] if devices or always else []),
            *(torch.cuda.default_generators[d.index] for d in devices if d.type == "cuda"),
            *(c for c in program.constants.values() if isinstance(c, torch.Generator)),
        ]

    def save(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]

    def restore(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)
