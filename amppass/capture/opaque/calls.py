"""Records an opaque call, and gives the step stand-ins for its results.

A call is made at one of three times:

- By the guard code, if it needs nothing of the graph and nothing before it can go another way. Its
  results are then inputs, and the host does not wait.
- After the graph, if it is marked with `amppass.host`, or if the step throws its result away, as it
  does that of a logger. Should the step use the result after all, the trace starts over.
- Otherwise by a node, at its place. The form of its results is an assumption, as a branch is.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.capture.base import (
    Journal,
    Key,
    Owner,
    cannot_follow,
    innermost_line,
    is_discarded,
    module_owner,
    refuse,
    running_line,
)
from amppass.capture.guards import Guards, Pending, Source
from amppass.capture.opaque.escalation import Escalation
from amppass.capture.opaque.forms import Form, Leaf, Sort
from amppass.capture.opaque.operands import Operands, Planned
from amppass.capture.opaque.real_state import RealState
from amppass.capture.opaque.sites import HAS_CHANGED, Kind, Outcome, Site, Watcher, number_dtype
from amppass.capture.opaque.tripwire import Entangled
from amppass.capture.opaque.watch import Watched, WatchPlanner
from amppass.capture.recording import TraceContext, Values, cannot_hold, overrides_functions
from amppass.capture.replay import CallValues, Effects, Template, Templates, ends_the_trace
from amppass.capture.symbolic import Branches, Expr, Number, Numbers, SymbolicSizes

# Its last argument holds the stand-ins for the leaves of the results, which it may replace.
OnResults = Callable[[Key, Planned, Outcome, list[Any]], None]
_TRAINING_NORM = ir.aten._native_batch_norm_legit_functional.default
_MOST_FORMS = 3
_PROGRAM_OBJECTS = (torch.nn.Module, types.FunctionType, types.MethodType)


class OpaqueCalls:
    # Makes the stand-in for an object. `StandIns` registers this.
    stand_in_for: Callable[[Any, Source], Any]

    def __init__(
        self,
        context: TraceContext,
        journal: Journal,
        values: Values,
        branches: Branches,
        sizes: SymbolicSizes,
        numbers: Numbers,
        templates: Templates,
        effects: Effects,
        operands: Operands,
        state: RealState,
        escalation: Escalation,
        watches: WatchPlanner,
    ) -> None:
        self._context, self._history, self._program = context, context.history, context.program
        self._journal, self._values, self._branches = journal, values, branches
        self._sizes, self._numbers, self._templates = sizes, numbers, templates
        self._effects, self._operands, self._state = effects, operands, state
        self._escalation, self._watches = escalation, watches
        # The nodes that may change state, which the step may go on to reach after them.
        self._watching: list[tuple[Site, Any]] = []
        self._outer_error = sys.exc_info()[1]
        self._counts: collections.Counter[str] = collections.Counter()
        self._results_seen: collections.Counter[str] = collections.Counter()
        # The calls that are left until after the graph.
        self._waiting: list[str] = []
        # For each view that a call has returned, and its base: the writes to it, how many there
        # were then, the name under which the call is opaque, and its line.
        self._views: list[tuple[list[fx.Node], int, str, str]] = []
        # How many assumptions the nodes so far have checked.
        self._checked = 0
        # For a report: each call, its line, and when it is made.
        self.listed: dict[tuple[str, str, str], None] = {}

    def late(self, source: Source) -> Any:
        """Stands for what the guards will have fetched, among the arguments of a call."""
        return self._templates.define(object(), self._templates.source(source))

    def method(self, holder: Any, name: str) -> Any:
        """Stands for a method of an opaque object."""
        with self._context.paused():
            find = self._templates.plan_now(holder)
        return self._templates.define(object(), lambda call: getattr(find(call), name))

    def record(
        self,
        kind: Kind,
        name: str,
        function: Any,
        args: Any,
        kwargs: dict[str, Any],
        may_wait: bool = False,
        escalated: str = "",
        on_results: OnResults | None = None,
    ) -> Any:
        """`escalated` is the name under which the function has been chosen to be opaque."""
        error = sys.exc_info()[1]
        if error and error is not self._outer_error and ends_the_trace(error):
            raise error  # a `finally` block must not make calls for a trace that is given up
        if kind not in (Kind.DRAW, Kind.KERNEL) and not _cannot_be_written((args, kwargs)):
            self._context.rules.leave_optimizer(f"It needs real values, for {name}().", False)
        place = f"{name} at {innermost_line()}"
        key = place, self._counts[place]
        self._counts[place] += 1
        is_host = kind is Kind.PROGRAM and not escalated
        may_wait = is_host or (may_wait and _cannot_be_written((args, kwargs)))
        if may_wait and place not in self._history.in_graph:
            if not is_host:
                self._waiting.append(place)
                self.listed[name, running_line(), "after the graph"] = None
            return self._after_graph(key, function, args, kwargs)
        if self._waiting and kind not in (Kind.DRAW, Kind.KERNEL) and not is_host:
            self._history.move_into_graph(*self._waiting)  # they have to come first
        if _may_leave_a_mark(kind, function, self._history.opaque.get(escalated, True)):
            self._require_no_fallback(name)
        is_grad_enabled = torch.is_grad_enabled()
        self._escalation.note_call(key)
        with self._context.internal():
            if kind is Kind.PROGRAM:
                self._watches.share_with(function)
            is_early = self._can_be_early(kind)
            planned = self._operands.plan(function, args, kwargs, kind, is_early)
            is_early = is_early and not planned.outputs
            is_pure = kind in (Kind.DRAW, Kind.PURE, Kind.KERNEL)
            is_repeatable = is_pure or not self._history.opaque.get(escalated, True)
            site = Site(
                *(key, kind, is_repeatable, is_grad_enabled, is_early),
                *(planned.arguments, planned.writable, planned.assignments),
                watched=self._watches.plan() if planned.shares_state else Watched(),
                forms=self._history.forms.setdefault(key, []),
            )
            outcome = self._outcome(site, planned, name, escalated)
            for leaf, value in zip(outcome.form.leaves, outcome.leaves, strict=True):
                if leaf.sort is Sort.TENSOR and not is_early and overrides_functions(type(value)):
                    cannot_hold(type(value))
            if outcome.advance and self._context.provenance.now.recomputed:
                refuse(
                    f"A checkpoint repeats {name}(), which is opaque and draws random numbers.",
                    "Make that call outside the checkpointed function.",
                )
            self._watching += [(site, function)] * (planned.shares_state and not is_early)
            make = self._before_launch if is_early else self._in_graph
            form, leaves = make(site, planned, outcome, f"{name}()")
            when = "before the graph" if is_early else "in the graph"
            self.listed[name, running_line(), when] = None
        if on_results:
            on_results(key, planned, outcome, leaves)
        result, written, values, _ = _torch.pytree.tree_unflatten(leaves, form.structure)
        _write_back(planned.operands, written)
        with self._context.paused():
            self._operands.assign(outcome.assigned, values)
            for index, base in outcome.views if kind is Kind.PROGRAM else ():
                for tensor in (leaves[index], planned.operands[base]):
                    writes = self._values.alias(tensor).buffer.writes
                    self._views.append((writes, len(writes), escalated, innermost_line()))
        if outcome.error:
            raise outcome.error
        return result

    def _require_no_fallback(self, name: str) -> None:
        """A trainer loses no more than speed by falling back, so it does that in good time."""
        is_trainer = self._context.rules.accumulates_in_grad or self._program.library_dtype
        if is_trainer and self._context.may_fall_back:
            refuse(
                f"The step calls {name}() in plain Python, which a later fallback would repeat.",
                "Leave fallback=True out to compile this step.",
            )

    def _after_graph(self, key: Key, *call: Any) -> Pending:
        result = self._effects.call(_call_unless_made, self.late(Guards.JOURNAL), key, *call)
        needed = functools.partial(self._history.move_into_graph, key[0])
        self._context.reachable.has_pending |= not is_discarded()
        return self._templates.define(Pending(object(), Source("", "a host call"), needed), result)

    def _can_be_early(self, kind: Kind) -> bool:
        if self._program.assumptions or kind is Kind.KERNEL:
            return False
        if kind in (Kind.DRAW, Kind.PURE):
            return True
        # It may draw from torch's generator too, or read the clock after the model has run.
        nodes = self._program.graph.nodes
        return not any(ir.is_random(n) or (kind is Kind.EFFECT and ir.is_heavy(n)) for n in nodes)

    def _outcome(self, site: Site, planned: Planned, name: str, escalated: str) -> Outcome:
        """Makes the call now, unless the journal has it."""
        nodes = self._nodes(planned)
        if site.kind is not Kind.KERNEL and _comes_from_other_ranks(nodes):
            refuse(
                f"The step computes with {name}() of a value that comes from other ranks.",
                "Return that value, and make the call after the step.",
            )
        journal, state, guards, problem = self._journal, self._state, self._context.guards, ""
        try:
            if site.kind is Kind.KERNEL or site.key not in journal.entries:
                may_draw = not site.is_early and site.kind not in (Kind.DRAW, Kind.PURE)
                with state.restored(), self._branches.computed(nodes, may_draw) as found:
                    fetched = guards.value_now(guards.exports())
                    outputs: Any = dict(zip(planned.outputs, found, strict=True))
                    watcher = Watcher() if site.kind is Kind.KERNEL else state
                    site.outcome(journal, CallValues(fetched, outputs), watcher)
                if site.kind is not Kind.KERNEL:
                    journal.settle([answer for _, answer in self._program.assumptions])
        except Entangled as entangled:
            problem = str(entangled)
        if problem and escalated:
            self._history.make_transparent(escalated)
        if problem:
            refuse(
                f"{name}() would have to run in plain Python, but it {problem}.",
                "Pass it the tensors that it needs, detached, and use what it returns.",
            )
        outcome = journal.entries[site.key].outcome
        self._share_changed_objects(outcome, name)
        return outcome

    def _share_changed_objects(self, outcome: Outcome, name: str) -> None:
        for change in outcome.changes:
            if change.is_too_late:
                refuse(
                    f"{name}() runs in plain Python, and writes to {change.path}, which the step "
                    "has read by then.",
                    "Have it assign a new tensor, or return the values.",
                )
            if change.path not in self._history.opaque:
                self._history.make_opaque(change.path, has_effect=True)
        while outcome.changes:
            outcome.changes.pop().redo()

    def _nodes(self, planned: Planned) -> list[fx.Node]:
        return list(map(self._templates.node_of, planned.outputs))

    def _guard_call(self, method: Any, path: str) -> Source:
        guards = self._context.guards
        return guards.fetch(
            f"{guards.constant(method)}({Guards.JOURNAL}, {guards.exports()})", path
        )

    def _before_launch(
        self, site: Site, planned: Planned, outcome: Outcome, name: str
    ) -> tuple[Form, list[Any]]:
        guards, reachable = self._context.guards, self._context.reachable
        self._sizes.guard_so_far()
        found = self._guard_call(site.before_launch, name)
        form = site.forms[site.number_of(outcome.form.with_any_sizes())]
        self._escalate_if_unsteady(site)
        guards.require(f"not {found}.changes", _change(site, name, 0, HAS_CHANGED))
        guards.require(
            f"{guards.constant(form)}.admits({found}.form)",
            lambda now: f"the result of {name} {form.difference(now.form)}",
            found,
        )

        self._results_seen[name] += 1
        path = name if self._results_seen[name] == 1 else f"{name}#{self._results_seen[name]}"

        def stand_in(index: int, leaf: Leaf, value: Any) -> Any:
            item = f"[{index}]" * (len(form.leaves) > 2)
            source = Source(f"{found}.leaves[{index}]", path + item, is_argument=True)
            if leaf.sort is Sort.NUMBER and source.path not in self._history.concrete:
                return self._numbers.drawn(value, source)
            is_known = reachable.source_of(value) or isinstance(value, _PROGRAM_OBJECTS)
            if leaf.sort is Sort.OBJECT and not is_known:
                return self.stand_in_for(value, source)
            return reachable.visit(value, source)

        return form, _stand_ins(form, outcome, planned, stand_in)

    def _in_graph(
        self, site: Site, planned: Planned, outcome: Outcome, name: str
    ) -> tuple[Form, list[Any]]:
        program, templates = self._program, self._templates
        number = self._branches.next_answer()
        number = site.number_of(outcome.form) if number is None else number
        form, earlier = site.forms[number], program.assumptions
        self._escalate_if_unsteady(site)
        site.outputs, site.answers = planned.outputs, [*(a for _, a in earlier), number]
        source = self._guard_call(site.handle, f"the call of {name}")
        with self._state.restored():
            real = self._context.guards.value_now(str(source))
        handle = self._values.add_input(
            real, Source(source.variable, "call", is_argument=True)
        ).node
        flowing = [_tensor_form(leaf) for leaf in (Leaf(Sort.NUMBER, int), *form.leaves)]
        node = program.emit(
            ir.opaque,
            *(handle, self._nodes(planned), [answer for answer, _ in earlier[self._checked :]]),
            *(name, ir.describe_results([each for each in flowing if each])),
        )
        ir.notes(node).may_choose = site.kind is not Kind.KERNEL
        items = iter([program.item(node, index) for index in range(len(ir.val(node)))])
        self._checked = len(earlier)
        self._branches.add(next(items), number, functools.partial(_change, site, name))
        journal = templates.source(Guards.JOURNAL)

        def stand_in(index: int, leaf: Leaf, value: Any) -> Any:
            find: Template = lambda call: journal(call).entries[site.key].outcome.leaves[index]  # noqa: E731
            if leaf.sort is Sort.TENSOR:
                return self._values.tensor(next(items))
            if leaf.sort is Sort.NUMBER:
                made = Number(self._numbers, Expr(leaf.detail, node=next(items)))
            else:
                made = self.stand_in_for(value, Source("", name))
            return templates.define(made, find)

        return form, _stand_ins(form, outcome, planned, stand_in)

    def _escalate_if_unsteady(self, site: Site) -> None:
        if len({str(form.structure) for form in site.forms}) > 2 or len(site.forms) > _MOST_FORMS:
            self._escalation.avoid_retraces()

    def finish(self) -> None:
        for site, function in self._watching:
            if site.kind is Kind.PROGRAM:
                self._watches.share_with(function, is_past=True)
            site.watched = self._watches.plan(site.watched)
            self._guard_call(site.after_guards, "the state that a call may change")
        for writes, count, escalated, line in self._views:
            if len(writes) > count and escalated:
                self._journal.forget(self._repeatable_calls())
                self._history.make_transparent(escalated)
            if len(writes) > count:
                refuse(
                    "An opaque call returns a view, and the step writes to that or to its base.",
                    "Have the function return a clone.",
                    line,
                )

    def _repeatable_calls(self) -> list[Key]:
        entries = self._journal.entries
        return list(entries) if all(each.is_repeatable for each in entries.values()) else []


def _stand_ins(form: Form, outcome: Outcome, planned: Planned, make: Any) -> list[Any]:
    def stand_in(index: int, leaf: Leaf, value: Any) -> Any:
        if leaf.sort is Sort.OPERAND:
            return planned.operands[leaf.detail]
        return leaf.detail[1] if leaf.sort is Sort.CONSTANT else make(index, leaf, value)

    return list(map(stand_in, range(len(form.leaves)), form.leaves, outcome.leaves))


def _tensor_form(leaf: Leaf) -> ir.TensorForm | None:
    if leaf.sort is Sort.NUMBER:
        return ir.TensorForm(number_dtype(leaf.detail), torch.device("cpu"), ())
    return leaf.detail if leaf.sort is Sort.TENSOR else None


def _change(site: Site, name: str, before: int, now: int) -> str:
    if now == HAS_CHANGED:
        return f"{name} has reached an object that the step changes or reads too"
    return f"the result of {name} {site.forms[before].difference(site.forms[now])}"


def _write_back(operands: list[Any], written: dict[int, Any]) -> None:
    for place, contents in written.items():
        operand = operands[place]
        if isinstance(operand, Tensor):
            with torch.no_grad():
                operand.copy_(contents)
        elif type(operand) in (list, dict):
            operand.clear()
            (operand.extend if type(operand) is list else operand.update)(contents)
        else:
            cannot_follow(
                "An opaque call writes to a NumPy array that the step has made.",
                "Move these lines into a function of their own, which then runs in plain Python.",
            )


def _may_leave_a_mark(kind: Kind, function: Any, has_effect: bool) -> bool:
    """Of the user's own functions, no more is known than that no effect has been seen."""
    module = getattr(function, "__module__", None)
    if kind is Kind.PROGRAM:
        return has_effect or module_owner(module) is Owner.USER
    return kind is Kind.EFFECT and module != "time"


def _cannot_be_written(arguments: Any) -> bool:
    """Whether the step could tell if a call that comes too late changed any of these."""

    def is_safe(value: Any) -> bool:
        if issubclass(type(value), Tensor):
            return value.ndim == 0
        return type(value) is not list and type(value).__name__ != "ndarray"

    return all(map(is_safe, _torch.pytree.tree_leaves(arguments, lambda x: type(x) is list)))


def _call_unless_made(journal: Journal, key: Key, function: Any, args: Any, kwargs: Any) -> Any:
    """Another trace may have made it at its place, before it turned out not to fit."""
    if entry := journal.entries.get(key):
        return _torch.pytree.tree_unflatten(entry.outcome.leaves, entry.outcome.form.structure)[0]
    return function(*args, **kwargs)


def _comes_from_other_ranks(nodes: list[fx.Node]) -> bool:
    """A batch norm that trains reads its running statistics, which DDP sends, only to move them."""
    pending, seen = list(nodes), set(nodes)
    while pending:
        if ir.is_collective(node := pending.pop()):
            return True
        reads = node.all_input_nodes
        if node.target is operator.getitem and reads[0].target is _TRAINING_NORM:
            operands = [each for each in reads[0].args[:3] if isinstance(each, fx.Node)]
            reads = reads if node.args[1] in (3, 4) else operands
        pending += set(reads) - seen
        seen.update(reads)
    return False
