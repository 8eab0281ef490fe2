"""All that a step carries from call to call."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import Tensor

from amppass.audit.schedule import AuditSchedule
from amppass.capture import History
from amppass.ir import PrecisionPlan
from amppass.options import DynamicScale
from amppass.runtime.origins import Origins
from amppass.runtime.owned_tensors import OwnedTensors, unnumbered

# After a batch with dead rows, so many calls without any still run packed, which saves a compile.
PATIENCE = 8
# Of the numbers by which compact state is rounded.
FIRST_SEED = 1234567890
# The 0-d inputs of a graph besides the scale's, each with the value that it starts from.
_COUNTERS: dict[str, Any] = {
    "skips": 0,
    "longest_skips": 0,
    "carried": True,
    "carried_fit": True,
    "is_last_attempt": True,
    "loss_sum": 0.0,
    "loss_count": 0.0,
    "rounding_seed": FIRST_SEED,
}
_DTYPES = {
    "loss_scale": torch.float32,
    "loss_sum": torch.float32,
    "loss_count": torch.float32,
    "origins": torch.float32,
    "carried": torch.bool,
    "carried_fit": torch.bool,
    "is_last_attempt": torch.bool,
    "schedule": torch.float64,
}


class State:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.owned, self.origins = OwnedTensors(), Origins()
        # How many calls of the open window have run.
        self.position = 0
        # The names of the sums that those calls have added to.
        self.open_sums: frozenset[str] = frozenset()
        # The schedulers that the step called with its last update, once it has made one.
        self.schedulers: list[weakref.ref[Any]] | None = None
        self.plan = PrecisionPlan()
        self.audits = AuditSchedule()
        # How many calls have trained since the last batch with rows to skip.
        self.calls_without_dead_rows = PATIENCE
        self.history = History()
        self.scaling = "none"
        self.schedule = DynamicScale()
        self._tensors: dict[str, Tensor] = {}
        self._override: dict[str, Tensor] = {}
        self.assign(**_COUNTERS)
        self.use_scale(None)

    def use_scale(self, description: DynamicScale | float | None) -> None:
        schedule = description if isinstance(description, DynamicScale) else DynamicScale()
        self.scaling = scaling_of(description)
        self.use_schedule(schedule)
        scale = schedule.init_scale if self.scaling == "dynamic" else description or 1.0
        self.assign(loss_scale=scale, clean_calls=0, budget=schedule.hysteresis)

    def use_schedule(self, schedule: DynamicScale) -> None:
        self.schedule = schedule
        self.assign(schedule=dataclasses.astuple(schedule)[1:])

    def match_sums(self, names: Container[str]) -> None:
        """A loaded sum may carry a number, as in `weight@2`, that its parameter no longer has."""
        sums = self.owned.sums
        for name in sorted(self.open_sums):
            if name.partition("#")[0] not in names and (plain := unnumbered(name)) != name:
                total = sums.pop(name)
                if plain in self.open_sums:
                    total = total + sums[plain].to(total.device)
                sums[plain], self.open_sums = total, self.open_sums - {name} | {plain}

    def _make(self, **values: Any) -> dict[str, Tensor]:
        with torch.inference_mode(False):
            return {
                name: send(
                    torch.tensor(value, dtype=_DTYPES.get(name, torch.int64), device="cpu"),
                    self.device,
                )
                for name, value in values.items()
            }

    def assign(self, **values: Any) -> None:
        """In place, since a CUDA graph holds the addresses."""
        for name, tensor in self._make(**values).items():
            if self._tensors.setdefault(name, tensor) is not tensor:
                self._tensors[name].copy_(tensor)

    def read(self, name: str) -> Any:
        """The value, whether or not it is overridden. This waits for the device."""
        return self._tensors[name].item()

    def on(self, device: torch.device) -> dict[str, Tensor]:
        """The tensors for a graph to read and update."""
        if device != self.device:
            self.device = device
            for table in (self._tensors, self._override):
                table.update({name: tensor.to(device) for name, tensor in table.items()})
        return self._tensors | self._override if self._override else self._tensors

    @property
    def is_overridden(self) -> bool:
        return bool(self._override)

    @contextlib.contextmanager
    def override(self, scale: float) -> Iterator[None]:
        """The graph gets a schedule that goes nowhere, and counters that are thrown away."""
        outer, still = self._override, (1, 1, 1, scale, scale, 1)
        self._override = self._make(loss_scale=scale, clean_calls=0, budget=1, schedule=still)
        try:
            yield
        finally:
            self._override = {name: tensor.to(self.device) for name, tensor in outer.items()}


def scaling_of(description: DynamicScale | float | None) -> str:
    return (
        "dynamic" if isinstance(description, DynamicScale) else "fixed" if description else "none"
    )


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
