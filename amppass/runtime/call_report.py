"""What one call has found, on its way to the host, and what it takes to run the call again."""

from __future__ import annotations

import functools

from amppass import ir
from amppass.capture import CallValues
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.kept_inputs import KeptInputs
from amppass.runtime.launch import Launcher


class CallReport:
    def __init__(self, number: int, launcher: Launcher, call: CallValues, scaling: str) -> None:
        self.number, self.launcher, self.scaling = number, launcher, scaling
        tensors = (launcher.report(call, name) for name in ("findings", "spoiled"))
        self.sent = HostCopy(*(each for each in tensors if each is not None))
        self.inputs = launcher.keeper.keep(call.fetched)
        # Such a call has waited for its branches, and may hold all that an opaque call has made.
        if launcher.trace.assumed and self.findings.is_clean and not self.findings.offense:
            self.inputs = KeptInputs(0, {})

    @functools.cached_property
    def findings(self) -> ir.Findings:
        """This waits for the device, unless they have arrived."""
        return ir.Findings.read(self.sent[0])

    @property
    def spoiled(self) -> list[float]:
        """For each checked weight, whether the update has made it not finite."""
        return self.sent[1] if self.launcher.suspects.weights else []
