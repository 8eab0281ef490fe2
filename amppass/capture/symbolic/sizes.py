"""Sizes that have been seen to change. From the next trace on, they are symbols."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.sym_node import SymNode

from amppass import _torch, ir, symbols
from amppass.capture.base import (
    PROGRAM,
    Position,
    Restart,
    Rules,
    caller,
    running_position,
)
from amppass.capture.guards import Source
from amppass.capture.recording import TraceContext, Values
from amppass.capture.symbolic.branches import Branches
from amppass.capture.symbolic.expressions import Expr
from amppass.capture.symbolic.scalar_ops import COMPARISONS
from amppass.ir import aten


def _dense(tensor: Tensor, order: list[int], inverse: list[int]) -> Tensor:
    """The tensor, laid out without gaps in this order of dimensions."""
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse)


def _compare(original: Callable[..., Any], *operands: Any) -> Any:
    """The program gets a real bool, since `is True` has no hook."""
    result = original(*operands)
    return bool(result) if type(result) is torch.SymBool and caller() in PROGRAM else result


class SymbolicSizes:
    def __init__(self, context: TraceContext, values: Values, branches: Branches) -> None:
        self._context, self._values, self._branches = context, values, branches
        self._guards, self._inputs = context.guards, branches.size_inputs
        self._symbols = symbols.Symbols(context.program.shape_env)
        # For each symbol: the size that it stands for, and its value in this call.
        self._hints: list[tuple[Source, int]] = []
        self._of_numbers: dict[Expr, torch.SymInt] = {}
        # Where the step has made torch assume each thing of the sizes.
        self._positions: dict[Any, Position | None] = {}
        self.stand_ins: list[tuple[Tensor, Source, Source]] = []

    def _symbol(self, source: Source, size: int) -> torch.SymInt:
        if not self._context.history.has_symbols:
            self._context.history.has_symbols = True
            raise Restart  # this time with the Python versions of ops, which can take symbols
        self._hints.append((source, size))
        return self._symbols.new(size)

    def stand_in(self, tensor: Tensor, source: Source) -> Tensor:
        """A fake tensor with symbolic sizes, or the tensor itself if its sizes have held still."""
        guards, history = self._guards, self._context.history
        is_plain = type(tensor) is Tensor and not tensor.requires_grad
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        sizes = enumerate(tensor.shape)
        changing = [history.changes(f"{source.path}.shape[{d}]", n) and n > 1 for d, n in sizes]
        if not any(changing) or source.path in history.concrete:
            return tensor
        fixed = [f"shape[{d}] == {n}" for d, n in enumerate(tensor.shape) if not changing[d]]
        checks = [f"ndim == {tensor.ndim}", *fixed, "requires_grad is False"]
        checks += [
            f"{key} == {guards.constant(getattr(tensor, key))}"
            for key in ("dtype", "device", "layout")
        ]
        guards.require_value(source, tensor, " and ".join(f"{source}.{check}" for check in checks))
        order = symbols.dim_order(tensor)
        inverse = [order.index(dim) for dim in range(tensor.ndim)]
        dense = guards.converted(source, f"{guards.constant(_dense)}({source}, {order}, {inverse})")
        shape = [
            self._symbol(Source(f"{source}.shape[{d}]", f"{source.path}.shape[{d}]"), n)
            if changing[d]
            else n
            for d, n in enumerate(tensor.shape)
        ]
        with self._context.program.fake_mode:
            value = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
        fake = self._values.input_tensor(tensor, dense, value)
        self.stand_ins.append((fake, source, dense))
        return fake

    def symbol_for(self, expr: Expr) -> torch.SymInt:
        """A host expression of an int, as a symbolic size."""
        assert expr.source
        if expr not in self._of_numbers:
            with self._context.internal():
                size = self._of_numbers[expr] = self._symbol(expr.source, expr.hint)
                self._inputs[self._context.program.add_input("size", size)] = expr
        return self._of_numbers[expr]

    def symbol_from(self, node: fx.Node) -> torch.SymInt:
        """The value of a 0-d node, which is assumed not to be negative, as a symbolic size."""
        program = self._context.program
        with self._context.internal():
            whole = program.emit(
                aten.clamp_min.default, program.convert(node, dtype=torch.int64), 0
            )
            size = ir.val(program.emit(aten._local_scalar_dense.default, whole))
            _torch.take_as_fact(size >= 0)
        return size

    def to_expr(self, size: Any) -> Expr | int | float:
        """A symbolic size as an expression, or as a plain number if it holds no symbol."""
        expr = symbols.expression(size)
        kind = float if isinstance(size, torch.SymFloat) else int
        with self._context.internal():
            if not expr.free_symbols:
                return kind(expr)
            if not expr.free_symbols <= set(self._symbols.symbols):
                return Expr(kind, node=self._as_tensor(size))
            function = self._symbols.function(expr)
            arguments = ", ".join(str(source) for source, _ in self._hints)
            call = f"{self._guards.constant(function)}({arguments})"
            held = self._guards.fetch(call, _spelled(self._paths(), expr))
            return Expr(
                kind, source=held, hint=function(*(n for _, n in self._hints)), is_size=True
            )

    def _as_tensor(self, size: Any) -> fx.Node:
        dtype = {
            torch.SymInt: torch.int64,
            torch.SymFloat: torch.float64,
            torch.SymBool: torch.bool,
        }
        return self._context.program.emit(
            aten.scalar_tensor.default, size, dtype=dtype[type(size)], device="cpu"
        )

    def register(self, rules: Rules) -> None:
        """Replace the methods through which Python and C++ ask for the value of a size."""
        rules.patches |= {
            (SymNode, "guard_bool"): self._guard,
            (SymNode, "guard_int"): self._guard,
            (torch.SymBool, "__bool__"): self._read,
            (torch.SymInt, "__int__"): self._read,
            (torch.SymInt, "__index__"): self._read,
        }
        names = (f"__{each.__name__}__" for each in COMPARISONS)
        rules.patches |= dict.fromkeys(itertools.product(symbols.SYMBOLIC[:2], names), _compare)

    def _noting_lines(self, original: Callable[..., Any], *args: Any) -> Any:
        assumed = self._context.program.shape_env.guards
        count, result = len(assumed), original(*args)
        self._positions.update({guard.expr: running_position() for guard in assumed[count:]})
        return result

    def _read(self, original: Callable[[Any], Any], size: Any) -> Any:
        """Python wants a size's value. If it depends on data, that is a branch on data."""
        with self._context.internal():
            if not _torch.depends_on_data(size):
                return self._noting_lines(original, size)
            known = _torch.static_value(size)
            value = self._assume(size) if known is None else known
        return bool(value) if isinstance(size, torch.SymBool) else int(value)

    def _assume(self, size: Any) -> int:
        node = self._as_tensor(size)
        value = self._branches.assume(node)
        ir.notes(node).equates_sizes = bool(value and symbols.expression(size).is_Equality)
        return value

    def _guard(self, original: Callable[..., Any], node: Any, *args: Any) -> Any:
        """Torch's C++ code wants the value. It will ask again, so the answer is made a fact."""
        size = (torch.SymBool if node.pytype is bool else torch.SymInt)(node)
        with self._context.paused():
            if not _torch.depends_on_data(size) or _torch.static_value(size) is not None:
                return self._noting_lines(original, node, *args)
        value = self._read(lambda _: None, size)
        with self._context.paused():
            _torch.take_as_fact(
                size == value if node.pytype is int else size if value else torch.sym_not(size)
            )
        return value

    def guard_so_far(self) -> None:
        """Check now what has been assumed up to here, since an opaque call is made next."""
        if self._hints:
            violated = functools.partial(
                self._symbols.violated, count=len(self._context.program.shape_env.guards)
            )
            self._require_assumptions(violated)

    def _require_assumptions(self, violated: Callable[[list[int]], Any]) -> None:
        guards, sizes = self._guards, f"[{', '.join(str(source) for source, _ in self._hints)}]"
        reason = functools.partial(_broken_assumption, self._paths(), violated, self._positions)
        found = Source(sizes, " ".join(source.path for source, _ in reversed(self._hints)))
        guards.require(f"{guards.constant(violated)}({sizes}) is None", reason, found)

    def finish(self) -> None:
        guards = self._guards
        for fake, source, dense in self.stand_ins:
            buffer = self._values.alias(fake).buffer
            in_order = buffer.real.permute(symbols.dim_order(buffer.real)).is_contiguous()
            if fake.requires_grad or not buffer.input or (buffer.is_written and not in_order):
                self._context.history.restart_without(source.path)
            if buffer.is_written:
                guards.require(f"{dense} is {source}", f"{source.path} has other strides")
        if self._hints:
            # Numbers such as the bounds of a random slice may well be equal by chance.
            self._symbols.equate([x for x, path in self._paths().items() if ".shape[" in path])
            self._require_assumptions(self._symbols.violated)

    def _paths(self) -> dict[Any, str]:
        pairs = zip(self._symbols.symbols, self._hints, strict=True)
        return {symbol: source.path for symbol, (source, _) in pairs}


def _spelled(paths: dict[Any, str], expr: Any) -> str:
    """An expression of sizes, with the user's names in place of the symbols."""
    names = {str(symbol): path for symbol, path in paths.items()}
    return re.sub(
        r"\w+", lambda word: names.get(word[0], word[0]), _torch.PythonPrinter().doprint(expr)
    )


def _broken_assumption(
    paths: dict[Any, str], violated: Any, positions: dict[Any, Any], sizes: list[int]
) -> tuple[str, Position | None]:
    now = dict(zip(paths, sizes, strict=True))
    if small := [symbol for symbol, size in now.items() if size < 2]:
        return f"{paths[small[0]]} was 2 or more, and is now {now[small[0]]}", None
    expr = violated(sizes)
    values = " and ".join(f"{paths[n]} is now {now[n]}" for n in now if n in expr.free_symbols)
    return f"{values}, but the trace is for {_spelled(paths, expr)}", positions.get(expr)
