"""Brings small tensors to the host without making it wait for the device."""

from __future__ import annotations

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
        self._read: dict[int, Any] = {}

    @property
    def has_arrived(self) -> bool:
        return not self._arrival or self._arrival.query()

    @property
    def can_be_read(self) -> bool:
        """The host must not wait while a CUDA graph is recorded, as a finalizer might."""
        return not (self.is_asynchronous and torch.cuda.is_current_stream_capturing())

    def __getitem__(self, index: int) -> Any:
        """One of the tensors, as Python numbers."""
        if index not in self._read:
            if self._arrival and not self.has_arrived:
                self._arrival.synchronize()
            self._read[index] = self._copies[index].tolist()
        return self._read[index]
