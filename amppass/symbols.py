"""Sizes that change between calls, as torch's symbolic integers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    statically_known_true,
    sym_eq,
)

from amppass import _torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The value of each symbol.
SymbolValues = Mapping[Any, int]
# The Python function for each sympy function that a size is made with, by the latter's name.
PYTHON_FORMS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Max": torch.sym_max, "Min": torch.sym_min},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **{"ToFloat": torch.sym_float, "TruncToInt": math.trunc},
    **{"FloorToInt": math.floor, "CeilToInt": math.ceil},
    **{
        "Equality": operator.eq,
        "Unequality": operator.ne,
        "And": operator.and_,
        "Or": operator.or_,
    },
    **{"LessThan": operator.le, "StrictLessThan": operator.lt},
    **{"GreaterThan": operator.ge, "StrictGreaterThan": operator.gt},
}


def expression(value: Any) -> Any:
    return value.node.expr


@functools.lru_cache(maxsize=4096)
def _minima_in(expr: Any) -> list[Any]:
    return [each for each in expr.atoms(sympy.Expr) if type(each).__name__ == "Min"]


def settled(size: torch.SymInt) -> Any:
    """Its expression, without any minimum that the trace's guards have decided."""
    expr, env = expression(size), size.node.shape_env
    for each in _minima_in(expr):
        bounds = (guard.expr for guard in env.guards if isinstance(guard.expr, sympy.Le))
        never_negative = {0, *(sympy.expand(env.replace(x.rhs - x.lhs)) for x in bounds)}
        for least in each.args:
            if all(sympy.expand(x - least) in never_negative for x in each.args):
                expr = expr.xreplace({each: least})
    return expr


def known_equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of sizes, are equal in every call. Asking adds no guard."""
    return statically_known_true(sym_eq(a, b))


def equal_in_trace(env: ShapeEnv, a: Any, b: Any) -> bool:
    """Whether two expressions had one value in the traced call."""
    return env.replace(sympy.sympify(a - b)).xreplace(env.backed_var_to_val) == 0


def known_positive(size: Any) -> bool:
    return statically_known_true(size > 0)


def _in_trace(size: torch.SymInt) -> Any:
    """An expression in which only the sizes that depend on data are left.

    Torch's own hint stays None for such a size, even once it is known to equal one of an input.
    """
    if size.node.hint is not None:
        return sympy.Integer(size.node.hint)
    return sympy.sympify(expression(size).xreplace(size.node.shape_env.backed_var_to_val))


def hint(size: Any, unknown: int = 1) -> int:
    """A size as it was in the traced call, or `unknown` if data decides it. It adds no guard."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(value) if (value := _in_trace(size)).is_number else unknown


def typical(size: Any) -> int:
    """The same, but a size that depends on data is the most that it can be, if that is known."""
    if not isinstance(size, torch.SymInt) or _in_trace(size).is_number:
        return hint(size)
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return int(bounds.upper) if bounds.upper < 2**31 else int(max(bounds.lower, 1))


def value_of(size: Any, sizes: SymbolValues) -> int:
    """A size in a call with these `sizes`, or its typical value if those do not decide it."""
    if isinstance(size, torch.SymInt) and expression(size).free_symbols <= sizes.keys():
        return int(expression(size).subs(sizes))
    return typical(size)


class SymbolSource(NamedTuple):
    """Where the inputs of a graph show the value of a symbol."""

    position: int
    # None if that input is an int.
    dim: int | None
    # The size there is this multiple of the symbol.
    factor: int

    def length_in(self, value: Any) -> int:
        return value if self.dim is None else value.shape[self.dim]

    def read(self, inputs: Sequence[Any]) -> int:
        return self.length_in(inputs[self.position]) // self.factor


def places_of(inputs: Iterable[Any]) -> dict[Any, SymbolSource]:
    """By symbol, for the fake inputs of a graph. A formula counts if its symbols have no place."""
    places: dict[Any, SymbolSource] = {}
    for position, value in enumerate(inputs):
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and not expression(size).is_number:
                factor, rest = expression(size).as_coeff_Mul()
                places.setdefault(rest, SymbolSource(position, dim, int(factor)))
    return {x: at for x, at in places.items() if x.is_Symbol or not x.free_symbols <= places.keys()}


def formulas(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """Sizes in a form that can be hashed, and compared without a guard."""
    return tuple(n if type(n) is int else expression(n) for n in sizes)


def backed_symbols_in(values: Iterable[Any]) -> list[Any]:
    """Of these tensors and sizes: the symbols that the inputs of a call decide."""
    sizes = (n for x in values for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    found = {x: n for n in sizes if isinstance(n, SYMBOLIC) for x in expression(n).free_symbols}
    return sorted((x for x, n in found.items() if x in n.node.shape_env.backed_var_to_val), key=str)


def size_from(env: ShapeEnv, expr: Any) -> Any:
    """The size that an expression stands for."""
    if not expr.free_symbols:
        return int(expr)
    return env.create_symintnode(expr, hint=int(expr.xreplace(env.backed_var_to_val)))


def substituted(size: Any, sizes: Mapping[Any, Any]) -> Any:
    """The size, if its symbols stand for these `sizes`, which may have symbols of their own."""
    if not isinstance(size, torch.SymInt):
        return size
    formulas_by_symbol = dict(zip(sizes, map(sympy.sympify, formulas(sizes.values())), strict=True))
    envs = (n.node.shape_env for n in (*sizes.values(), size) if isinstance(n, torch.SymInt))
    return size_from(next(envs), expression(size).xreplace(formulas_by_symbol))


def dense_like(value: torch.Tensor, sizes: Mapping[Any, Any]) -> torch.Tensor:
    """A tensor without gaps whose dimensions have the same order in memory."""
    shape = [substituted(size, sizes) for size in value.shape]
    return torch.empty_permuted(shape, dim_order(value), dtype=value.dtype, device=value.device)


def is_contiguous(value: torch.Tensor) -> bool:
    """In every call. Asking adds no guard."""
    block = 1
    for size, stride in zip(reversed(value.shape), reversed(value.stride()), strict=True):
        if not (known_equal(size, 1) or known_equal(stride, block)):
            return False
        block *= size
    return True


def own_size(env: ShapeEnv, hint: int) -> torch.SymInt:
    """A size of 2 or more that a pass makes up. The trace assumes nothing about it."""
    symbol = env.create_symbol(hint, _torch.size_source(f"own{hint}"), DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=hint)  # type: ignore[return-value]


def dim_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""

    def length(stride: Any) -> int:
        if not isinstance(stride, torch.SymInt):
            return stride
        # Any size of 2 or more gives the same order, so that stands for one that depends on data.
        traced = _in_trace(stride)
        return int(traced.subs(dict.fromkeys(traced.free_symbols, 2)))

    strides = list(map(length, tensor.stride()))
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


class Symbols:
    """The symbols of one `ShapeEnv`, and a check of all that torch has assumed about them."""

    def __init__(self, env: ShapeEnv) -> None:
        self._env = env
        self.symbols: list[sympy.Symbol] = []
        self._checks: list[tuple[Any, Callable[..., Any]]] = []

    def new(self, size: int) -> torch.SymInt:
        """For a size of 2 or more. Torch reasons on that ground, so 0 and 1 stay constants."""
        source = _torch.size_source(f"size{len(self.symbols)}")
        self.symbols.append(self._env.create_symbol(size, source, DimDynamic.DYNAMIC))
        return self._env.create_symintnode(self.symbols[-1], hint=size)  # type: ignore[return-value]

    def equate(self, candidates: Sequence[sympy.Symbol]) -> None:
        """Take `b * t == B * T` or `b * t <= B * T` for `b == B` and `t == T`, if that is so now.

        A loss that flattens its labels or gathers by them ties their sizes no closer to those of
        the logits. The passes could not tell from that which label belongs to which token.
        """
        env = self._env
        for guard in list(env.guards):
            if not isinstance(relation := env.replace(guard.expr), (sympy.Eq, sympy.Le, sympy.Ge)):
                continue
            left, right = (
                [x for x in candidates if x in one.free_symbols - other.free_symbols]
                for one, other in (relation.args, relation.args[::-1])
            )
            pairs = dict(zip(left, right, strict=False))
            if not pairs or not all(equal_in_trace(env, *pair) for pair in pairs.items()):
                continue
            if sympy.expand((relation.lhs - relation.rhs).xreplace(pairs)) == 0:
                for a, b in pairs.items():
                    _torch.take_as_fact(size_from(env, a) == size_from(env, b))

    def function(self, expr: Any) -> Callable[..., Any]:
        """Computes an expression from the values of all the symbols."""
        return _compile(tuple(self.symbols), expr)

    def violated(self, sizes: Sequence[int], count: int | None = None) -> Any:
        """An assumption that these sizes break, or None. The passes and Inductor add to them.

        Given the first few sizes, it checks the first `count` assumptions. Those about a pass's
        `own_size` have only shaped fake values, and do not count.
        """
        if min(sizes, default=2) < 2:
            return "a size of 2 or more"
        for guard in self._env.guards[len(self._checks) :]:
            expr = guard.expr if guard.expr.free_symbols <= set(self.symbols) else sympy.true
            self._checks.append((expr, self.function(expr)))
        padded = [*sizes, *[2] * (len(self.symbols) - len(sizes))]
        return next((expr for expr, holds in self._checks[:count] if not holds(*padded)), None)


@functools.lru_cache(maxsize=4096)
def _compile(symbols: tuple[sympy.Symbol, ...], expr: Any) -> Callable[..., Any]:
    code = f"lambda {', '.join([*map(str, symbols), '*_'])}: {_torch.PythonPrinter().doprint(expr)}"
    return eval(code, dict(_torch.SYMPY_INTERP))
