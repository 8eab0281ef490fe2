"""The scale degree of a pointwise op, which sympy derives from the op's formula."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import sympy
from sympy import Abs, Max, Min, sqrt

from amppass.ir import aten

# Each takes the op's arguments in the order of its schema. A mask counts as 0 or 1.
FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.add: lambda x, y, alpha=1: x + alpha * y,
    aten.sub: lambda x, y, alpha=1: x - alpha * y,
    aten.rsub: lambda x, y, alpha=1: y - alpha * x,
    aten.mul: lambda x, y: x * y,
    aten.div: lambda x, y, rounding=None: sympy.floor(x / y) if rounding else x / y,
    aten.neg: lambda x: -x,
    aten.reciprocal: lambda x: 1 / x,
    aten.pow: lambda x, y: x**y,
    aten.sqrt: sqrt,
    aten.rsqrt: lambda x: 1 / sqrt(x),
    aten.abs: Abs,
    aten.hypot: lambda x, y: sqrt(x**2 + y**2),
    aten.relu: lambda x: Max(x, 0),
    aten.maximum: Max,
    aten.minimum: Min,
    aten.clamp_min: Max,
    aten.clamp_max: Min,
    aten.lerp: lambda x, y, weight: x + weight * (y - x),
    aten.addcmul: lambda x, y, z, value=1: x + value * y * z,
    aten.addcdiv: lambda x, y, z, value=1: x + value * y / z,
    aten.where: lambda mask, x, y: mask * x + (1 - mask) * y,
    aten.masked_fill: lambda x, mask, value: (1 - mask) * x + mask * value,
}

_S = sympy.Symbol("S", positive=True)


class Scaled(int):
    """A tensor argument that is S to this power times its true value."""


@functools.cache
def _degree(op: Any, args: tuple[Any, ...], is_tensor: tuple[bool, ...]) -> int | None:
    def formula(scale: Any) -> Any:
        symbols = sympy.symbols(f"x:{len(args)}", real=True)
        return sympy.sympify(
            FORMULAS[op](
                *(
                    x * scale**arg
                    if tensor
                    else sympy.nsimplify(arg)
                    if isinstance(arg, float)
                    else arg
                    for x, arg, tensor in zip(symbols, map(_plain, args), is_tensor, strict=True)
                )
            )
        )

    true, scaled = formula(sympy.Integer(1)), formula(_S)
    if true == 0:
        return None
    for degree in (1, 2):
        gap = (scaled - _S**degree * true).rewrite(Abs)
        if sympy.expand(gap) == 0 or sympy.simplify(sympy.factor_terms(gap)) == 0:
            return degree
    return None


def _plain(arg: Any) -> Any:
    return int(arg) if isinstance(arg, int) else arg


def pointwise_degree(op: Any, args: list[Any]) -> int | None:
    """k, if the result is S^k times its true value for k of 1 or 2. Otherwise None."""
    if op is not aten.pow:  # elsewhere a number matters only in being zero or not
        args = [Scaled(0) if isinstance(arg, (float, complex)) and arg else arg for arg in args]
    return _degree(op, tuple(args), tuple(isinstance(arg, Scaled) for arg in args))
