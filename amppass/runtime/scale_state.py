"""The loss scale and its schedule, as tensors that the graph reads and updates."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from amppass.options import DynamicScale


class ScaleState:
    def __init__(self, description: DynamicScale | float | None) -> None:
        self.is_dynamic = isinstance(description, DynamicScale)
        self.is_used = description is not None
        self.schedule = description if isinstance(description, DynamicScale) else DynamicScale()
        self.tensors: dict[str, Tensor] = {}
        self._device = torch.device("cpu")
        scale = self.schedule.init_scale if self.is_dynamic else description or 1.0
        self.assign(self.schedule, scale, 0, self.schedule.hysteresis)  # type: ignore[arg-type]

    def assign(self, schedule: DynamicScale, scale: float, clean_calls: int, budget: int) -> None:
        self.schedule = schedule
        numbers = dataclasses.astuple(schedule)[1:]
        self.tensors = {
            "loss_scale": self._tensor(scale, torch.float32),
            "clean_calls": self._tensor(clean_calls, torch.int64),
            "budget": self._tensor(budget, torch.int64),
            "schedule": self._tensor(numbers, torch.float64),
        }

    def _tensor(self, value: Any, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(value, dtype=dtype, device=self._device)

    def on(self, device: torch.device) -> dict[str, Tensor]:
        if device != self._device:
            self._device = device
            self.tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return self.tensors

    def read(self, name: str) -> Any:
        return self.tensors[name].item()
