"""What the step has changed: writes in the graph, and calls that repeat the rest after it."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.capture.base import refuse
from amppass.capture.guards import Pending, Source
from amppass.capture.recording import RealTensors, Touched, TraceContext, Values, tensors_in
from amppass.capture.replay.reconstruction import Template, Templates, constant, once
from amppass.capture.replay.strings import Strings
from amppass.capture.state import (
    MISSING,
    ContainerProxy,
    DictSnapshot,
    SequenceSnapshot,
    Snapshot,
    Walker,
)
from amppass.capture.symbolic import is_scalar
from amppass.ir import aten


class When(enum.Enum):
    """On which calls an effect happens. For all but the first kind, the host waits to know."""

    ALWAYS = enum.auto()
    # It starts a running value. A skipped call leaves it out if the value is not finite.
    UNSPOILED = enum.auto()
    # It creates state, which a skipped call must not.
    NOT_SKIPPED = enum.auto()
    # It is part of the update, which a call in mid-window does not make either.
    APPLIED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Effect:
    """A call of `function` after the graph has run."""

    function: Callable[..., Any]
    args: tuple[Template, ...]
    when: When = When.ALWAYS
    # The outputs of the graph that it stores. In mid-window, some of them do not count.
    outputs: frozenset[int] = frozenset()
    # What a call does that leaves this effect out.
    instead: Effect | None = None
    # All outputs that it uses.
    reads: frozenset[int] = frozenset()
    # It counts updates, so a window makes it once. A skip does not hold it back.
    counts_updates: bool = False
    # The scheduler that it steps. A skip holds that back only if the last update stepped it too.
    scheduler: Template | None = None
    # The id of the object that it assigns to in the trace, and the name or the id of the key.
    slot: tuple[int, Any] | None = None


class Effects:
    def __init__(
        self,
        context: TraceContext,
        tensors: RealTensors,
        values: Values,
        walker: Walker,
        templates: Templates,
        strings: Strings,
    ) -> None:
        self._context, self._reachable, self._tensors = context, context.reachable, tensors
        self._values, self._walker = values, walker
        self._templates, self._strings, self._program = templates, strings, context.program
        self.effects: list[Effect] = []
        # Tensors whose `.grad` the step throws away unread.
        self.stale_grads: list[Template] = []
        self.creates_optimizer_state = False
        self._created = False
        # By the place of an effect that assigns a number: the id of its holder, and its key.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._proposals: dict[tuple[fx.Node, fx.Node | None], fx.Node] = {}

    def add(
        self,
        function: Callable[..., Any],
        *args: Template,
        when: When = When.ALWAYS,
        stores: bool = True,
        instead: Effect | None = None,
        slot: tuple[int, Any] | None = None,
    ) -> None:
        """`args` must have been planned since the last effect was added."""
        used = self._templates.take_used_outputs()
        outputs = used if stores else frozenset()
        when = When.NOT_SKIPPED if self._created and when is not When.APPLIED else when
        self.effects.append(Effect(function, args, when, outputs, instead, used, slot=slot))
        self._created = False

    def call(
        self, function: Any, *args: Any, when: When = When.ALWAYS, sees_state: bool = True
    ) -> Template:
        """Put off a call until after the graph, with its arguments as they are now."""
        with self._context.internal():
            if sees_state:  # so the assignments that the step has made so far go first
                self.flush()
            arguments = self._templates.plan_now(args)
            result = once(lambda call: function(*arguments(call)))
            self.add(lambda _: None, result, when=when, stores=False)
        return result

    def note_scheduler(self, source: Source) -> None:
        """The last effect steps it."""
        scheduler = self._templates.source(source)
        self.effects[-1] = dataclasses.replace(self.effects[-1], scheduler=scheduler)

    def flush(self) -> None:
        """Turn the assignments that the step has made since the last flush into effects."""
        of_update, state_tables = self.update_state()
        self._templates.take_used_outputs()  # those of results and of texts
        with self._templates.afresh():
            for key, snapshot in list(self._walker.snapshots.items()):
                if changes := snapshot.changes(snapshot.initial):
                    is_new = (snapshot.initial.get(slot) is None for slot in changes)
                    self.creates_optimizer_state |= key in state_tables and any(is_new)
                    self._replay_changes(snapshot, changes, key in of_update)
                    snapshot.assigned.update(changes)
                    snapshot.initial = snapshot.read()
            for proxy in self._reachable.unread:
                calls = proxy.amppass_access.calls if type(proxy) is ContainerProxy else []
                while calls:
                    method, given = calls.pop(0)
                    args = map(self._templates.plan, (proxy, given))
                    self.add(_call_method, constant(method), *args, stores=False)

    def finish(self) -> None:
        self._tensors.check_hooks()
        self._check_arrays()
        # Those of an earlier flush must follow the gradients, whose flag will gate them.
        for proposal in self._proposals.values():
            self._program.output.prepend(proposal)
        self.flush()
        for touched in list(self._tensors.touched.values()):
            self._autograd_state(touched)
        self._rebindings()

    def _check_arrays(self) -> None:
        for array, before, source in self._reachable.arrays:
            if array.tobytes() != before.tobytes():
                if source.path not in self._context.history.opaque:
                    self._context.history.make_opaque(source.path, has_effect=True)
                refuse(
                    f"The step writes to the NumPy array {source.path}.",
                    "Keep the values in a tensor or a list, or write them through amppass.host.",
                    self._walker.line_that_mentions(source.path.rpartition(".")[2]),
                )

    def update_state(self) -> tuple[set[int], set[int]]:
        """By id: all Python state of optimizers and schedulers, and the per-parameter tables."""
        reachable = self._reachable
        owned, tables = {id(vars(each)) for each in reachable.schedulers}, set[int]()
        for optimizer, source in reachable.optimizers:
            state, groups = map(vars(optimizer).__getitem__, ("state", "param_groups"))
            if source.path not in self._context.history.outside:
                tables.update(map(id, (state, *state.values())))
            owned.update(map(id, (groups, *groups)))
        # An optimizer of the user's own may hold the model, whose state is not its own.
        optimizers, models = self._context.update_owners(), {at for _, at in reachable.modules}
        for key, snapshot in self._walker.snapshots.items():
            if snapshot.source.is_inside(optimizers) and not snapshot.source.is_inside(models):
                owned.add(key)
        return owned | tables, tables

    def _replay_changes(self, snapshot: Snapshot, changes: dict[Any, Any], of_update: bool) -> None:
        plan, holder = self._templates.plan, self._templates.source(snapshot.source)
        is_state = of_update or snapshot.source.name in _torch.MODULE_TENSOR_TABLES
        gate = functools.partial(self._gate, is_state, of_update)
        usually = When.APPLIED if of_update else When.ALWAYS
        if isinstance(snapshot, SequenceSnapshot):
            if not isinstance(snapshot.owner, set) and min(changes) >= len(snapshot.initial):
                added = plan(list(changes.values()))
                self.add(snapshot.extend, holder, added, when=usually, stores=False)
            else:
                items = plan(list(snapshot.owner), list(snapshot.original.values()), gate)
                self.add(snapshot.refill, holder, items, when=usually)
            return
        reordered = isinstance(snapshot, DictSnapshot) and snapshot.is_reordered(snapshot.initial)
        for key, value in changes.items():
            previous, when = snapshot.original.get(key, MISSING), usually
            self._strings.note_key(key)
            if type(value) is Pending and self._walker.is_tested(key):
                value.amppass_on_use()
            if reordered:
                self.add(snapshot.store, holder, plan(key), constant(MISSING))
            is_gated = isinstance(value, Tensor) and isinstance(previous, Tensor)
            if is_gated or (isinstance(key, str) and key == _torch.STEP_FLAG):
                when = When.ALWAYS
            elif not of_update and previous is None and tensors_in([value]):
                when = When.UNSPOILED if self._walker.is_read(snapshot, key) else when
            if previous is None or is_state:  # it has had a say in when the assignment is made
                self._walker.reads.count(snapshot, key)
            if is_scalar(value) and isinstance(key, str):
                self._numbers[len(self.effects)] = id(snapshot.owner), key
            start = len(self._context.literals)
            slot = id(snapshot.owner), key if type(key) is str else id(key)
            given = holder, plan(key), plan(value, previous, gate)
            self.add(snapshot.store, *given, when=when, slot=slot)
            if type(key) is str:
                self._context.file_literals(start, (snapshot.source.path, key))
            elif of_update:  # the new state of a parameter
                self._context.file_literals(start, (snapshot.source.path, ""))

    def count_updates(self, counters: set[tuple[int, str]]) -> None:
        """The numbers in these attributes belong to the update."""
        for index, slot in self._numbers.items():
            if slot in counters:
                self.effects[index] = dataclasses.replace(self.effects[index], counts_updates=True)

    def _gate(self, is_state: bool, in_optimizer: bool, node: fx.Node, previous: Any) -> fx.Node:
        """Keep the old value through a skip, if an assigned tensor is state and no mere record."""
        new, is_dense = ir.val(node), isinstance(previous, Tensor) and not previous.is_sparse
        old = self._values.input_of(previous, lift=False) if is_dense else None
        # The inner tensors of a wrapper make one value, so all of them stay or none does.
        is_state |= id(previous) in self._tensors.wholes
        if not (is_state or self._looks_like_state(node, old)):
            return node
        if is_dense and self._reachable.source_of(previous):
            old = self._values.input_of(previous, lift=True)
        # A 16-bit gradient that an optimizer stores as it is will be fp32, as its other state is.
        will_widen = in_optimizer and not (ir.notes(node).in_optimizer or ir.notes(node).view)
        if old and _alike(ir.val(old), new) and (will_widen or ir.dtype_of(old) == new.dtype):
            stored = self.propose(node, old)
        else:  # nothing could stand in its place, so the assignment itself is left out
            self._created, stored = True, self._program.emit(aten.clone.default, node)
            ir.notes(stored).state, ir.notes(stored).in_optimizer = True, in_optimizer
        ir.notes(stored).optimizer_state = in_optimizer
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

    def propose(self, new: fx.Node, old: fx.Node | None) -> fx.Node:
        """`old` is None for zeros."""
        program, value = self._program, ir.val(new)
        if (new, old) not in self._proposals:
            with program.before(program.output, like=new):
                ir.notes(program.origin).phase = "update"
                kept = old or program.scalar(0, value.dtype, value.device)
                self._proposals[new, old] = program.emit(ir.propose, new, kept)
            ir.notes(self._proposals[new, old]).state = True
        return self._proposals[new, old]

    def zeros_if_skipped(self, node: fx.Node, _: Any) -> fx.Node:
        return self.propose(node, None)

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

        def gate(node: fx.Node, old: Any) -> fx.Node:
            if kept is None:
                proposal = self.zeros_if_skipped(node, old)
                ir.notes(proposal).is_stale = not slot.read
                return proposal
            if old is MISSING or kept.is_sparse or tensor.grad.is_sparse:  # type: ignore[union-attr]
                return self._gate(True, False, node, None)
            return self.propose(node, self._values.input_of(old, lift=True))

        name = constant("grad")
        cleared = Effect(setattr, (owner, name, constant(None))) if kept is None else None
        grad = self._templates.plan(tensor.grad, kept, gate)
        self.add(setattr, owner, name, grad, instead=cleared, slot=(id(tensor), "grad"))

    def _rebindings(self) -> None:
        for tensor, original in self._values.rebound.values():
            if self._values.is_abandoned(original):
                new = self._templates.output(
                    self.propose(self._values.read(tensor), original.input)
                )
                self.add(setattr, self._templates.plan(tensor), constant("data"), new)
        for tensor, fake in self._tensors.replaced.values():
            holder = self._templates.plan(tensor)
            new = self._templates.output(self._gate(True, False, self._values.read(fake), None))
            self.add(setattr, holder, constant("data"), new)

    def write_inputs(self) -> None:
        """End the graph with a write to each input that the step has changed in place."""
        slots = (touched.grad for touched in self._tensors.touched.values())
        grads = [slot.initial for slot in slots if slot and slot.read and slot.initial is not None]
        plain = (each for grad in grads for each in _torch.wrappers.plain_tensors(grad))
        zeroed = set(map(id, filter(self._values.was_zeroed, plain)))
        written = [buffer for buffer in self._values.inputs if buffer.is_written]
        proposals = [
            self.propose(b.node, None if id(b.real) in zeroed else b.input) for b in written
        ]
        for buffer, proposal in zip(written, proposals, strict=True):
            assert buffer.input
            self._program.write(buffer.input, proposal)
        self._program.has_gate = True


def _call_method(method: Any, container: Any, args: tuple[Any, ...]) -> None:
    (getattr(type(container), method) if isinstance(method, str) else method)(container, *args)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.device == b.device and symbols.known_equal(tuple(a.shape), tuple(b.shape))
