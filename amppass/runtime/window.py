"""Whose gradients the open window holds, so that its update goes to those parameters."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from amppass import ir
from amppass.capture.base import Home, WeakHome
from amppass.errors import AmpError, CaptureError
from amppass.runtime.launch import Launcher
from amppass.runtime.state import State


class Window:
    """It knows nothing of the sums that have been loaded, until a call adds to them."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._sums: dict[str, ir.Summed] = {}
        self._anchors: dict[str, WeakHome] = {}

    def forget(self) -> None:
        self._sums, self._anchors = {}, {}

    def note_call(self, launcher: Launcher, fetched: Sequence[Any]) -> None:
        state = self._state
        if not launcher.program.only_accumulates:
            state.position, state.open_sums = 0, frozenset()
            return self.forget()
        state.position, state.open_sums = state.position + 1, state.open_sums | launcher.sums
        for name, summed in launcher.program.sums.items():
            if name not in self._sums or summed.is_updated:
                self._sums[name] = summed
        for name, home in _homes(launcher, fetched).items():
            self._anchors[name] = WeakHome(home)

    def absences(self, launcher: Launcher) -> Iterator[frozenset[tuple[str, int]]]:
        """Where a last call could make zeros for the sums that it lacks, the best guess first.

        Each is a set of parameters, with the backward pass in which each gets zeros.
        """
        lacking = self._state.open_sums - launcher.sums
        owners = {name.partition("#")[0] for name in lacking}
        parts = {name: name.partition("#") for name in self._state.open_sums}
        in_order = {n: (p, int(number or 0)) for n, (p, _, number) in parts.items() if p in owners}
        yield frozenset(self._sums[n][:2] if n in self._sums else at for n, at in in_order.items())
        yield frozenset(in_order.values())

    def require_same_model(self, launcher: Launcher, fetched: Sequence[Any], is_last: bool) -> None:
        for name, home in _homes(launcher, fetched).items() if self._anchors else ():
            if name not in self._anchors:
                continue
            find = self._anchors[name]
            if find().anchor is not None and find().anchor is not home.anchor:
                gc.collect()  # a model that the user has dropped may linger in a cycle
            if (earlier := find().anchor) is None and find.is_slot:
                self._drop(name)
            elif earlier is not None and earlier is not home.anchor:
                raise _refusal(launcher, f"{name} is another tensor in this call")
        if not is_last:
            return
        updated = {each.parameter for each in launcher.program.sums.values() if each.is_updated}
        for summed in self._sums.values():
            if summed.is_updated and summed.parameter not in updated:
                raise _refusal(launcher, f"this call does not update {summed.parameter}")
        if lacking := self._state.open_sums - launcher.sums:
            raise AmpError(
                f"The last call of this window makes no gradient to which the sum of "
                f"{min(lacking)} could be added. Give all calls of a window the same backward "
                "passes."
            )

    def _drop(self, parameter: str) -> None:
        """A module that is gone takes its gradients along, as it does in plain PyTorch."""
        for name, summed in self._sums.items():
            if summed.parameter == parameter:
                self._state.owned.sums[name].zero_()


def _homes(launcher: Launcher, fetched: Sequence[Any]) -> Mapping[str, Home]:
    return launcher.trace.lasting.homes(
        fetched, {s.parameter for s in launcher.program.sums.values()}
    )


def _refusal(launcher: Launcher, cause: str) -> CaptureError:
    return CaptureError(
        f"The open window holds the gradients of earlier calls, but {cause} "
        f"({ir.line_of(launcher.trace.program.output)}).\nAll calls of a window must train the "
        "same model. Compile a step for each model, or call flush() before you change it."
    )
