"""Makes an opaque call, once in each call of the step.

The function gets copies of its tensors, lists and dicts. What it writes to them, or to a slot that
the step reads, is taken back and counts as one of its results. So the step commits that with its
own writes, at the end, and a trace that is made later in the call finds the state unchanged.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.capture.base import Entry, Journal, Key, has_memory, outside_capture
from amppass.capture.opaque import generators
from amppass.capture.opaque.forms import Form, Sort, generalized, take_apart
from amppass.capture.opaque.tripwire import Entangled
from amppass.capture.opaque.watch import Change, Slot, Watch, Watched, differs
from amppass.capture.replay import CallValues, Template
from amppass.capture.state import MISSING

# What a node answers in place of a form's number, if its call has used the step's own state.
HAS_CHANGED = -1


class Kind(enum.Enum):
    DRAW = enum.auto()  # from a generator of Python's or NumPy's
    PURE = enum.auto()  # it only computes, as NumPy does
    EFFECT = enum.auto()  # it reaches outside the process, or into an object that is not followed
    PROGRAM = enum.auto()  # a Python function of the program, which may share state with the step
    KERNEL = enum.auto()  # an op of torch's, which runs whenever the graph does


@dataclasses.dataclass
class Outcome:
    leaves: list[Any]
    form: Form
    error: Exception | None
    # The slots that it has assigned, in the order of their values among the results.
    assigned: list[Slot]
    # By place among the operands: the tensor that a kernel's derivative is taken for.
    sources: dict[int, Tensor]
    # Moves torch's generators to where the call has left them.
    advance: generators.Restore | None
    # The results that are views: each one's place, and that of its base among the operands.
    views: list[tuple[int, int]]
    # What it has changed in place, until a trace that shares those objects has made that again.
    changes: list[Change]


class Watcher:
    """Looks on while a call is made. A trace has more to look for."""

    def run(self, function: Callable[[], Any], operands: Sequence[Any], watch: Watch) -> Any:
        with watch.tripwire():
            return function()

    def note_lasting_changes(self) -> None:
        pass


_NO_WATCHER = Watcher()


@dataclasses.dataclass(eq=False)
class Site:
    """One opaque call of one trace."""

    key: Key
    kind: Kind
    is_repeatable: bool
    is_grad_enabled: bool
    is_early: bool
    # Makes the function, its arguments, its keywords, and the operands among those.
    arguments: Template
    # By place among the operands: what the function may write to, and for a tensor its original.
    writable: dict[int, Template | None]
    # What the step has assigned so far, and the state that the function may change.
    assignments: list[tuple[Template, Template]]
    watched: Watched
    # The forms that traces have been made for. A trace assumes a place in this list.
    forms: list[Form]
    # For a node: which outputs of the graph its operands are, and the trace's answers. The last of
    # those is the call's own form.
    outputs: list[int] = dataclasses.field(default_factory=list)
    answers: list[int] = dataclasses.field(default_factory=list)
    # A node of the graph would not see it, since torch leaves a mode while that handles an op.
    default_device: torch.device | None = dataclasses.field(default_factory=_torch.default_device)

    def outcome(
        self, journal: Journal, call: CallValues, watcher: Watcher = _NO_WATCHER
    ) -> Outcome:
        if self.kind is Kind.KERNEL or self.key not in journal.entries:
            device = self.default_device or contextlib.nullcontext()
            # A tensor subclass must act the same in a trace as in a launch.
            with outside_capture(), _torch.EnableTorchFunction(), device:
                journal.entries[self.key] = self._entry(call, watcher)
        return journal.entries[self.key].outcome

    def _entry(self, call: CallValues, watcher: Watcher) -> Entry:
        function, args, kwargs, operands = self.arguments(call)
        rewind = generators.saved(self._generators(function))
        try:
            outcome = self._make(
                functools.partial(function, *args, **kwargs), operands, call, watcher
            )
        except BaseException:
            rewind()
            raise
        return Entry(outcome, rewind, self.is_repeatable)

    def before_launch(self, journal: Journal, fetched: Sequence[Any]) -> Outcome:
        try:
            return self.outcome(journal, CallValues(fetched, ()))
        except Entangled as entangled:  # any error is a miss, and a new trace will follow the call
            raise LookupError from entangled

    def handle(self, journal: Journal, fetched: Sequence[Any]) -> Tensor:
        return ir.handle_for(functools.partial(self._in_graph, journal, fetched))

    def after_guards(self, journal: Journal, fetched: Sequence[Any]) -> None:
        """A node watches what the step reaches behind it too, which its handle does not have."""
        journal.fetched[self] = fetched

    def number_of(self, form: Form) -> int:
        """The place of the form for which a trace would be made now."""
        general = generalized(form, self.forms)
        if general not in self.forms:
            self.forms.append(general)
        return self.forms.index(general)

    def _in_graph(
        self, journal: Journal, fetched: Sequence[Any], operands: list[Tensor], seen: list[Tensor]
    ) -> list[Tensor]:
        *answers, number = self.answers
        is_new = self.kind is not Kind.KERNEL and self.key not in journal.entries
        if is_new or self.kind is Kind.KERNEL:  # it must not run on a path that is not taken
            self._require_answers(journal, seen)
        # Inductor reuses the memory of the operands, and writes to that of the results.
        given: Any = {index: x.clone() for index, x in zip(self.outputs, operands, strict=True)}
        try:
            outcome = self.outcome(journal, CallValues(journal.fetched.get(self, fetched), given))
        except Entangled:
            raise ir.Strayed([*answers, HAS_CHANGED]) from None
        if is_new:
            journal.settle(answers)
        if outcome.changes:
            raise ir.Strayed([*answers, HAS_CHANGED])
        if not self.forms[number].admits(outcome.form):
            self._require_answers(journal, seen)
            raise ir.Strayed([*answers, self.number_of(outcome.form)], outcome.error and self.key)
        if outcome.advance and not is_new:
            outcome.advance()
        pairs = zip(outcome.form.leaves, outcome.leaves, strict=True)
        flowing = [_as_result(x) for leaf, x in pairs if leaf.sort in (Sort.TENSOR, Sort.NUMBER)]
        return [_as_result(number), *flowing]

    def _require_answers(self, journal: Journal, seen: list[Tensor]) -> None:
        first = len(self.answers) - 1 - len(seen)
        for index, answer in enumerate(seen, first):
            if index >= journal.trusted and int(answer) != self.answers[index]:
                raise ir.Strayed([*self.answers[:index], int(answer)])

    def _generators(self, function: Any) -> list[Any]:
        if self.kind is Kind.DRAW:
            return [generators.generator_of(function)]
        others = generators.global_generators() if self.kind is Kind.PROGRAM else []
        # In the graph, torch's generators are rewound with the graph's own draws.
        return [*others, *generators.torch_generators()] if self.is_early else others

    def _make(
        self, run: functools.partial[Any], operands: list[Any], call: CallValues, watcher: Watcher
    ) -> Outcome:
        originals = {
            place: original(call) if original else copy.copy(operands[place])
            for place, original in self.writable.items()
        }
        may_draw = self.kind not in (Kind.DRAW, Kind.PURE)
        states = [each.get_state() for each in generators.torch_generators()] if may_draw else []
        result = error = None
        with contextlib.ExitStack() as undo:
            undo.callback(watcher.note_lasting_changes)
            for place, value in ((place(call), value(call)) for place, value in self.assignments):
                undo.callback(place.store, place.load())
                place.store(value)
            watch = Watch(self.watched, call)
            with _torch.autograd_restored():
                sources = {i: x for i, x in enumerate(operands) if _is_source(i, x, self.writable)}
                try:
                    with torch.set_grad_enabled(self.is_grad_enabled):
                        result = watcher.run(run, operands, watch)
                except Exception as raised:
                    if self.kind is Kind.KERNEL:
                        raise
                    error = raised
                finally:
                    slots, changes = watch.assigned(), watch.take_back_changes()
                    undo.callback(_put_back, slots)
                written = {
                    place: _contents(operands[place])
                    for place, original in originals.items()
                    if _differs(operands[place], original)
                }
            assigned = [slot for slot, _ in slots]
            values = [{repr(slot.key): _present(slot.load())} for slot in assigned]
        failure = error and (type(error), str(error))
        held = result if run.func in (getattr, operator.getitem) else None
        leaves, form = take_apart((result, written, values, failure), operands, held)
        bases = {_torch.storage_address(x): i for i, x in enumerate(operands) if has_memory(x)}
        count = len(_torch.pytree.tree_leaves(result)) if bases else 0
        tensors = (i for i, leaf in enumerate(form.leaves[:count]) if leaf.sort is Sort.TENSOR)
        addresses = {i: _torch.storage_address(leaves[i]) for i in tensors}
        views = [(i, bases[address]) for i, address in addresses.items() if address in bases]
        leaves = list(map(_as_own, leaves))
        now = generators.torch_generators() if states else []
        has_drawn = any(not torch.equal(a, b.get_state()) for a, b in zip(states, now))  # noqa: B905
        advance = generators.saved(now) if has_drawn else None
        return Outcome(leaves, form, error, assigned, sources, advance, views, changes)


def _is_source(place: int, operand: Any, writable: dict[int, Any]) -> bool:
    return bool(writable.get(place)) and operand.requires_grad


def _put_back(slots: list[tuple[Slot, Any]]) -> None:
    for slot, old in slots:
        if slot.load() is not old:
            slot.store(old)


def _present(value: Any) -> list[Any]:
    return [] if value is MISSING else [value]


def _contents(operand: Any) -> Any:
    """Another object with the same contents, which does not pass for the operand."""
    return operand.view_as(operand) if isinstance(operand, Tensor) else copy.copy(operand)


def _as_own(leaf: Any) -> Any:
    """A tensor must not pass for the user's own, nor follow what later calls write to an array."""
    if not has_memory(leaf) or leaf.requires_grad:
        return leaf
    return leaf.clone() if _is_over_an_array(leaf) else leaf.detach()


def _is_over_an_array(value: Any) -> bool:
    return has_memory(value) and value.is_cpu and not value.untyped_storage().resizable()


def _differs(now: Any, before: Any) -> bool:
    if isinstance(now, Tensor):
        if _torch.version(now) or now.shape != before.shape:
            return True
        # NumPy writes behind torch's back, and so does a Triton kernel.
        if has_memory(now) and now.is_cuda and now.dtype == before.dtype:
            return not torch.equal(_bytes(now), _bytes(before))
        return _is_over_an_array(now) and not torch.allclose(now, before, 0, 0, equal_nan=True)
    return differs(now, before)


def _bytes(tensor: Tensor) -> Tensor:
    return _as_result(tensor).view(-1).view(torch.uint8)


def _as_result(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        plain = value.detach().as_subclass(Tensor).resolve_conj().resolve_neg()
        return plain.clone(memory_format=torch.contiguous_format)
    return torch.tensor(value, dtype=number_dtype(type(value)), device="cpu")


def number_dtype(kind: type) -> torch.dtype:
    return torch.int64 if hasattr(kind, "__index__") else torch.float64
