"""Lets an opaque call run in the middle of a trace, when the user's objects hold stand-ins."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from amppass import _torch
from amppass.capture.base import outside_capture
from amppass.capture.opaque.sites import Watcher
from amppass.capture.opaque.tripwire import Entangled, Tripwire, address_of
from amppass.capture.opaque.watch import Watch
from amppass.capture.recording import RealTensors, TraceContext, Values
from amppass.capture.state import MISSING, DictSnapshot, SequenceSnapshot, Snapshot, Walker


class RealState(Watcher):
    def __init__(
        self, context: TraceContext, tensors: RealTensors, values: Values, walker: Walker
    ) -> None:
        self._context, self._tensors, self._values = context, tensors, values
        self._walker = walker
        # By the id of a snapshot: what its object holds for the trace, while that is put away.
        self._put_away: dict[int, dict[Any, Any]] = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """The user's objects are as the call of the step found them."""
        with contextlib.ExitStack() as undo:
            for snapshot in reversed(self._walker.snapshots.values()):
                self._put_away[id(snapshot)] = snapshot.read()
                undo.callback(snapshot.restore, self._put_away[id(snapshot)])
                snapshot.restore(snapshot.original)
            for touched in self._tensors.touched.values():
                if touched.grad:
                    undo.callback(setattr, touched.tensor, "grad", touched.tensor.grad)
                    touched.tensor.grad = touched.grad.initial
            undo.enter_context(outside_capture())
            yield

    def run(self, function: Callable[[], Any], operands: Sequence[Any], watch: Watch) -> Any:
        inputs = {address_of(buffer.real): buffer.is_written for buffer in self._values.inputs}
        touched = self._tensors.touched.values()
        tripwire = Tripwire(inputs, {id(each.tensor) for each in touched if each.grad})
        histories = [(x, x.grad_fn) for x in operands if isinstance(x, Tensor)]
        logs = [
            (proxy.amppass_value, proxy.amppass_source) for proxy in self._context.reachable.unread
        ]
        saved: list[Snapshot] = [DictSnapshot(*each) for each in logs if isinstance(each[0], dict)]
        saved += [SequenceSnapshot(*each) for each in logs if isinstance(each[0], (list, deque))]
        try:
            with tripwire:
                result = function()
            own = {id(x) for x, history in histories if x.grad_fn is history}
            made = [*_torch.pytree.tree_leaves(result), *(x for x, _ in histories)]
            if any(isinstance(x, Tensor) and x.grad_fn and id(x) not in own for x in made):
                raise Entangled("makes a tensor that needs a gradient")
        except Entangled:
            tripwire.undo_writes()
            for snapshot in saved:
                snapshot.restore(snapshot.original)
            raise
        return result

    def note_lasting_changes(self) -> None:
        """The step has not named these slots yet, so it will find them as the call left them."""
        for snapshot in self._walker.snapshots.values():
            for key, value in snapshot.changes(snapshot.original).items():
                for table in (snapshot.original, snapshot.initial, self._put_away[id(snapshot)]):
                    table.pop(key, None) if value is MISSING else table.update({key: value})
