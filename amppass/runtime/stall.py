"""Notices endless skipping, without making the host wait."""

from __future__ import annotations

import torch
from torch import Tensor

from amppass.errors import AmpError
from amppass.runtime.state import State

# The count is sent for on one such call and read on the next, long after it has arrived. All ranks
# keep the same beat, so they raise together.
CALLS_BETWEEN_LOOKS = 32


class StallWatch:
    def __init__(self, limit: int | None) -> None:
        self._limit, self._calls = limit, 0
        self._asked: tuple[Tensor, torch.cuda.Event | None] | None = None

    def before_call(self, state: State, name: str) -> None:
        self._calls += 1
        if self._limit is None or self._calls % CALLS_BETWEEN_LOOKS:
            return
        longest = self._answer()
        if longest > self._limit:
            state.assign(skips=0, longest_skips=0)
            raise AmpError(
                f"{name} skipped {longest} updates in a row, more than max_consecutive_skips="
                f"{self._limit}: its gradients are not finite (the loss scale is "
                f"{state.read('loss_scale'):g}). Look for NaN in the data or the weights, lower "
                "the learning rate, or keep the layer that overflows in fp32 with keep_fp32."
            )
        count = state.on(state.device)["longest_skips"]
        arrival = torch.cuda.Event() if count.is_cuda else None
        self._asked = count.to("cpu", non_blocking=count.is_cuda, copy=True), arrival
        if arrival:
            arrival.record(torch.cuda.current_stream(count.device))

    def forget(self) -> None:
        self._asked = None

    def _answer(self) -> int:
        asked, self._asked = self._asked, None
        if asked is None:
            return 0
        count, arrival = asked
        if arrival and not arrival.query():
            arrival.synchronize()
        return count.tolist()  # type: ignore[return-value]
