"""The fp32 tensors that a step keeps beside the user's: master weights, and a window's sums."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir


class ByMemory:
    """A value for each tensor, for as long as its memory lives. `p` and `p.data` are one key."""

    def __init__(self) -> None:
        self._storages: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Any:
        return self._storages.get(tensor.untyped_storage(), {}).get(_place(tensor))

    def set(self, tensor: Tensor, value: Any) -> None:
        self._storages.setdefault(tensor.untyped_storage(), {})[_place(tensor)] = value


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _laid_out(value: Tensor, like: Tensor) -> Tensor:
    """A copy of `value`, with the dtype, device and strides of `like`."""
    with torch.inference_mode(False):
        made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        return made.copy_(value.detach())


class Companions:
    # One for all steps: two that train the same weights must see each other's small updates.
    _masters = ByMemory()

    def __init__(self) -> None:
        # The tensors that the traces have reached, by the name under which their master is saved.
        self.named: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        self.sums: dict[str, Tensor] = {}
        # The fp32 state of optimizers for 16-bit parameters, which loading a checkpoint narrows.
        self._optimizer_state: dict[str, Tensor] = {}
        # Wide copies from a state dict, which wait for the next call to find their tensors.
        self.loaded: dict[str, Tensor] = {}
        self._has_twins = False

    def master(self, stored: Tensor, like: Tensor, is_grad: bool) -> Tensor:
        master, version = self._masters.get(stored) or (None, None)
        # A tiny gradient rounds to zero, so the comparison in the graph would miss a zero_().
        if master is None or (is_grad and version != _torch.version(stored)):
            return self.set_master(stored, _laid_out(stored, like))
        if master.stride() != like.stride():
            return self.set_master(stored, _laid_out(master, like))
        return master

    def set_master(self, stored: Tensor, master: Tensor) -> Tensor:
        self._masters.set(stored, (master, _torch.version(stored)))
        return master

    def note_written(self, grad: Tensor) -> None:
        self.set_master(grad, self._masters.get(grad)[0])

    def note_replaced(self, name: str, new: Tensor) -> None:
        """A tensor that the step has assigned takes over the name of the old one."""
        if name not in self.named or self.named[name].data_ptr() != new.data_ptr():
            self.named[name] = new

    def sum(self, name: str, like: Tensor) -> Tensor:
        found = self.sums.get(name)
        if found is None or (found.stride(), found.device) != (like.stride(), like.device):
            self.sums[name] = _laid_out(torch.zeros(()) if found is None else found, like)
        return self.sums[name]

    def wide_copies(self) -> dict[str, Tensor]:
        """What the 16-bit tensors hold in full, by name."""
        copies = {name: wide.clone() for name, wide in self._optimizer_state.items()}
        for name, stored in self.named.items():
            if stored.dtype in ir.HALF_DTYPES and (found := self._masters.get(stored)):
                copies[name] = ir.follow(found[0], stored.detach())
        return copies | self.loaded

    def load(self, wide_copies: Mapping[str, Tensor], sums: Mapping[str, Tensor]) -> None:
        self._optimizer_state = {}
        self.loaded = {name: wide.detach().clone() for name, wide in wide_copies.items()}
        self._has_twins = any("@" in name for name in self.loaded)
        self.sums = {name: total.detach().clone() for name, total in sums.items()}

    def adopt_loaded(self) -> None:
        """Those for a model that no call has reached yet go on waiting."""
        for name, stored in self.named.items() if self.loaded else ():
            wide = self._take_loaded(name, stored)
            if wide is not None and stored.dtype in ir.HALF_DTYPES:
                self.set_master(stored, wide.to(stored.device))

    def _take_loaded(self, name: str, stored: Tensor) -> Tensor | None:
        """Models that share a variable are numbered by call order, so there the values decide."""
        if not self._has_twins:
            fits = name in self.loaded and self.loaded[name].shape == stored.shape
            return self.loaded.pop(name) if fits else None
        twins = (key for key in self.loaded if unnumbered(key) == unnumbered(name))
        match = next(
            (key for key in twins if torch.equal(self.loaded[key].to(stored), stored)), None
        )
        return None if match is None else self.loaded.pop(match)

    def prepare_optimizers(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Put optimizer state into the form that the graph needs. True if anything changed.

        A step count goes to its parameter's device, where the skip is decided. The state of a
        16-bit parameter becomes fp32, and gets back what `load_state_dict` has rounded away.
        """
        changed, names = False, {id(tensor): name for name, tensor in self.named.items()}
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                for key, value in state.items() if isinstance(parameter, Tensor) else ():
                    if isinstance(value, Tensor) and not value.is_sparse:
                        state[key] = self._prepared(
                            value, parameter, f"{names.get(id(parameter))}.{key}"
                        )
                        changed |= state[key] is not value
        return changed

    def _prepared(self, value: Tensor, parameter: Tensor, name: str) -> Tensor:
        if not value.ndim:
            value = value.to(parameter.device)
        if parameter.dtype not in ir.HALF_DTYPES or not value.is_floating_point():
            return value
        wide = self._take_loaded(name, value)
        if value.dtype in ir.HALF_DTYPES:
            wide = self._optimizer_state.get(name) if wide is None else wide
            if wide is not None and wide.shape == value.shape:
                value = ir.follow(wide.to(value.device), value)
            value = value.float()
        self._optimizer_state[name] = value
        return value


def unnumbered(name: str) -> str:
    """`model.weight` for `model.weight@2`."""
    return re.sub(r"@\d+", "", name)
