"""Sizes that have been seen to change. From the next trace on, they are symbols."""

from __future__ import annotations

import functools
import numbers
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from amppass import _torch, symbols
from amppass.capture.base.history import Restart
from amppass.capture.base.source_lines import Position, running_position
from amppass.capture.guards.builder import Source
from amppass.capture.symbolic.scalars import Expr, Number
from amppass.ir import aten

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


def _dense(tensor: Tensor, order: list[int], inverse: list[int]) -> Tensor:
    """The tensor, laid out without gaps in this order of dimensions."""
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse)


class Sizes:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._guards = tracer, tracer.guards
        self._symbols = symbols.Symbols(tracer.program.fake_mode.shape_env)  # type: ignore[arg-type]
        self._values: list[tuple[Source, int]] = []
        self._of_numbers: dict[Expr, torch.SymInt] = {}
        # Where the step has made torch assume each thing of the sizes.
        self._positions: dict[Any, Position | None] = {}
        # The graph inputs that are Python ints used as sizes.
        self.inputs: dict[fx.Node, Expr] = {}
        self.stand_ins: list[tuple[Tensor, Source, Source]] = []

    def _symbol(self, source: Source, size: int) -> torch.SymInt:
        self._values.append((source, size))
        return self._symbols.new(size)

    def stand_in(self, tensor: Tensor, source: Source) -> Tensor:
        """A fake tensor with symbolic sizes, or the tensor itself if its sizes have held still."""
        tracer, guards = self._tracer, self._guards
        if (
            type(tensor) is not Tensor
            or tensor.requires_grad
            or tensor.layout != torch.strided
            or tensor.is_nested
        ):
            return tensor
        sizes = enumerate(tensor.shape)
        changing = [
            tracer.history.changes(f"{source.path}.shape[{d}]", n) and n > 1 for d, n in sizes
        ]
        if not any(changing) or source.path in tracer.history.concrete:
            return tensor
        if not tracer.history.has_symbolic_tensors:
            tracer.history.has_symbolic_tensors = True
            raise Restart  # this time with the Python versions of ops, which can take symbols
        fixed = [f"shape[{d}] == {n}" for d, n in enumerate(tensor.shape) if not changing[d]]
        checks = [f"ndim == {tensor.ndim}", *fixed, "requires_grad is False"]
        checks += [
            f"{key} == {guards.constant(getattr(tensor, key))}"
            for key in ("dtype", "device", "layout")
        ]
        guards.require_value(source, tensor, " and ".join(f"{source}.{check}" for check in checks))
        order = symbols.dim_order(tensor)
        inverse = [order.index(dim) for dim in range(tensor.ndim)]
        dense = guards.fetch(
            f"{guards.constant(_dense)}({source}, {order}, {inverse})", source.path
        )
        shape = [
            self._symbol(Source(f"{source}.shape[{d}]", f"{source.path}.shape[{d}]"), n)
            if changing[d]
            else n
            for d, n in enumerate(tensor.shape)
        ]
        with tracer.program.fake_mode:
            value = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
        fake = tracer.values.input_tensor(tensor, dense, value)
        self.stand_ins.append((fake, source, dense))
        return fake

    def from_number(self, number: Number) -> Any:
        """What a torch function gets for an int that changes: a symbol, if it can be one."""
        expr, tracer = number.expr, self._tracer
        if expr.kind is not int and issubclass(expr.kind, numbers.Integral):  # one of NumPy's
            return self.from_number(tracer.numbers.apply(int, number))
        if expr.kind is int and not expr.source:
            with tracer.internal():
                early = tracer.numbers.ahead_of_launch(expr)
            if early is not None:
                return self.from_number(early)
        if not expr.source or expr.kind is not int or expr.hint < 2:
            return tracer.numbers.fix(number)
        if expr not in self._of_numbers:
            with tracer.internal():
                size = self._of_numbers[expr] = self._symbol(expr.source, expr.hint)
                self.inputs[tracer.program.add_input("size", size)] = expr
        return self._of_numbers[expr]

    def to_number(self, size: Any) -> Any:
        """A symbolic size as a number, for Python's arithmetic or for a result."""
        tracer, expr = self._tracer, symbols.expression(size)
        kind = float if isinstance(size, torch.SymFloat) else int
        with tracer.internal():
            if not expr.free_symbols:
                return kind(expr)
            if not expr.free_symbols <= set(self._symbols.symbols):
                return Number(tracer, Expr(kind, node=self._as_tensor(size)))
            function = self._symbols.function(expr)
            arguments = ", ".join(str(source) for source, _ in self._values)
            call = f"{self._guards.constant(function)}({arguments})"
            held = self._guards.fetch(call, _spelled(self._paths(), expr))
            return tracer.numbers.from_slot(function(*(n for _, n in self._values)), held, kind)

    def _as_tensor(self, size: Any) -> fx.Node:
        dtype = {
            torch.SymInt: torch.int64,
            torch.SymFloat: torch.float64,
            torch.SymBool: torch.bool,
        }
        return self._tracer.program.emit(
            aten.scalar_tensor.default, size, dtype=dtype[type(size)], device="cpu"
        )

    def patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        def text(size: Any, spec: str = "") -> str:
            return format(self.to_number(size), spec)

        reads = [
            (torch.SymBool, "__bool__"),
            (torch.SymInt, "__int__"),
            (torch.SymInt, "__index__"),
        ]
        guards = [(SymNode, "guard_bool"), (SymNode, "guard_int")]
        return [
            *(
                (kind, name, functools.partial(self._guard, getattr(kind, name)))
                for kind, name in guards
            ),
            *(
                (kind, name, text)
                for kind in symbols.SYMBOLIC[:2]
                for name in ("__repr__", "__format__")
            ),
            *(
                (kind, name, functools.partial(self._read, getattr(kind, name)))
                for kind, name in reads
            ),
        ]

    def _noting_lines(self, original: Callable[..., Any], *args: Any) -> Any:
        assumed = self._tracer.program.shape_env.guards
        count, result = len(assumed), original(*args)
        self._positions.update({guard.expr: running_position() for guard in assumed[count:]})
        return result

    def _read(self, original: Callable[[Any], Any], size: Any) -> Any:
        """Python wants a size's value. If it depends on data, that is a branch on data."""
        with self._tracer.internal():
            if not _torch.depends_on_data(size):
                return self._noting_lines(original, size)
            known = _torch.static_value(size)
            value = self._tracer.branches.assume(self._as_tensor(size)) if known is None else known
        return bool(value) if isinstance(size, torch.SymBool) else int(value)

    def _guard(self, original: Callable[..., Any], node: Any, *args: Any) -> Any:
        """Torch's C++ code wants the value. It will ask again, so the answer is made a fact."""
        size = (torch.SymBool if node.pytype is bool else torch.SymInt)(node)
        with self._tracer.paused():
            if not _torch.depends_on_data(size) or _torch.static_value(size) is not None:
                return self._noting_lines(original, node, *args)
        value = self._read(lambda _: None, size)
        with self._tracer.paused():
            _torch.take_as_fact(
                size == value if node.pytype is int else size if value else torch.sym_not(size)
            )
        return value

    def finish(self) -> None:
        tracer, guards = self._tracer, self._guards
        for fake, source, dense in self.stand_ins:
            buffer = tracer.values.alias(fake).buffer
            in_order = buffer.real.permute(symbols.dim_order(buffer.real)).is_contiguous()
            if fake.requires_grad or not buffer.input or (buffer.is_written and not in_order):
                tracer.history.concrete.add(source.path)  # only the user's own tensor will do
                raise Restart
            if buffer.is_written:
                guards.require(f"{dense} is {source}", f"{source.path} has other strides")
        if self._values:
            sizes = f"[{', '.join(str(source) for source, _ in self._values)}]"
            violated = self._symbols.violated
            reason = functools.partial(_broken_assumption, self._paths(), violated, self._positions)
            found = Source(sizes, " ".join(source.path for source, _ in reversed(self._values)))
            guards.require(f"{guards.constant(violated)}({sizes}) is None", reason, found)

    def _paths(self) -> dict[Any, str]:
        pairs = zip(self._symbols.symbols, self._values, strict=True)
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


def is_size_error(error: BaseException) -> bool:
    return isinstance(error, GuardOnDataDependentSymNode)
