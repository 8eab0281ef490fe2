"""Recipes that rebuild, on every call, a value that the trace made: a result, a stored object."""

from __future__ import annotations

import contextlib
import copyreg
import dataclasses
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, fx

from amppass import _torch
from amppass.capture.base import Owner, module_owner, refuse
from amppass.capture.guards import Pending, Source
from amppass.capture.recording import TraceContext, Values, is_fake, overrides_functions
from amppass.capture.state import CONSTANTS, MISSING, Walker, read_field
from amppass.capture.symbolic import Expr, Format, Number, Numbers, is_plain_number
from amppass.ir import aten

T = TypeVar("T")
_BY_REFERENCE = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger)


class Runtime(Protocol):
    """What effects need of it. `runtime.outside` describes each method."""

    def step_optimizer(
        self, optimizer: Any, gradients: Sequence[Any], loss: list[Any], args: Any, kwargs: Any
    ) -> None: ...

    def run_compiled(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any: ...


@dataclasses.dataclass
class CallValues:
    """One call of the step: what the guards fetched, and what the graph returned."""

    fetched: Sequence[Any]
    outputs: Sequence[Any]
    built: dict[int, Any] = dataclasses.field(default_factory=dict)
    # The graph's flag, if it has one.
    skipped: Tensor | None = None
    # It is set before the effects are made.
    runtime: Runtime = dataclasses.field(init=False, repr=False)


Template = Callable[[CallValues], Any]
# Is given a new tensor and what its slot held before. Returns the node to store.
Gate = Callable[[fx.Node, Any], fx.Node]


def constant(value: Any) -> Template:
    return lambda _: value


def once(template: Template) -> Template:
    """An object that the trace shared is built once per call."""

    def build(call: CallValues) -> Any:
        if id(template) not in call.built:
            call.built[id(template)] = template(call)
        return call.built[id(template)]

    return build


class Templates:
    # The template of a string that has tokens, or else None. `Strings` registers this.
    of_text: Callable[[str], Template | None]
    # The template of a sparse tensor. `Sparse` registers this.
    of_sparse: Callable[[Tensor, Any, Gate | None], Template]

    def __init__(
        self, context: TraceContext, values: Values, numbers: Numbers, walker: Walker
    ) -> None:
        self._context, self._reachable, self._values = context, context.reachable, values
        self._numbers, self._walker, self._program = numbers, walker, context.program
        self._outputs: dict[Any, int] = {}
        self._planned: dict[Any, tuple[Any, Template | None]] = {}
        self._of_exprs: dict[Expr, Template] = {}
        self._number_outputs: dict[Expr, set[int]] = {}
        self._is_mid_step = False
        self._defined: dict[int, tuple[Any, Template]] = {}
        self._used: set[int] = set()
        self.where: str | None = None
        # While an opaque call's operands are planned: whether it can be made before the launch.
        self._call_is_early: bool | None = None
        # The tensors that opaque calls take. They count as outputs, from -1 downwards.
        self._operands: list[fx.Node] = []

    def source(self, source: Source) -> Template:
        index = self._context.guards.export(source)
        return lambda call: call.fetched[index]

    def output(self, node: fx.Node) -> Template:
        if node not in self._outputs:
            if node.op == "placeholder":
                node = self._program.emit(aten.clone.default, node)
            self._outputs[node] = self._program.add_output(node)
        index = self._outputs[node]
        self._used.add(index)
        return lambda call: call.outputs[index]

    def take_used_outputs(self) -> frozenset[int]:
        """The outputs that have been planned since this was last asked."""
        taken, self._used = frozenset(self._used), set()
        return taken

    @contextlib.contextmanager
    def noting_outputs(self) -> Iterator[set[int]]:
        """Yields the outputs that are planned meanwhile."""
        outer, self._used = self._used, set()
        try:
            yield self._used
        finally:
            self._used = outer | self._used if self._call_is_early is None else outer

    @contextlib.contextmanager
    def for_a_call(self, is_early: bool) -> Iterator[set[int]]:
        """Plan what an opaque call is given, as it is now."""
        saved, self._planned = self._planned, {}
        self._is_mid_step, self._call_is_early = True, is_early
        try:
            with self.noting_outputs() as used:
                yield used
        finally:
            self._planned, self._is_mid_step, self._call_is_early = saved, False, None

    def hand_to_call(self, outputs: set[int]) -> None:
        """A text with these in it is being planned."""
        if self._call_is_early is not None:
            self._used |= outputs

    def node_of(self, index: int) -> fx.Node:
        return self._operands[~index] if index < 0 else self._program.outputs[index]

    def _operand(self, node: fx.Node) -> Template:
        index = ~len(self._operands)
        self._operands.append(node)
        self._used.add(index)
        return lambda call: call.outputs[index]

    def define(self, stand_in: T, template: Template) -> T:
        """A bare `object()` serves to hand a call a value that the trace does not have."""
        self._defined[id(stand_in)] = stand_in, template
        return stand_in

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """While the step is still running, what has been planned may change afterwards."""
        yield
        if self.where is None:
            self._planned = {}

    def plan_now(self, value: Any, gate: Gate | None = None) -> Template:
        """For the value as it is now, in the middle of the step."""
        saved, self._planned, self._is_mid_step = self._planned, {}, True
        try:
            return self.plan(value, gate=gate)
        finally:
            self._planned, self._is_mid_step = saved, False

    def plan(self, value: Any, previous: Any = MISSING, gate: Gate | None = None) -> Template:
        """For the value as the step leaves it. `previous` is what its slot held before."""
        kind = type(value)
        if id(value) in self._defined:
            if self._call_is_early is not None and kind is Pending:
                value.amppass_on_use()
            return self._defined[id(value)][1]
        if kind is Number:
            return self._number(value.expr)
        if kind in (torch.SymInt, torch.SymFloat):
            return self.plan(self._numbers.of_size(value))
        if kind is torch.SymBool:
            return constant(bool(value))
        if issubclass(kind, (int, float, str)):
            self._context.note_literal(value)
        if issubclass(kind, str):
            self._walker.blind_reads.note_result(value)
            return self.of_text(value) or constant(str(value) if kind is Format else value)
        if issubclass(kind, CONSTANTS) or is_plain_number(value) or value is MISSING:
            return constant(value)
        if issubclass(kind, Tensor):
            return self._tensor(value, previous, gate)
        if source := self._reachable.source_of(value):
            return self.source(source)
        if value is sys.stdout or value is sys.stderr:
            stream = "stdout" if value is sys.stdout else "stderr"
            return lambda _: getattr(sys, stream)
        is_method = kind in (types.MethodType, types.BuiltinFunctionType)
        if (
            is_method
            and self._reachable.source_of(value.__self__)
            and hasattr(type(value.__self__), value.__name__)
        ):
            holder, name = self.plan(value.__self__), value.__name__
            return lambda call: getattr(holder(call), name)
        if issubclass(kind, _BY_REFERENCE):
            return constant(value)
        if id(value) not in self._planned:
            self._planned[id(value)] = value, None
            self._planned[id(value)] = value, once(self._object(value, previous, gate))
        return self._planned[id(value)][1] or self._refuse(value, "it refers to itself")

    def _number(self, expr: Any) -> Template:
        if not isinstance(expr, Expr):
            return constant(expr)
        if expr.later and self._call_is_early is not None:
            expr.later[1]()
        if expr not in self._of_exprs:
            outer, self._used = self._used, set()
            if expr.source:
                self._of_exprs[expr] = self.source(expr.source)
            elif expr.later:
                self._of_exprs[expr] = expr.later[0]()
            elif expr.node:
                tensor = self.output(expr.node)
                self._of_exprs[expr] = once(lambda call: tensor(call).item())
            else:
                args, function = [self._number(arg) for arg in expr.args], expr.function
                self._of_exprs[expr] = once(lambda call: function(*[arg(call) for arg in args]))
            self._number_outputs[expr], self._used = self._used, outer
        self._used |= self._number_outputs[expr]
        return self._of_exprs[expr]

    def _tensor(self, tensor: Tensor, previous: Any, gate: Gate | None) -> Template:
        values = self._values
        source = self._reachable.source_of(tensor)
        if source and not self._is_mid_step:
            return self.source(source)
        if _torch.sharding.is_dtensor(tensor):
            values.alias(tensor)
            local = self._tensor(_torch.sharding.local_of(tensor), previous, gate)
            spec = _torch.sharding.spec_of(tensor)
            return once(lambda call: _torch.sharding.distributed(local(call), spec))
        if tensor.is_sparse:
            return self.of_sparse(tensor, previous, gate)
        alias = values.alias(tensor)
        buffer = alias.buffer
        # On its way through the graph, an opaque call's operand would lose its class.
        has_class = overrides_functions(type(tensor))
        comes_first = self._call_is_early or (has_class and self._call_is_early is not None)
        is_current = not self._is_mid_step or (comes_first and not buffer.is_written)
        is_by_reference = is_current and not _has_symbols(alias.views)
        if buffer.source and is_by_reference and not values.is_abandoned(buffer):
            return _view_of(self.source(buffer.source), alias.views)
        node = values.read(tensor)
        if self._call_is_early is not None:
            return self._operand(node)
        if buffer.source:
            node = self._program.emit(aten.clone.default, node)
        stored = gate(node, previous) if gate else node
        if gate and stored is node and alias.views and not _has_symbols(alias.views):
            # The step may store its base too, and go on to write through either.
            return _view_of(self.output(buffer.node), alias.views)
        template = self.output(stored)
        if is_fake(tensor) and isinstance(tensor, torch.nn.Parameter):
            trains = tensor.requires_grad
            return once(lambda call: torch.nn.Parameter(template(call), trains))
        return template

    def _object(self, value: Any, previous: Any, gate: Gate | None) -> Template:
        kind = type(value)
        if kind in (list, tuple, torch.Size) or (
            issubclass(kind, tuple) and hasattr(kind, "n_fields")
        ):
            olds = previous if type(previous) is kind and len(previous) == len(value) else None
            items = [self.plan(x, olds[i] if olds else MISSING, gate) for i, x in enumerate(value)]
            return lambda call: kind([item(call) for item in items])
        if kind is dict:
            before = previous if type(previous) is dict else {}
            pairs = [
                (self.plan(k), self.plan(v, before.get(k, MISSING), gate)) for k, v in value.items()
            ]
            return lambda call: {key(call): item(call) for key, item in pairs}
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            content = self.plan(read_field(value, "cell_contents"))
            return lambda call: types.CellType(content(call))
        if kind is types.MethodType:
            parts = self.plan((value.__func__, value.__self__))
            return lambda call: types.MethodType(*parts(call))
        if kind is weakref.ref and value() is not None:
            parts = self.plan((value(), value.__callback__))
            return lambda call: weakref.ref(*parts(call))
        return self._reduced(value, previous, gate)

    def _function(self, function: types.FunctionType) -> Template:
        if not (function.__closure__ or function.__defaults__):
            return constant(function)
        cells = [
            self.source(snapshot.source)
            if (snapshot := self._walker.snapshots.get(id(cell)))
            else self.plan(cell)
            for cell in function.__closure__ or ()
        ]
        defaults = self.plan((function.__defaults__, function.__kwdefaults__))
        code, scope = function.__code__, function.__globals__

        def build(call: CallValues) -> Any:
            built: Any = types.FunctionType(
                code, scope, closure=tuple(cell(call) for cell in cells)
            )
            built.__defaults__, built.__kwdefaults__ = defaults(call)
            return built

        return build

    def _reduced(self, value: Any, previous: Any, gate: Gate | None) -> Template:
        """Any other object is taken apart and put together as `copy` would do it."""
        try:
            recipe = value.__reduce_ex__(4)
        except Exception as error:
            self._refuse(value, str(error))
        if isinstance(recipe, str):
            return constant(value)
        padded: Any = (*recipe, None, None, None)
        create, args, state, items, pairs = padded[:5]
        if create is copyreg.__newobj__ and isinstance(value, tuple):  # type: ignore[attr-defined]
            olds = (None, *previous) if type(previous) is type(value) else MISSING
            parts = self.plan(args, olds, gate)
        else:
            parts = self.plan(args)
        old_state = (
            getattr(previous, "__dict__", MISSING) if type(previous) is type(value) else MISSING
        )
        contents = self.plan(
            (state, list(items or ()), list(pairs or ())), (old_state, None, None), gate
        )
        return lambda call: _reconstruct(create(*parts(call)), *contents(call))

    def _refuse(self, value: Any, reason: str) -> Template:
        """It may be part of a library's own state, such as the parser that it keeps."""
        holders = (type(each) for each, template in self._planned.values() if template is None)
        modules = {kind.__module__ for kind in holders}
        self._context.history.avoid_modules(
            {module for module in modules if module_owner(module) is Owner.PACKAGE}
        )
        refuse(
            f"The step hands out a {type(value).__name__} that cannot be rebuilt: {reason}.",
            "Return or store tensors, numbers, and containers or plain objects that hold them.",
            self.where,
        )


def _reconstruct(made: Any, state: Any, items: list[Any], pairs: list[Any]) -> Any:
    if state is not None and hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        attributes, fields = state if isinstance(state, tuple) else (state, {})
        for name, value in ((attributes or {}) | fields).items():
            object.__setattr__(made, name, value)
    for item in items:
        made.append(item)
    for key, value in pairs:
        made[key] = value
    return made


def _view_of(base: Template, views: Sequence[Any]) -> Template:
    """The view is taken outside the graph, so that it follows later writes to its base."""

    def build(call: CallValues) -> Tensor:
        tensor = base(call).detach()
        for view in views:
            tensor = view.op(tensor, *view.args, **view.kwargs)
        return tensor

    return build


def _has_symbols(views: Sequence[Any]) -> bool:
    return any(isinstance(arg, (torch.SymInt, fx.Node)) for arg in _torch.pytree.tree_leaves(views))
