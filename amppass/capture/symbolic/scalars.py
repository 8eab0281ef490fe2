"""The stand-in for a changing int or float, which records its arithmetic as an `Expr`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.capture.base import (
    PROGRAM,
    Owner,
    Rules,
    active_rules,
    caller,
    cannot_follow,
    innermost_line,
    names_in,
    owner,
    refuse,
    stack,
)
from amppass.capture.guards import Known, Proxy, Source
from amppass.capture.recording import TraceContext, Values, refuse_value_read
from amppass.capture.symbolic.branches import Branches
from amppass.capture.symbolic.expressions import Expr, HasExpr
from amppass.capture.symbolic.scalar_ops import ARITHMETIC, COMPARISONS, emit_call, emit_check
from amppass.capture.symbolic.sizes import SymbolicSizes
from amppass.ir import aten

_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_CAN_RAISE: set[Any] = {*_DIVISIONS, operator.pow, math.pow, math.sqrt, math.asin, math.acos}
_CAN_RAISE |= {math.exp, math.expm1, math.sinh, math.cosh}
_CAN_RAISE |= {math.log, math.log2, math.log10, math.log1p}
_LONGEST_CHAIN = 64
_HOST = torch.device("cpu")


def _may_raise(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether Python may raise in the program's own arithmetic. NumPy's numbers only warn."""
    kinds = {arg.kind if isinstance(arg, Expr) else type(arg) for arg in args}
    is_safe = function in _DIVISIONS and not isinstance(args[1], Expr) and args[1] != 0
    return function in _CAN_RAISE and caller() in PROGRAM and kinds <= {int, float} and not is_safe


def is_plain_number(value: Any) -> bool:
    kind = type(value)
    return kind in (int, float) or (kind.__module__ == "numpy" and issubclass(kind, numbers.Real))


class Number(HasExpr):
    """What the step holds in place of an int or a float.

    It is no subclass of either, or C code would read its value unnoticed.
    """

    __slots__ = ("_numbers",)

    def __init__(self, numbers: Numbers, expr: Expr) -> None:
        self._numbers, self.expr = numbers, expr

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.expr.kind

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        return float(self._numbers.fix(self))

    def __int__(self) -> int:
        return int(self._numbers.fix(self))

    def __index__(self) -> int:
        if issubclass(self.expr.kind, float):
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __hash__(self) -> int:
        return hash(self._numbers.fix(self))

    def __getattr__(self, name: str) -> Any:
        getattr(self.expr.kind, name)
        if name == "item":  # of a NumPy scalar
            plain = int if issubclass(self.expr.kind, numbers.Integral) else float
            return lambda: self._numbers.apply(plain, self)
        return getattr(self._numbers.fix(self), name)

    def __format__(self, spec: str) -> str:
        return self._numbers.rules.strings.token(format, self, spec)

    def __str__(self) -> str:
        return self._numbers.rules.strings.token(format, self, "")

    def __repr__(self) -> str:
        return self._numbers.rules.strings.token(repr, self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_as_scalar, args))
        if any(map(_is_proxy, args)):
            return NotImplemented  # the stand-in for an array takes over
        if method == "__call__" and not kwargs and all(map(is_scalar, args)):
            return self._numbers.apply(ufunc, *args)
        return getattr(ufunc, method)(*map(self._numbers.fix, args), **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A NumPy function of scalars and lists of them, such as `np.interp`."""
        leaves, structure = _torch.pytree.tree_flatten((args, kwargs))

        def call(*values: Any) -> Any:
            args, kwargs = _torch.pytree.tree_unflatten(values, structure)
            return _as_scalar(function(*args, **kwargs))

        if any(map(_is_proxy, leaves)):
            return NotImplemented
        leaves, numbers = list(map(_as_scalar, leaves)), self._numbers
        call.__name__ = function.__name__
        if not kwargs and len(leaves) == len(args):  # so its tensor form takes them in this order
            call.__module__ = "numpy"
        return (
            numbers.apply(call, *leaves)
            if all(map(is_scalar, leaves))
            else call(*map(numbers.fix, leaves))
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rules = active_rules()
        assert rules
        return rules.call_with_numbers(func, args, kwargs or {})


# So an error from code in C shows that it is about a stand-in.
Number.__name__ = "amppass.Number"


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return (
        kind in (Number, torch.SymInt, torch.SymFloat) or _is_bool(kind) or is_plain_number(value)
    )


def _is_proxy(value: Any) -> bool:
    return issubclass(type(value), Proxy)


def _is_bool(kind: type) -> bool:
    return kind is bool or (kind.__module__ == "numpy" and kind.__name__ in ("bool", "bool_"))


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        others = tuple(map(_as_scalar, others))
        if all(map(is_scalar, others)):
            args = (*others, self) if reflected else (self, *others)
            return self._numbers.apply(function, *args)
        return NotImplemented

    return method


_function: Any
for _function in (*ARITHMETIC, operator.and_, operator.or_, operator.lshift, operator.rshift):
    setattr(Number, f"__{_function.__name__.strip('_')}__", _method(_function))
    setattr(Number, f"__r{_function.__name__.strip('_')}__", _method(_function, reflected=True))
for _function in (*COMPARISONS, operator.neg, operator.pos, abs, round):
    setattr(Number, f"__{_function.__name__}__", _method(_function))
for _function in (math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_function))


class Numbers:
    """The expressions of one trace."""

    def __init__(
        self, context: TraceContext, values: Values, branches: Branches, sizes: SymbolicSizes
    ) -> None:
        self._context, self._values, self._branches, self._sizes = context, values, branches, sizes
        self.rules = context.rules
        self._known: dict[Any, Any] = {}
        self._nodes: dict[tuple[Any, torch.device], fx.Node] = {}
        self._fixed: dict[Expr, Any] = {}
        self._as_sizes: dict[Expr, Any] = {}
        self.changing_slots: set[str] = set()
        # The graph inputs that carry host expressions.
        self.inputs = branches.number_inputs

    def register(self, rules: Rules) -> None:
        """Make a symbolic size print as a number does."""
        for slot in itertools.product(symbols.SYMBOLIC[:2], ("__repr__", "__format__")):
            rules.patches[slot] = lambda _, size, spec="": format(self.of_size(size), spec)

    def changing(self, value: Any, source: Source) -> Number:
        """The stand-in for a number in a slot, which is then guarded by its type alone."""
        guards = self._context.guards
        guards.require_value(source, value, guards.has_type(source, value))
        return self.from_slot(value, source, type(value))

    def drawn(self, value: Any, source: Source) -> Number:
        """The stand-in for a number that an opaque call returns before the launch."""
        self.changing_slots.add(source.path)
        return Number(self, Expr(type(value), source=source, hint=value, is_drawn=True))

    def from_slot(self, value: Any, source: Source, kind: type) -> Number:
        return Number(self, Expr(kind, source=source, hint=value))

    def of_size(self, value: Any) -> Any:
        """A symbolic size as a number, for Python's arithmetic or for a result."""
        if type(value) not in (torch.SymInt, torch.SymFloat):
            return value
        expr = self._sizes.to_expr(value)
        return Number(self, expr) if isinstance(expr, Expr) else expr

    def as_size(self, number: Number, is_index: bool = False) -> Any:
        """What a torch function gets for an int that changes: a symbol, if it can be one.

        Inductor cannot compile an index that is a symbol and depends on data.
        """
        expr = number.expr
        if expr.kind is not int and issubclass(expr.kind, numbers.Integral):  # one of NumPy's
            return self.as_size(self.apply(int, number), is_index)
        if expr.kind is int and not expr.source:
            with self._context.internal():
                early = self.ahead_of_launch(expr)
            if early is not None:
                return self.as_size(early)
            return self.fix(number) if is_index else self._size_from_graph(number)
        if not expr.source or expr.kind is not int or expr.hint < 2:
            return self.fix(number)
        return self._sizes.symbol_for(expr)

    def _size_from_graph(self, number: Number) -> Any:
        """It holds the trace to its value until it has been seen to change."""
        expr, place, history = number.expr, f"a size at {innermost_line()}", self._context.history
        if expr not in self._as_sizes:
            is_symbol = place in history.in_graph
            if is_symbol and self.apply(operator.ge, number, 0):
                with self._context.internal():
                    self._as_sizes[expr] = self._sizes.symbol_from(self.node(expr, _home(expr)))
            else:
                self._as_sizes[expr] = self.fix(number)
                if not is_symbol and history.changes(place, self._as_sizes[expr]):
                    history.move_into_graph(place)
        return self._as_sizes[expr]

    def from_tensor(self, tensor: torch.Tensor) -> Any:
        """`tensor.item()`"""
        if tensor.numel() != 1:
            raise RuntimeError(
                f"a Tensor with {tensor.numel()} elements cannot be converted to Scalar"
            )
        if tensor.is_complex():
            refuse("The step reads a complex number from a tensor.", "Return the tensor instead.")
        with self._context.internal():
            node = self._values.read(tensor)
            if tensor.dtype == torch.bool:
                return bool(self._branches.assume(node))
        return Number(self, Expr(float if tensor.is_floating_point() else int, node=node))

    def apply(self, function: Any, *operands: Any) -> Any:
        """The result of a function of numbers. A bool is decided at once, as a branch."""
        args = tuple(
            arg.expr if type(arg) is Number else arg for arg in map(self.of_size, operands)
        )
        key = (function, *(arg if isinstance(arg, Expr) else repr(arg) for arg in args))
        if key not in self._known:
            for arg in args:
                self._context.note_literal(arg)
            on_host = all(arg.source for arg in args if isinstance(arg, Expr))
            self._known[key] = (self._on_host if on_host else self._on_device)(function, args)
        return self._known[key]

    def reduce(self, pair: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
        """A sum or an extreme. Many items make a tree, as expressions are walked by recursion."""
        if len(items) <= _LONGEST_CHAIN:
            return functools.reduce(pair, items)
        # The guard code folds all that it knows, so that only one number enters the graph.
        known = [x for x in items if type(x) is not Number or x.expr.source]
        rest = [x for x in items if type(x) is Number and not x.expr.source]
        parts = [functools.reduce(pair, known)] if known else []
        while len(rest) > 1:
            rest = [functools.reduce(pair, rest[i : i + 2]) for i in range(0, len(rest), 2)]
        return functools.reduce(pair, parts + rest)

    def _on_host(self, function: Any, args: tuple[Any, ...]) -> Any:
        guards = self._context.guards
        known = [
            Known(str(arg.source), arg.hint, arg.source.path)
            if isinstance(arg, Expr) and arg.source
            else Known(guards.constant(arg), arg, str(arg))
            for arg in args
        ]
        value, source = function(*(x.value for x in known)), guards.call(function, known, {})
        is_drawn = any(isinstance(arg, Expr) and arg.is_drawn for arg in args)

        def guarded() -> Any:
            guards.require_equal(source, value)
            return value

        if is_drawn and function in COMPARISONS:
            condition = functools.partial(self.node, Expr(bool, function, args), _HOST)
            return type(value)(self.rules.decide(condition, guarded, True))
        if not is_plain_number(value):
            return guarded()
        kind = _widest_kind(args) if function in (min, max) else type(value)
        return Number(self, Expr(kind, function, args, source, value, is_drawn=is_drawn))

    def _on_device(self, function: Any, args: tuple[Any, ...]) -> Any:
        try:
            numpy = sys.modules.get("numpy")  # it warns where Python raises
            with numpy.errstate(all="ignore") if numpy else contextlib.nullcontext():
                kind = type(function(*(x.kind(1) if isinstance(x, Expr) else x for x in args)))
        except (ArithmeticError, ValueError):
            kind = float
        expr = Expr(_widest_kind(args) if function in (min, max) else kind, function, args)
        if _may_raise(function, args):
            self._raise_as_python_does(expr)
        return kind(self._assume(expr)) if _is_bool(kind) else Number(self, expr)

    def _raise_as_python_does(self, expr: Expr) -> None:
        """At once if the step may catch the error, which takes a branch. Else the graph checks."""
        if not any(
            names_in(f.f_code).catches_arithmetic for f in stack() if owner(f) is Owner.USER
        ):
            expr.is_checked = not self._context.provenance.now.in_optimizer
        elif not self.apply(math.isfinite, Number(self, expr)):
            with self._context.internal():
                values = [self._branches.value(self.node(arg, _home(expr))) for arg in expr.args]
            expr.function(*values)

    def _assume(self, expr: Expr) -> int:
        with self._context.internal():
            return self._branches.assume(self.node(expr, _home(expr)))

    def ahead_of_launch(self, expr: Any) -> Any:
        """The same number as a host expression, or None if only the graph can work it out."""
        if not isinstance(expr, Expr) or expr.source:
            return Number(self, expr) if isinstance(expr, Expr) else expr
        if expr not in self._known and expr.node:
            branches = self._branches
            source = branches.before_launch(expr.node)
            self._known[expr] = source and self.from_slot(
                branches.value(expr.node), source, expr.kind
            )
        elif expr not in self._known:
            args = list(map(self.ahead_of_launch, expr.args))
            is_known = expr.function and not any(arg is None for arg in args)
            self._known[expr] = self.apply(expr.function, *args) if is_known else None
        return self._known[expr]

    def fix(self, value: Any) -> Any:
        """The plain value of a number. The trace then holds for that value alone."""
        value = self.of_size(value)
        if type(value) is not Number:
            return value
        expr = value.expr
        if expr not in self._fixed:
            if expr.is_drawn:
                self._branches.note_pinned(expr.hint)
            elif expr.kind is not bool:
                self._branches.note_pinned_setting(expr.hint)
            if expr.source:
                self._context.guards.require_equal(expr.source, expr.hint)
            elif not issubclass(expr.kind, numbers.Integral):
                _home(expr)
                refuse_value_read()
            self._fixed[expr] = expr.hint if expr.source else self._assume(expr)
        return self._fixed[expr]

    def node(self, expr: Any, device: torch.device) -> fx.Node:
        """The expression as a 0-d float64 node, or a bool one for a comparison."""
        key = (expr if isinstance(expr, Expr) else repr(expr), device)
        if key not in self._nodes:
            self._nodes[key] = self._build(expr, device)
        return self._nodes[key]

    def _build(self, expr: Any, device: torch.device) -> fx.Node:
        program = self._context.program
        if not isinstance(expr, Expr):
            return program.scalar(float(expr), torch.float64, device)
        if expr.source:
            with program.fake_mode:
                value = torch.empty((), dtype=torch.float64, device=device)
            name = "lr" if "'lr'" in expr.source.path else "number"
            node = program.add_input(name, value)
            self.inputs[node] = expr
            return node
        if expr.later:
            expr.later[1]()
        if expr.node:
            node = expr.node
            if ir.val(node).ndim:
                node = program.emit(aten.reshape.default, node, [])
            return program.convert(node, dtype=torch.float64, device=device)
        args = [self.node(arg, device) for arg in expr.args]
        made = emit_call(program, expr.function, args)
        if made is None:
            cannot_follow(
                f"The step passes {expr.function.__name__}() of a number that was read from a "
                "tensor on to a tensor op or a branch, and that call has no form in the graph.",
                "Use the torch function on the tensor itself.",
            )
        if expr.is_checked:
            emit_check(program, expr.function, args, made)
        return made


def _as_scalar(value: Any) -> Any:
    """Some functions of NumPy, such as `where`, make a 0-d array of numbers."""
    return value[()] if type(value).__name__ == "ndarray" and not value.ndim else value


def _widest_kind(args: tuple[Any, ...]) -> type:
    kinds = [arg.kind if isinstance(arg, Expr) else type(arg) for arg in args]
    return int if all(issubclass(kind, numbers.Integral) for kind in kinds) else float


def _home(expr: Expr) -> torch.device:
    """The device of a tensor that a device expression was read from."""
    if expr.later:
        expr.later[1]()
    if expr.node:
        return ir.val(expr.node).device
    return _home(next(arg for arg in expr.args if isinstance(arg, Expr) and not arg.source))
