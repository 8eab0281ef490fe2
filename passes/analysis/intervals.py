"""Interval arithmetic that allows for fp32's rounding.

It works on floats, since sympy's numbers are too slow for thousands of nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

INF = math.inf
EPS = torch.finfo(torch.float32).eps
_TINY, _HUGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
# What one fp32 op may be off by, with room for kernels that approximate.
_ROUNDING = 16 * EPS


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def nearest(self, number: float) -> float:
        return min(max(number, self.low), self.high)

    def times(self, other: Interval) -> Interval:
        # Zero times infinity is NaN, which no interval speaks of.
        products = [a * b if a and b else 0.0 for a in self for b in other]
        return Interval(min(products), max(products))

    def plus(self, other: Interval) -> Interval:
        low, high = self.low + other.low, self.high + other.high
        return Interval(-INF if math.isnan(low) else low, INF if math.isnan(high) else high)

    def padded(self, error: float, tiny: float = _TINY, huge: float = _HUGE) -> Interval:
        """Allows for a relative error, for underflow below `tiny` and overflow above `huge`."""

        def up(end: float) -> float:
            if end > 0:
                end = max(end * (1 + error), tiny)
                return end if end <= huge else INF
            return max(end, -huge) * max(1 - error, 0) if end < -tiny else 0.0

        return Interval(-up(-self.low) or 0.0, up(self.high))


EVERYTHING, _ZERO = Interval(-INF, INF), Interval(0.0, 0.0)


class Range(NamedTuple):
    """What is known of a tensor's values.

    `bounds` is a proof: it holds every value but NaN. `reach` is how far the step's own constants
    and bounded ops carry the value, with whatever is unknown taken as 0 and no sum taken at its
    worst. So `x.masked_fill(m, -1e9)` has no bounds but reaches -1e9, and `x.clamp(-1e9, 1e9)` has
    bounds but reaches nothing.
    """

    bounds: Interval
    reach: Interval


UNKNOWN = Range(EVERYTHING, _ZERO)


def make(bounds: Interval, reach: Interval = _ZERO) -> Range:
    """The range whose reach is finite, and as near to the given one as the bounds allow."""
    low, high = (end if math.isfinite(end) else 0.0 for end in map(bounds.nearest, reach))
    return Range(bounds, Interval(min(low, high), max(low, high)))


def spanning(low: float, high: float) -> Range:
    """A value that is meant to fill its bounds."""
    return make(Interval(low, high), Interval(low, high))


def within(low: float, high: float) -> Range:
    return make(Interval(low, high))


def number(value: float) -> Range:
    if math.isnan(value):
        return UNKNOWN
    exact = spanning(value, value)
    mantissa, exponent = math.frexp(value)
    is_fp32 = math.isinf(value) or ((mantissa * 2**24).is_integer() and -126 < exponent <= 128)
    return exact if is_fp32 else rounded(exact, EPS)


def rounded(x: Range, error: float = _ROUNDING) -> Range:
    return make(x.bounds.padded(error), x.reach)


def _each(function: Callable[..., Interval], *operands: Range) -> Range:
    return make(function(*(x.bounds for x in operands)), function(*(x.reach for x in operands)))


def hull(*operands: Range) -> Range:
    return _each(lambda *xs: Interval(min(x.low for x in xs), max(x.high for x in xs)), *operands)


def maximum(x: Range, y: Range) -> Range:
    return _each(lambda a, b: Interval(max(a.low, b.low), max(a.high, b.high)), x, y)


def minimum(x: Range, y: Range) -> Range:
    return neg(maximum(neg(x), neg(y)))


def neg(x: Range) -> Range:
    return _each(lambda a: Interval(-a.high, -a.low), x)


def absolute(x: Range) -> Range:
    return _each(lambda a: Interval(max(a.low, -a.high, 0.0), a.magnitude), x)


def add(x: Range, y: Range) -> Range:
    return rounded(_each(Interval.plus, x, y))


def mul(x: Range, y: Range) -> Range:
    return x if y.bounds == (1, 1) else rounded(_each(Interval.times, x, y))


def reciprocal(x: Range) -> Range:
    """Reaches the end nearest to 0 alone: the epsilon in a divisor is a guard, not a value."""
    low, high = x.bounds
    return UNKNOWN if low <= 0 <= high else rounded(within(1 / high, 1 / low))


def rising(function: Callable[[float], float], x: Range) -> Range:
    """The image under a function that never falls."""

    def at(end: float) -> float:
        try:
            return float(function(end))
        except OverflowError:
            return math.copysign(INF, end)

    return rounded(_each(lambda a: Interval(at(a.low), at(a.high)), x))


def power(x: Range, exponent: float) -> Range:
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    if exponent == 0:
        return number(1.0)
    if exponent % 2 == 1:
        return rising(lambda end: end**exponent, x)
    # Under a fractional power, a negative number gives NaN, but -inf gives inf.
    is_even = exponent % 2 == 0 or x.bounds.low == -INF
    return rising(lambda end: max(end, 0.0) ** exponent, absolute(x) if is_even else x)


def total(term: Range, count: Interval) -> Range:
    """A sum of `count` terms."""
    return rounded(make(term.bounds.times(count), term.reach), summing_error(count))


def summing_error(count: Interval) -> float:
    # However long a sum is, rounding cannot add more than a term's own size to it.
    return min(count.high * EPS, 1.0) + _ROUNDING


def stored_as(x: Range, dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return spanning(0.0, 1.0)
    if dtype in (torch.float32, torch.float64):
        return x
    if dtype in (torch.float16, torch.bfloat16):
        info = torch.finfo(dtype)
        return make(x.bounds.padded(4 * info.eps, info.tiny, info.max), x.reach)
    if dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        return UNKNOWN
    limits = torch.iinfo(dtype)
    if limits.min <= x.bounds.low and x.bounds.high <= limits.max:
        low, high = math.ceil(x.bounds.low), math.floor(x.bounds.high)
        return make(Interval(float(low), float(high)), x.reach)
    # It may have wrapped around.
    whole = Interval(float(limits.min), float(limits.max))
    return spanning(*whole) if limits.bits == 8 else make(whole, x.reach)
