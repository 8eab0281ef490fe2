"""Whether a call that has failed can be made again as plain PyTorch, for `fallback=True`."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import ir
from amppass.audit.interpreter import is_out_of_memory
from amppass.capture import CallValues
from amppass.errors import CaptureError
from amppass.runtime import checkpoint
from amppass.runtime.launch import Launcher
from amppass.runtime.state import State

# A graph is compiled, tuned and recorded as a CUDA graph within so many launches at one size.
_NEW_LAUNCHES = 3


class Fallback:
    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._launches = weakref.WeakKeyDictionary[Launcher, collections.Counter[Any]]()
        # A failure now would lie in the user's data, or may come after a write.
        self.is_ruled_out = False
        # That of a training library, if the step has taken its place.
        self.scaler: torch.amp.GradScaler | None = None

    def hand_over(self, state: State) -> None:
        """The library's scaler goes on from our scale, and expects it in the gradients so far."""
        scaler, self.scaler = self.scaler, None
        if scaler is None:
            return
        if state.scaling == "dynamic":
            scaler.load_state_dict(checkpoint.for_a_scaler(state))
        for gradient in state.owned.gradients():
            gradient.mul_(scaler.get_scale())

    def covers(self, error: Exception) -> bool:
        """Plain PyTorch needs more memory still, so running out of it is the caller's business."""
        if isinstance(error, CaptureError):
            return self._is_on
        return self._is_on and not (self.is_ruled_out or is_out_of_memory(error))

    def launch(self, launcher: Launcher, fetched: Sequence[Any], *args: Any) -> CallValues:
        """A compiled graph may fail between its writes, so a new one is checked for any."""
        if not self._is_on:
            return launcher.launch(fetched, *args)
        assert launcher.versions
        launches = self._launches.setdefault(launcher, collections.Counter())
        launches[launcher.versions.lengths] += 1
        is_new = launches[launcher.versions.lengths] <= _NEW_LAUNCHES
        written = _written(launcher, fetched) if is_new else []
        sizes, draws = list(map(_magnitude, written)), launcher.random_state.save()
        try:
            return launcher.launch(fetched, *args)
        except ir.Strayed:
            raise
        except Exception:
            is_untouched = is_new and all(map(torch.equal, sizes, map(_magnitude, written)))
            # Op by op, all writes come last. The other ranks cannot take back what was sent.
            is_untouched = is_untouched or not launcher.versions.backend.fuses
            self.is_ruled_out = not is_untouched or bool(launcher.program.exchanges)
            if not self.is_ruled_out:
                launcher.random_state.restore(draws)
            raise


def _written(launcher: Launcher, fetched: Sequence[Any]) -> list[Tensor]:
    program = launcher.trace.program
    targets = {write.args[0] for write in program.writes}
    places = zip(program.inputs, launcher.trace.inputs, strict=True)
    return [fetched[index] for node, index in places if node in targets]


def _magnitude(tensor: Tensor) -> Tensor:
    return tensor.detach().abs().sum(dtype=torch.float64).nan_to_num()
