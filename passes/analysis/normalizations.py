"""Finds normalisations that are written out, such as `x * rsqrt(mean(x**2) + eps)`.

Intervals alone cannot bound these, because they forget that both factors come from one x.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import aten
from amppass.ir.operands import arguments

_EXPONENTS = {aten.sqrt: 0.5, aten.rsqrt: -0.5, aten.reciprocal: -1.0, aten.expand: 1.0}
# Squares below this may have underflowed, so only an epsilon above it keeps the quotient bounded.
_LEAST_SQUARE = 1e-30


def norm_of(x: Any, factor: Any, exponent: float) -> fx.Node | None:
    """The reduction of x, if `factor**exponent` is at most one over the norm that it gives.

    That is a vector norm, or a sum or mean of squares under a root.
    """
    has_epsilon = False
    while ir.dtype_of(factor) in (torch.float32, torch.float64):
        op = ir.packet(factor)
        if op in (aten.linalg_vector_norm, aten.mean, aten.sum):
            return factor if has_epsilon and _measures(factor, x, exponent) else None
        if op in _EXPONENTS:
            exponent *= _EXPONENTS[op]
        elif op not in (aten.pow, aten.add, aten.clamp_min, aten.clamp):
            return None
        else:
            _, operand, *rest = arguments(factor).values()
            if not isinstance(operand, (int, float)):
                return None
            if op is aten.pow:
                exponent *= operand
            elif exponent < 0 < operand and rest in ([], [1] if op is aten.add else [None]):
                has_epsilon |= -2 * exponent * math.log(operand) >= math.log(_LEAST_SQUARE)
            else:
                return None
        factor = factor.args[0]
    return None


def _measures(reduction: fx.Node, x: Any, exponent: float) -> bool:
    given = arguments(reduction)
    source = given["self"]
    # Otherwise the result would broadcast along other dimensions than it was reduced over.
    if not (given.get("keepdim") or ir.val(reduction).ndim == 0):
        return False
    if ir.packet(reduction) is aten.linalg_vector_norm:
        return source is x and exponent == -1 and given["ord"] in (1, 2, math.inf)
    squares = ((aten.pow.Tensor_Scalar, (x, 2)), (aten.mul.Tensor, (x, x)))
    is_wide = ir.dtype_of(source) in (torch.float32, torch.float64)
    return is_wide and exponent == -0.5 and (source.target, source.args) in squares
