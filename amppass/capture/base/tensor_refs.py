"""Finds the user's tensors again, without a reference to any of them.

A strong reference would keep a model alive, and `torch.utils.swap_tensors` rejects a tensor with a
weak one. So a parameter or a buffer goes by its slot in its module, which also outlasts
`load_state_dict(assign=True)`. Any other tensor goes by its memory.
"""

from __future__ import annotations

import weakref
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from amppass._torch.sharding import local_of
from amppass._torch.wrappers import has_own_dispatch

T = TypeVar("T")


class Home(NamedTuple):
    """A module with a table and a key, or a storage with a layout."""

    anchor: Any
    place: tuple[Any, ...]

    @property
    def is_slot(self) -> bool:
        return isinstance(self.anchor, nn.Module)

    def tensor(self) -> Tensor | None:
        """What lives here now."""
        if self.anchor is None:  # it has just been collected
            return None
        if not self.is_slot:
            dtype, *layout = self.place
            empty = torch.empty(0, dtype=dtype, device=self.anchor.device)
            return empty.set_(self.anchor, *layout) if self.anchor.nbytes() else None
        table, key = vars(self.anchor)[self.place[0]], self.place[1]
        found = table[key] if key in table else None  # noqa: SIM401  TorchScript's has no get()
        return local_of(found) if has_memory(found) else None


class WeakHome:
    """Holds neither the module nor the memory."""

    def __init__(self, home: Home) -> None:
        self._anchor, self._place, self.is_slot = weakref.ref(home.anchor), home.place, home.is_slot

    def __call__(self) -> Home:
        return Home(self._anchor(), self._place)


def has_memory(value: Any) -> bool:
    value = local_of(value)
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    is_wrapper = is_tensor and has_own_dispatch(type(value))
    return is_tensor and not is_wrapper and value.layout == torch.strided and not value.is_nested


def memory_of(tensor: Tensor) -> Home:
    """The same for `p` and `p.data`. A DTensor goes by its part on this rank."""
    tensor = local_of(tensor)
    layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
    return Home(tensor.untyped_storage(), layout)


class ByHome(Generic[T]):
    """A value for each home, for as long as its module or its memory lives."""

    def __init__(self) -> None:
        self._anchors: weakref.WeakKeyDictionary[Any, dict[Any, T]] = weakref.WeakKeyDictionary()

    def get(self, home: Home) -> T | None:
        return self._anchors.get(home.anchor, {}).get(home.place)

    def set(self, home: Home, value: T) -> None:
        self._anchors.setdefault(home.anchor, {})[home.place] = value

    def discard(self, home: Home) -> None:
        self._anchors.get(home.anchor, {}).pop(home.place, None)

    def items(self) -> list[tuple[Home, T]]:
        return [
            (Home(anchor, place), value)
            for anchor, values in self._anchors.items()
            for place, value in values.items()
        ]
