"""Raises for an operand beyond its op's limits, in a call that could not stop for it.

That is a call on a GPU, for which the host does not wait, or one that exchanges with other ranks.
Its graph has skipped the update.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import weakref

import torch

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.passes.compare_exchanges import DEMAND
from amppass.runtime import probes
from amppass.runtime.auditor import Auditor
from amppass.runtime.call_report import CallReport
from amppass.runtime.host_copy import HostCopy
from amppass.runtime.kept_inputs import InputsGone
from amppass.runtime.state import State

logger = logging.getLogger(__name__)

# By the number of a call: its checks and its findings.
_Unread = dict[int, tuple[list[ir.OperandCheck], HostCopy]]


class LateOffenses:
    def __init__(self, name: str, state: State, auditor: Auditor) -> None:
        self._name, self._state, self._auditor = name, state, auditor
        self._under_way: collections.deque[CallReport] = collections.deque()
        # The same without the graphs, which would keep the step alive through its finalizer.
        self._unread: _Unread = {}
        weakref.finalize(self, _log_unread, name, self._unread)

    def add(self, report: CallReport) -> None:
        checks = report.launcher.suspects.checks
        if checks and not report.launcher.program.stops_on_offense:
            if report.number in self._unread:  # the call has been retried
                self._under_way.pop()
            self._under_way.append(report)
            self._unread[report.number] = checks, report.sent

    def forget(self) -> None:
        self._under_way.clear()
        self._unread.clear()

    def raise_for_arrived(self) -> None:
        """It does not wait for the device."""
        while self._under_way and self._under_way[0].sent.has_arrived:
            report = self._under_way.popleft()
            checks, _ = self._unread.pop(report.number)
            if report.findings.offense and not self._is_from_rounding(report):
                if DEMAND in checks[report.findings.offense - 1].limit.demand:
                    self._state.origins = self._state.origins.afresh()
                raise _error(self._name, report.number, checks, report.findings)

    def _is_from_rounding(self, report: CallReport) -> bool:
        """If so, a skip was the right answer, and what has caused it gets its repair."""
        launcher, findings = report.launcher, report.findings
        if findings.is_clean or not launcher.suspects.checks[findings.offense - 1].is_rounded:
            return False
        if not findings.fits:
            return True
        fetched = report.inputs.fetched()
        with contextlib.suppress(InputsGone, torch.OutOfMemoryError, ir.Strayed):
            _, [is_accepted] = launcher.replay(probes.operand_probe, fetched, self._state)
            if is_accepted:
                self._auditor.after_failure(launcher, fetched, len(launcher.trace.assumed))
            return is_accepted
        return False


def _error(name: str, call: int, checks: list[ir.OperandCheck], findings: ir.Findings) -> AmpError:
    outcome = f"That was in call {call} of {name}, which has written to no tensor of yours."
    return checks[findings.offense - 1].error(findings.offender, outcome)


def _log_unread(name: str, unread: _Unread) -> None:
    """No call has followed that could have raised. The collector may run this in anyone's trace."""
    with _torch.DisableTorchFunction(), _torch.disable_dispatch_modes():
        for call, (checks, sent) in unread.items():
            if not sent.can_be_read:
                return
            if (findings := ir.Findings.read(sent[0])).offense and findings.fits:
                logger.error("amppass: %s", _error(name, call, checks, findings))
