"""Decides which calls are audited.

No clock has a say, so that ranks agree and a run can be repeated or resumed bit for bit.
"""

from __future__ import annotations

import dataclasses
import hashlib

from amppass import ir

# From call 100 on, the next audit comes before the run's age doubles.
FIRST_AUDITS, INTERVAL = (1, 10, 100, 200, 400, 800), 1_000
# An overflow has been repaired so many calls later, on a GPU too.
RETRY_DELAY = 5


def path_through(captured: ir.Program) -> str:
    """Equal for two traces that run the same lines in the same modules, whatever their sizes."""
    calls = (n for n in captured.nodes if n.op == "call_function" and ir.dtype_of(n))
    # Torch leaves out a slice that takes all of a fixed size, and no view rounds anything.
    forward = (n for n in calls if ir.notes(n).phase == "forward" and not ir.is_view(n))
    places = {(ir.module_of(n), ir.line_of(n).partition(": ")[2]) for n in forward}
    return hashlib.sha256(repr(sorted(places)).encode()).hexdigest()[:16]


@dataclasses.dataclass
class AuditSchedule:
    # How many calls have trained.
    calls: int = 0
    # The call that makes up for an audit that could measure nothing, or 0.
    retry: int = 0
    # The paths through the step that have been audited.
    paths: list[str] = dataclasses.field(default_factory=list)
    # The last call before which compact state was audited, or 0.
    of_state: int = 0

    def is_due(self, every: bool | int, path: str | None) -> bool:
        """`path` is None among ranks, which may take different ones but must audit together."""
        number = self.calls + 1
        if every is not True:
            return bool(every) and number % every == 0
        is_new = path is not None and path not in self.paths
        return is_new or number in (*FIRST_AUDITS, self.retry) or number % INTERVAL == 0

    def is_state_due(self, every: bool | int) -> bool:
        """For a call that updates. It makes up for the audits of those that only accumulate."""
        number, interval = self.calls + 1, INTERVAL if every is True else every
        is_first = every is True and any(self.of_state < n <= number for n in FIRST_AUDITS)
        return bool(every) and (is_first or number // interval > self.of_state // interval)

    def note_audit(self, path: str | None, has_measured: bool) -> None:
        if path is not None:
            self.paths = sorted({*self.paths, path})
            if not has_measured and self.retry != self.calls + 1:
                self.retry = self.calls + 1 + RETRY_DELAY
