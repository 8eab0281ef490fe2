"""Brings small tensors to the host without making it wait for the device."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """Starts to copy tensors of one device. The host waits only if it reads them too early."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        self.is_asynchronous = device.type == "cuda"
        self._copies = [x.to("cpu", non_blocking=self.is_asynchronous) for x in tensors]
        self._arrival = (
            torch.cuda.current_stream(device).record_event() if self.is_asynchronous else None
        )

    @functools.cached_property
    def values(self) -> list[Any]:
        """Each tensor as Python numbers."""
        if self._arrival and not self._arrival.query():
            self._arrival.synchronize()
        return [each.tolist() for each in self._copies]
