"""Notices that training has stalled, without making the host wait."""

from __future__ import annotations

from collections.abc import Callable

from amppass.errors import AmpError
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.state import State
from amppass.runtime.warning import warn

# The count is sent for on one such call and read on the next, long after it has arrived. All ranks
# keep the same beat, so they raise together.
CALLS_BETWEEN_LOOKS = 32
SKIPS_THAT_STALL = 5
_IN_A_ROW = f"has skipped {SKIPS_THAT_STALL} updates in a row"
_OBSTACLES = {
    "floor": "skips updates, and its loss scale is at its floor, min_scale",
    "none": f"{_IN_A_ROW}, and has no loss scale to lower",
    "fixed": f"{_IN_A_ROW}, and its loss scale is fixed",
    "forward": f"{_IN_A_ROW} for an overflow that no loss scale cures",
}


class StallWarning:
    """Is told of each skip that no backoff can cure, and warns once for a run of them."""

    def __init__(self) -> None:
        self._in_a_row, self._has_warned = 0, False
        self._due: str | None = None
        self._is_armed = True

    def note_update(self) -> None:
        self._in_a_row, self._is_armed = 0, True

    def note_skip(self, obstacle: str) -> None:
        self._in_a_row += 1
        # A scale may stay at its floor, and each bad batch after that is no news.
        is_news = obstacle == "floor" and not self._has_warned
        if self._is_armed and (is_news or self._in_a_row >= SKIPS_THAT_STALL):
            self._due, self._is_armed, self._has_warned = _OBSTACLES[obstacle], False, True

    def warn(self, name: str, cause: Callable[[], str | None]) -> None:
        if self._due:
            obstacle, self._due = self._due, None
            why = f" The last skip was in {last}." if (last := cause()) else ""
            warn(f"Training has stalled: {name} {obstacle}.{why}")


class SkipLimit:
    """Raises after `max_consecutive_skips`."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._calls = limit, 0
        self._asked: HostCopy | None = None

    def before_call(self, state: State, name: str, cause: Callable[[], str | None]) -> None:
        self._calls += 1
        if self._limit is None or self._calls % CALLS_BETWEEN_LOOKS:
            return
        longest, self._asked = self._asked[0] if self._asked else 0, None
        if longest > self._limit:
            state.assign(skips=0, longest_skips=0)
            raise AmpError(
                f"{name} skipped {longest} updates in a row, more than max_consecutive_skips="
                f"{self._limit}: its gradients are not finite (the loss scale is "
                f"{state.read('loss_scale'):g}). Look for NaN in the data or the weights, lower "
                "the learning rate, or keep the layer that overflows in fp32 with keep_fp32."
                + (f"\nThe last skip was in {last}." if (last := cause()) else "")
            )
        self._asked = HostCopy(state.on(state.device)["longest_skips"].clone())

    def forget(self) -> None:
        self._asked = None
