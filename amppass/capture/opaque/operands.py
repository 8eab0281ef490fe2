"""Plans what an opaque call is given: its arguments, and what the step has assigned so far."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from amppass import _torch
from amppass.capture.base import refuse
from amppass.capture.opaque.sites import Kind
from amppass.capture.opaque.watch import Slot
from amppass.capture.recording import TraceContext
from amppass.capture.replay import CallValues, Effects, Template, Templates, constant, once
from amppass.capture.state import (
    CONSTANTS,
    MISSING,
    ContainerProxy,
    SequenceSnapshot,
    Snapshot,
    Walker,
)
from amppass.capture.symbolic import is_scalar

_MOST_COPIED_ITEMS = 32


@dataclasses.dataclass
class Planned:
    """See `Site` for the templates."""

    # The step's own objects among the arguments, at any depth.
    operands: list[Any]
    arguments: Template
    writable: dict[int, Template | None]
    assignments: list[tuple[Template, Template]]
    # The function may reach state that the step does.
    shares_state: bool
    # The outputs of the graph that the templates read.
    outputs: list[int]


class Operands:
    def __init__(
        self, context: TraceContext, walker: Walker, templates: Templates, effects: Effects
    ) -> None:
        self._context, self._walker = context, walker
        self._templates, self._effects = templates, effects

    def plan(
        self, function: Any, args: Any, kwargs: dict[str, Any], kind: Kind, is_early: bool
    ) -> Planned:
        templates, pairs, copies = self._templates, list[tuple[Any, Any]](), dict[int, Any]()
        writable: dict[int, Template | None] = {}

        def copied(value: Any) -> Any:
            if id(value) not in copies:  # the function may compare two of them with `is`
                copies[id(value)] = make_copy(value)
            return copies[id(value)]

        def make_copy(value: Any) -> Any:
            sort, copy = type(value), value
            if issubclass(sort, (*CONSTANTS, str)) or is_scalar(value):
                return value
            if sort is ContainerProxy and value.amppass_access.is_changed:
                value.amppass_on_use()  # the real container does not have the change yet
            if self._is_data_set(value):
                pairs.append((value, value))
                return value
            if sort in (list, tuple):
                copy = sort(map(copied, value))
            elif sort is dict:
                copy = {key: copied(item) for key, item in value.items()}
            if issubclass(sort, Tensor):
                writable[len(pairs)] = original = templates.plan(value)
                copy = templates.define(object(), _private_copy(original, value.requires_grad))
            elif sort in (list, dict) or sort.__name__ == "ndarray":
                writable[len(pairs)] = None
            pairs.append((value, copy))
            return copy

        if kind not in (Kind.PROGRAM, Kind.DRAW) and type(function) is not object:
            function = templates.define(object(), constant(function))
        with templates.for_a_call(is_early) as outputs:
            given = [*map(copied, args)], {name: copied(each) for name, each in kwargs.items()}
            arguments = templates.plan((function, *given, [copy for _, copy in pairs]))
            shares_state = kind is Kind.PROGRAM or any(map(self._is_followed, pairs))
            assignments = self._assignments() if shares_state else []
        operands = [value for value, _ in pairs]
        return Planned(operands, arguments, writable, assignments, shares_state, sorted(outputs))

    def _is_data_set(self, value: Any) -> bool:
        """The call gets a long list itself, so that the items which it picks choose no trace."""
        snapshot = self._walker.snapshots.get(id(value))
        is_long = type(value) is list and len(value) > _MOST_COPIED_ITEMS
        return bool(
            is_long and snapshot and not (snapshot.assigned or snapshot.changes(snapshot.initial))
        )

    def _is_followed(self, pair: tuple[Any, Any]) -> bool:
        value, copy = pair
        return value is copy and id(value) in self._context.reachable.reached

    def _slot(self, snapshot: Snapshot, key: Any) -> Template:
        holder, name = self._templates.source(snapshot.source), self._templates.plan(key)
        return lambda call: Slot(type(snapshot), holder(call), name(call))

    def _assignments(self) -> list[tuple[Template, Template]]:
        of_update, found = self._effects.update_state()[0], []
        for identity, snapshot in list(self._walker.snapshots.items()):
            if identity not in of_update and not isinstance(snapshot, SequenceSnapshot):
                now = snapshot.read()
                for key in [*snapshot.assigned, *snapshot.changes(snapshot.initial)]:
                    value = self._templates.plan(now.get(key, MISSING))
                    found.append((self._slot(snapshot, key), value))
        return found

    def assign(self, slots: list[Slot], values: list[dict[str, list[Any]]]) -> None:
        """What a call has assigned, the step assigns."""
        for slot, (present,) in zip(slots, map(dict.values, values), strict=True):
            self._walker.reach_slot(self._snapshot_of(slot), slot.key)
            slot.store(present[0] if present else MISSING)

    def _snapshot_of(self, slot: Slot) -> Snapshot:
        for snapshot in self._walker.snapshots.values():
            if snapshot.owner is slot.owner and type(snapshot) is slot.kind:
                return snapshot
        refuse(
            f"An opaque call assigns {slot.key!r} of an object that the step reaches only later.",
            "Have that function return the value.",
        )


def _private_copy(original: Template, requires_grad: bool) -> Template:
    @once
    def build(call: CallValues) -> Tensor:
        tensor = original(call).detach()
        with _torch.autograd_restored(), torch.inference_mode(False):
            return tensor.requires_grad_(requires_grad).clone()

    return build
