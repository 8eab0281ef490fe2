"""The random generators of Python, NumPy and torch, which an opaque call may draw from."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

Restore = Callable[[], None]


def is_generator(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, random.Random) or str(kind.__module__).startswith("numpy.random")


def generator_of(function: Any) -> Any:
    """The generator that a function is a method of, or None."""
    holder = getattr(function, "__self__", None)
    return holder if is_generator(holder) else None


def global_generators() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [generator_of(each.random) for each in (random, numpy) if each]


def torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def saved(generators: Iterable[Any]) -> Restore:
    """Returns a function that puts them back into their present state."""
    restores = list(map(_saved, generators))

    def restore() -> None:
        for each in restores:
            each()

    return restore


def _saved(generator: Any) -> Restore:
    if hasattr(generator, "get_state"):
        return functools.partial(generator.set_state, generator.get_state())
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return functools.partial(generator.setstate, generator.getstate())
    if bits := getattr(generator, "bit_generator", None):
        return functools.partial(setattr, bits, "state", bits.state)
    return lambda: None
