"""What the step has changed: writes in the graph, and assignments to repeat after it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from amppass import ir
from amppass.capture.frames import refuse
from amppass.capture.places import MISSING, DictPlace, Place, SequencePlace
from amppass.capture.standins import AppendOnly
from amppass.capture.templates import Template, constant, zeros_for
from amppass.capture.tensors import Touched
from amppass.capture.values import is_fake

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class Effect:
    """A call of `function` after the graph has run."""

    function: Callable[..., Any]
    args: tuple[Template, ...]
    # It is part of the update, so a skipped call leaves it out. The host waits to know.
    needs_update: bool = False


class Effects:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._program = tracer, tracer.program
        self._values, self._templates = tracer.values, tracer.templates
        self.effects: list[Effect] = []
        # Tensors whose `.grad` the step throws away unread.
        self.stale_grads: list[Template] = []
        self.creates_optimizer_state = False
        self._needs_update = False
        self._proposals: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._is_state = False

    def collect(self) -> None:
        tracer = self._tracer
        tracer.tensors.check_hooks()
        self._check_arrays()
        owned, state_tables = self._optimizer_places()
        for key, place in list(tracer.slots.places.items()):
            changes = place.changes(place.initial)
            if changes:
                holder = key if isinstance(key, int) else key[0]
                self.creates_optimizer_state |= holder in state_tables and any(
                    place.initial.get(slot) is None for slot in changes
                )
                self._place(place, changes, holder in owned)
        for stand_in in tracer.slots.visitor.unread:
            if type(stand_in) is AppendOnly and stand_in.amppass_added:
                self._add(
                    SequencePlace.extend,
                    self._templates.plan(stand_in),
                    self._templates.plan(stand_in.amppass_added),
                )
        for touched in list(tracer.tensors.touched.values()):
            self._autograd_state(touched)
        self._rebindings()
        self.effects += tracer.sparse.effects()
        self._writes()

    def _add(self, function: Callable[..., Any], *args: Template) -> None:
        self.effects.append(Effect(function, args, self._needs_update))
        self._needs_update = False

    def _check_arrays(self) -> None:
        for array, before, source in self._tracer.slots.visitor.arrays:
            if array.tobytes() != before.tobytes():
                name = source.path.rpartition(".")[2]
                refuse(
                    f"The step writes to the NumPy array {source.path}.",
                    "Keep the values in a tensor or a list, or write them after the call.",
                    self._tracer.slots.line_that_mentions(name),
                )

    def _optimizer_places(self) -> tuple[set[int], set[int]]:
        """By id: all that holds an optimizer's Python state, and its per-parameter tables."""
        owned, tables = set[int](), set[int]()
        for optimizer, _ in self._tracer.slots.visitor.optimizers:
            tables.update(map(id, (optimizer.state, *optimizer.state.values())))
            owned.update(
                map(id, (vars(optimizer), optimizer.param_groups, *optimizer.param_groups))
            )
        return owned | tables, tables

    def _place(self, place: Place, changes: dict[Any, Any], in_optimizer: bool) -> None:
        plan, holder = self._templates.plan, self._templates.source(place.source)
        self._is_state = in_optimizer or place.source.path.endswith(("._buffers", "._parameters"))
        if isinstance(place, SequencePlace):
            appended = not isinstance(place.owner, set) and min(changes) >= len(place.initial)
            items = list(changes.values()) if appended else list(place.owner)
            previous = MISSING if appended else list(place.initial.values())
            self._needs_update = in_optimizer
            items_again = plan(items, previous, None if appended else self._gate)
            self._add(place.extend if appended else place.refill, holder, items_again)
            return
        reordered = isinstance(place, DictPlace) and place.is_reordered(place.initial)
        for key, value in changes.items():
            previous = place.initial.get(key, MISSING)
            if reordered:
                self._add(place.store, holder, plan(key), constant(MISSING))
            # The flag only tells a scheduler that step() has been called.
            replaces_tensor = isinstance(value, Tensor) and isinstance(previous, Tensor)
            self._needs_update = in_optimizer and not replaces_tensor and not _is_flag(key)
            self._add(place.store, holder, plan(key), plan(value, previous, self._gate))

    def _gate(self, node: fx.Node, previous: Any) -> fx.Node:
        """Keep the old value through a skip, if an assigned tensor is state and not a mere record.

        It is state if it belongs to a module or an optimizer, builds on its own old value, or is
        a copy or an average of a tensor that the step updates.
        """
        new, old = ir.val(node), None
        comparable = isinstance(previous, Tensor) and not (is_fake(previous) or previous.is_sparse)
        if comparable and (previous.shape, previous.dtype, previous.device) == (
            new.shape,
            new.dtype,
            new.device,
        ):
            old = self._values.input_of(previous, lift=False)
        else:
            comparable = False
        if not self._is_state:
            history = ir.ancestors(node)
            updated = (b.node for b in self._values.inputs if b.is_written and b.real.ndim)
            if old not in history and not any(
                n in history and ir.val(n).shape == new.shape for n in updated
            ):
                return node
        if not comparable:
            self._needs_update = True
            return node
        return self._propose(node, old or self._values.input_of(previous, lift=True))

    def _propose(self, new: fx.Node, old: fx.Node | None) -> fx.Node:
        """`old` is None for zeros."""
        with self._program.before(self._program.output, like=new):
            key = new, old or zeros_for(self._program, new)
            if key not in self._proposals:
                self._proposals[key] = self._program.emit(ir.propose, *key)
        return self._proposals[key]

    def _autograd_state(self, touched: Touched) -> None:
        tensor, slot = touched.tensor, touched.grad
        if tensor.is_leaf and tensor.requires_grad != touched.requires_grad:
            owner = self._templates.source(touched.source)
            self._add(Tensor.requires_grad_, owner, constant(tensor.requires_grad))
        if slot is None or (slot.read and tensor.grad is slot.initial):
            return
        owner = self._templates.source(touched.source)
        if not slot.read:
            self.stale_grads.append(owner)
        zeroed = slot.initial is not None and self._values.was_zeroed(slot.initial)
        kept = None if slot.cleared or zeroed else slot.initial

        def gate(node: fx.Node, _: Any) -> fx.Node:
            if kept is not None and (kept.is_sparse or tensor.grad.is_sparse):  # type: ignore[union-attr]
                self._needs_update = True
                return node
            return self._propose(
                node, None if kept is None else self._values.input_of(kept, lift=True)
            )

        self._add(setattr, owner, constant("grad"), self._templates.plan(tensor.grad, kept, gate))

    def _rebindings(self) -> None:
        for tensor, original in self._values.rebound.values():
            if self._values.is_abandoned(original):
                new = self._templates.output(
                    self._propose(self._values.read(tensor), original.input)
                )
                self._add(setattr, self._templates.plan(tensor), constant("data"), new)

    def _writes(self) -> None:
        grads = [
            t.grad.initial for t in self._tracer.tensors.touched.values() if t.grad and t.grad.read
        ]
        zeroed = {id(grad) for grad in grads if grad is not None and self._values.was_zeroed(grad)}
        written = [buffer for buffer in self._values.inputs if buffer.is_written]
        proposals = [
            self._propose(b.node, None if id(b.real) in zeroed else b.input) for b in written
        ]
        for buffer, proposal in zip(written, proposals, strict=True):
            assert buffer.input
            self._program.write(buffer.input, proposal)


def _is_flag(key: Any) -> bool:
    return isinstance(key, str) and key == "_opt_called"


def restore_arrays(arrays: list[tuple[Any, Any, Any]]) -> None:
    for array, before, _ in arrays:
        if array.tobytes() != before.tobytes():
            array[...] = before
