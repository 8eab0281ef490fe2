"""What the step has changed: writes in the graph, and calls that repeat the rest after it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, fx

from amppass import ir, symbols
from amppass.capture.frames import refuse
from amppass.capture.places import MISSING, DictPlace, Place, SequencePlace
from amppass.capture.tables import Table, call_method
from amppass.capture.templates import Template, constant
from amppass.capture.tensors import Touched
from amppass.ir import aten

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class Effect:
    """A call of `function` after the graph has run."""

    function: Callable[..., Any]
    args: tuple[Template, ...]
    # It is part of the update, so a skipped call leaves it out. The host waits to know.
    needs_update: bool = False
    # The outputs of the graph that it stores.
    outputs: frozenset[int] = frozenset()
    # What a call does that leaves this effect out.
    instead: Effect | None = None


class Effects:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._program = tracer, tracer.program
        self._values, self._templates = tracer.values, tracer.templates
        self.effects: list[Effect] = []
        # Tensors whose `.grad` the step throws away unread.
        self.stale_grads: list[Template] = []
        self.creates_optimizer_state = False
        self._created = False
        self._proposals: dict[tuple[fx.Node, fx.Node | None], fx.Node] = {}

    def add(
        self,
        function: Callable[..., Any],
        *args: Template,
        needs_update: bool = False,
        stores: bool = True,
        instead: Effect | None = None,
    ) -> None:
        """`args` must have been planned since the last effect was added."""
        used = self._templates.take_used_outputs()
        outputs = used if stores else frozenset()
        self.effects.append(Effect(function, args, needs_update or self._created, outputs, instead))
        self._created = False

    def flush(self) -> None:
        """Turn the assignments that the step has made since the last flush into effects."""
        tracer = self._tracer
        of_update, state_tables = self._update_places()
        self._templates.take_used_outputs()  # those of results and of texts
        with self._templates.afresh():
            for key, place in list(tracer.slots.places.items()):
                if changes := place.changes(place.initial):
                    is_new = (place.initial.get(slot) is None for slot in changes)
                    self.creates_optimizer_state |= key in state_tables and any(is_new)
                    self._place(place, changes, key in of_update)
                    place.assigned.update(changes)
                    place.initial = place.read()
            for table in tracer.slots.visitor.unread:
                calls = table.amppass_access.calls if type(table) is Table else []
                while calls:
                    self.add(
                        call_method,
                        *map(self._templates.plan, (table, *calls.pop(0))),
                        stores=False,
                    )

    def finish(self) -> None:
        tracer = self._tracer
        tracer.tensors.check_hooks()
        self._check_arrays()
        self.flush()
        for touched in list(tracer.tensors.touched.values()):
            self._autograd_state(touched)
        self._rebindings()
        tracer.sparse.write_back()
        self._writes()

    def _check_arrays(self) -> None:
        for array, before, source in self._tracer.slots.visitor.arrays:
            if array.tobytes() != before.tobytes():
                refuse(
                    f"The step writes to the NumPy array {source.path}.",
                    "Keep the values in a tensor or a list, or write them through amppass.host.",
                    self._tracer.slots.line_that_mentions(source.path.rpartition(".")[2]),
                )

    def _update_places(self) -> tuple[set[int], set[int]]:
        """By id: all Python state of optimizers and schedulers, and the per-parameter tables."""
        owned, tables = {id(vars(each)) for each in self._tracer.schedulers.reached}, set[int]()
        for optimizer, _ in self._tracer.slots.visitor.optimizers:
            tables.update(map(id, (optimizer.state, *optimizer.state.values())))
            owned.update(
                map(id, (vars(optimizer), optimizer.param_groups, *optimizer.param_groups))
            )
        slots = self._tracer.slots
        holders = [source for _, source in slots.visitor.optimizers]
        holders += filter(
            None, map(slots.visitor.source_of, self._tracer.origins.updaters.values())
        )
        paths = {source.path for source in holders}
        inside = tuple(f"{path}{mark}" for path in paths for mark in ".[")
        for key, place in slots.places.items():
            path = place.source.path
            if (
                isinstance(key, int)
                and (path in paths or path.startswith(inside))
                and not self._is_in_model(path)
            ):
                owned.add(key)
        return owned | tables, tables

    def _is_in_model(self, path: str) -> bool:
        """An optimizer of the user's own may hold the model, whose state is not its own."""
        models = (source.path for _, source in self._tracer.slots.visitor.modules)
        return any(path == model or path.startswith(f"{model}.") for model in models)

    def _place(self, place: Place, changes: dict[Any, Any], of_update: bool) -> None:
        plan, holder = self._templates.plan, self._templates.source(place.source)
        is_state = of_update or place.source.path.endswith(("._buffers", "._parameters"))
        if isinstance(place, SequencePlace):
            gate = functools.partial(self._gate, is_state, of_update)
            if not isinstance(place.owner, set) and min(changes) >= len(place.initial):
                self.add(
                    place.extend,
                    holder,
                    plan(list(changes.values())),
                    needs_update=of_update,
                    stores=False,
                )
            else:
                items = plan(list(place.owner), list(place.original.values()), gate)
                self.add(place.refill, holder, items, needs_update=of_update)
            return
        reordered = isinstance(place, DictPlace) and place.is_reordered(place.initial)
        for key, value in changes.items():
            previous = place.original.get(key, MISSING)
            self._tracer.texts.note_key(key)
            # `if self.average is None` starts a running value, which a NaN would spoil for good.
            starts = previous is None and self._tracer.slots.is_read(place, key)
            gate = functools.partial(self._gate, is_state or starts, of_update)
            if reordered:
                self.add(place.store, holder, plan(key), constant(MISSING))
            is_gated = isinstance(value, Tensor) and isinstance(previous, Tensor)
            # That flag only tells a scheduler that step() has been called.
            is_flag = isinstance(key, str) and key == "_opt_called"
            waits = of_update and not (is_gated or is_flag)
            self.add(
                place.store, holder, plan(key), plan(value, previous, gate), needs_update=waits
            )

    def _gate(self, is_state: bool, in_optimizer: bool, node: fx.Node, previous: Any) -> fx.Node:
        """Keep the old value through a skip, if an assigned tensor is state and no mere record."""
        new, is_dense = ir.val(node), isinstance(previous, Tensor) and not previous.is_sparse
        old = self._values.input_of(previous, lift=False) if is_dense else None
        if not (is_state or self._looks_like_state(node, old)):
            return node
        if is_dense and self._tracer.slots.visitor.source_of(previous):
            old = self._values.input_of(previous, lift=True)
        if old and _alike(ir.val(old), new) and (in_optimizer or ir.dtype_of(old) == new.dtype):
            stored = self._propose(node, old)
        else:  # nothing could stand in its place, so the assignment itself is left out
            self._created, stored = True, self._program.emit(aten.clone.default, node)
            stored.meta.update(state=True, in_update=True)
        stored.meta["optimizer_state"] = in_optimizer
        return stored

    def _looks_like_state(self, node: fx.Node, old: fx.Node | None) -> bool:
        """It builds on its own old value, or copies or averages a tensor that is updated."""
        history, new = ir.ancestors(node), ir.val(node)
        inputs = [buffer for buffer in self._values.inputs if buffer.real.ndim]
        if old in history:
            # An item of a batch that is moved or converted builds on its old value too.
            is_same_kind = _alike(ir.val(old), new) and ir.dtype_of(old) == new.dtype
            return is_same_kind or any(b.input in history and b.real.requires_grad for b in inputs)
        return any(
            b.is_written and b.node in history and _alike(ir.val(b.node), new) for b in inputs
        )

    def _propose(self, new: fx.Node, old: fx.Node | None) -> fx.Node:
        """`old` is None for zeros."""
        program, value = self._program, ir.val(new)
        if (new, old) not in self._proposals:
            with program.before(program.output, like=new):
                kept = old or program.scalar(0, value.dtype, value.device)
                self._proposals[new, old] = program.emit(ir.propose, new, kept)
            self._proposals[new, old].meta["state"] = True
        return self._proposals[new, old]

    def _autograd_state(self, touched: Touched) -> None:
        tensor, slot = touched.tensor, touched.grad
        if tensor.is_leaf and tensor.requires_grad != touched.requires_grad:
            owner = self._templates.source(touched.source)
            self.add(Tensor.requires_grad_, owner, constant(tensor.requires_grad))
        if slot is None or (slot.read and tensor.grad is slot.initial):
            return
        owner = self._templates.source(touched.source)
        if not slot.read:
            self.stale_grads.append(owner)
        zeroed = slot.initial is not None and self._values.was_zeroed(slot.initial)
        kept = None if slot.cleared or zeroed else slot.initial

        def gate(node: fx.Node, _: Any) -> fx.Node:
            if kept is None:
                return self._propose(node, None)
            if kept.is_sparse or tensor.grad.is_sparse:  # type: ignore[union-attr]
                return self._gate(True, False, node, None)
            return self._propose(node, self._values.input_of(kept, lift=True))

        cleared = (
            Effect(setattr, (owner, constant("grad"), constant(None))) if kept is None else None
        )
        self.add(
            setattr,
            owner,
            constant("grad"),
            self._templates.plan(tensor.grad, kept, gate),
            instead=cleared,
        )

    def _rebindings(self) -> None:
        for tensor, original in self._values.rebound.values():
            if self._values.is_abandoned(original):
                new = self._templates.output(
                    self._propose(self._values.read(tensor), original.input)
                )
                self.add(setattr, self._templates.plan(tensor), constant("data"), new)

    def _writes(self) -> None:
        slots = (touched.grad for touched in self._tracer.tensors.touched.values())
        grads = [slot.initial for slot in slots if slot and slot.read and slot.initial is not None]
        zeroed = {id(grad) for grad in grads if self._values.was_zeroed(grad)}
        written = [buffer for buffer in self._values.inputs if buffer.is_written]
        proposals = [
            self._propose(b.node, None if id(b.real) in zeroed else b.input) for b in written
        ]
        for buffer, proposal in zip(written, proposals, strict=True):
            assert buffer.input
            self._program.write(buffer.input, proposal)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and symbols.known_equal(tuple(a.shape), tuple(b.shape))


def restore_arrays(arrays: list[tuple[Any, Any, Any]]) -> None:
    for array, before, _ in arrays:
        if array.tobytes() != before.tobytes():
            array[...] = before
