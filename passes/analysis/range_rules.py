"""The range of each op's result, from the ranges of its operands. Other ops' are unknown."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import aten
from amppass.ir.operands import REARRANGEMENTS, arguments, multiplicands, ops
from amppass.passes.analysis import intervals as iv
from amppass.passes.analysis.intervals import INF, UNKNOWN, Interval, Range
from amppass.passes.analysis.normalizations import norm_of

# A matmul may get its operands and its result rounded to bf16, and its range must still hold.
_NARROWING = 2 * torch.finfo(torch.bfloat16).eps
# A clamp to limits this small, like ReLU6, is an activation. A wider one is only a guard.
_ACTIVATION_LIMIT = 10.0
# The rounding of an exponent costs more, the larger the logarithm of the result is.
_EXPONENT_ERROR = 128 * iv.EPS
_LARGEST_INT64 = math.nextafter(2.0**63, 0)
_ZERO, _ONE = iv.number(0.0), iv.number(1.0)


class RangedCall:
    """A node, with the ranges of its arguments by position or by name."""

    def __init__(self, node: fx.Node, known: Callable[[Any], Range]) -> None:
        self.node, self.known, self.args = node, known, arguments(node)

    def __getitem__(self, key: int | str) -> Range:
        return self.known(self.args[key] if isinstance(key, str) else [*self.args.values()][key])

    def shape(self, position: int = 0) -> list[Any]:
        return list(ir.val(self.node.args[position]).shape)

    def weighted(self, x: Range, factor: str) -> Range:
        return iv.mul(x, self[factor]) if factor in self.args else x


# An op with several results gives a list, which may leave out the last ones.
Rule = Callable[[RangedCall], Range | list[Range]]


def size_range(size: Any) -> Range:
    """A symbolic size has the bounds that the trace is guarded by, and reaches today's value."""
    if isinstance(size, int):
        return iv.number(float(size))
    limits, hint = size.node.shape_env.bound_sympy(symbols.expression(size)), symbols.hint(size, 0)
    low, high = (float(end) for end in (limits.lower, limits.upper))
    return iv.make(Interval(low, high), Interval(hint, hint))


def _count(sizes: Iterable[Any]) -> Interval:
    each = (size_range(size).bounds for size in sizes)
    return functools.reduce(Interval.times, each, Interval(1.0, 1.0))


def _reduced_count(node: fx.Node) -> Interval:
    shape, dims = ir.val(node.args[0]).shape, arguments(node).get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    return _count([shape[dim] for dim in dims] if dims and shape else shape)


def _arange(call: RangedCall) -> Range:
    start = call["start"] if "start" in call.args else _ZERO
    end, step = call["end"], call.args.get("step", 1)
    is_whole = all(isinstance(x, int) for x in (call.args.get("start", 0), step))
    if not (is_whole or ir.val(call.node).is_floating_point()):
        return UNKNOWN
    if is_whole and isinstance(call.args["end"], int):
        end = iv.number(call.args["end"] - math.copysign(1, step))
    found = _between(start, end)
    if ir.dtype_of(call.node) != torch.int64:
        return found
    # A size has no upper bound, but a count up to it does not wrap around.
    return iv.minimum(found, iv.within(_LARGEST_INT64, _LARGEST_INT64))


def _spaced(call: RangedCall) -> Range:
    if not ir.val(call.node).is_floating_point():
        return UNKNOWN
    steps = _between(call[0], call[1])
    return _raised(call["base"], steps) if "base" in call.args else steps


def _between(start: Range, end: Range) -> Range:
    """Steps are added to the start, so the error is relative to the larger end."""
    both = iv.hull(start, end)
    if start.bounds == (0, 0):
        return iv.rounded(both)
    error = 4 * iv.EPS * both.bounds.magnitude
    return iv.add(both, iv.within(-error, error))


def _converted(call: RangedCall, source: int) -> Range:
    x, before, after = call[source], ir.dtype_of(call.node.args[source]), ir.val(call.node).dtype
    if after.is_floating_point:
        return x if before == torch.float32 or x.bounds.magnitude <= 1 else iv.rounded(x, iv.EPS)
    is_whole = before is not None and not before.is_floating_point
    return x if is_whole else iv.make(iv.EVERYTHING, x.reach)  # NaN becomes any integer


def _filled(call: RangedCall, position: int) -> Range:
    """A number may be cut to the integer dtype of the tensor that it fills."""
    value = [*call.args.values()][position]
    if isinstance(value, fx.Node) and ir.dtype_of(value):
        return _converted(call, position)
    if ir.val(call.node).dtype.is_floating_point or isinstance(value, int):
        return call[position]
    return iv.rising(math.trunc, call[position])


def _normalised(count: Interval) -> Range:
    """Values whose mean square is at most 1."""
    limit = math.sqrt(count.high) * (1 + iv.summing_error(count))
    return iv.make(Interval(-limit, limit), Interval(-1.0, 1.0))


def _written_out_norm(x: Any, factor: Any, exponent: float) -> Range | None:
    if not (reduction := norm_of(x, factor, exponent)):
        return None
    is_mean = ir.packet(reduction) is aten.mean
    count = _reduced_count(reduction)
    return _normalised(count) if is_mean else iv.rounded(_UNIT, iv.summing_error(count))


def _mul(call: RangedCall) -> Range:
    x, y = call.node.args
    if x is y:
        return iv.power(call[0], 2)
    return _written_out_norm(x, y, 1) or _written_out_norm(y, x, 1) or iv.mul(call[0], call[1])


def _div(call: RangedCall) -> Range:
    quotient = iv.mul(call[0], iv.reciprocal(call[1]))
    if call.args.get("rounding_mode") or ir.packet(call.node) is aten.floor_divide:
        return _to_whole(quotient)
    return _written_out_norm(call.node.args[0], call.node.args[1], -1) or quotient


def _to_whole(x: Range) -> Range:
    return iv.hull(iv.rising(math.floor, x), iv.rising(math.ceil, x))


def _exp(x: Range) -> Range:
    # In exp(x - y) with an unknown y, that y is what keeps the result small.
    found = iv.rising(math.exp, x if x.bounds.high < INF else iv.make(x.bounds))
    return iv.rounded(found, _EXPONENT_ERROR)


def _raised(base: Range, exponent: Range) -> Range:
    if base.bounds.low <= 0:
        return UNKNOWN
    return iv.hull(_exp(iv.mul(exponent, _log(base))), _ONE)  # 1 ** NaN and NaN ** 0 are 1


def _log(x: Range) -> Range:
    return iv.rising(lambda end: math.log(end) if end > 0 else -INF, x)


def _pow(call: RangedCall) -> Range:
    exponent = call.args["exponent"]
    if not isinstance(exponent, (int, float)):
        return _raised(call[0], call[1])
    if exponent < 0 and not ir.val(call.node).dtype.is_floating_point:
        return UNKNOWN
    return iv.rounded(iv.power(call[0], exponent), _EXPONENT_ERROR)


def _lerp(call: RangedCall) -> Range:
    weight = call[2].bounds
    return _between(call[0], call[1]) if weight.low >= 0 and weight.high <= 1 else UNKNOWN


def _remainder(call: RangedCall) -> Range:
    if call[1].bounds.low <= 0:
        return UNKNOWN
    return iv.make(Interval(0.0, call[1].bounds.high), call[0].reach)


def _clamp(call: RangedCall) -> Range:
    x = call[0]
    if call.args.get("min", call.args.get("min_val")) is not None:
        x = iv.maximum(x, call[1])
    if call.args.get("max", call.args.get("max_val")) is not None:
        x = iv.minimum(x, call[-1])
    ends = zip(x.bounds, x.reach, strict=True)
    reach = (limit if abs(limit) <= _ACTIVATION_LIMIT else end for limit, end in ends)
    return iv.make(x.bounds, Interval(*reach))


def _squashed(function: Callable[[float], float], low: float) -> Rule:
    """A function that rises from `low` to 1. Kernels compute it to within an absolute error."""

    def rule(call: RangedCall) -> Range:
        first, last = map(function, call[0].bounds)
        return iv.spanning(max(first - 8 * iv.EPS, low), min(last + 8 * iv.EPS, 1.0))

    return rule


def _gated(dip: float) -> Rule:
    """x times a gate between 0 and 1, which never falls below `dip`."""
    return lambda call: iv.rounded(iv.hull(iv.maximum(call[0], _ZERO), iv.within(dip, 0.0)))


def _largest(x: Range) -> Range:
    """A masked maximum does not reach the mask's value."""
    return iv.make(x.bounds, Interval(x.reach.high, x.reach.high))


def _extreme(call: RangedCall, sign: int) -> Range | list[Range]:
    if "other" in call.args:
        return (iv.maximum if sign > 0 else iv.minimum)(call[0], call[1])
    values = _largest(call[0]) if sign > 0 else iv.neg(_largest(iv.neg(call[0])))
    return values if ir.dtype_of(call.node) else [values, _index(call)]


def _index(call: RangedCall) -> Range:
    return iv.within(0.0, max(_reduced_count(call.node).high - 1, 0.0))


def _summand(call: RangedCall) -> Range:
    return _converted(call, 0) if call.args.get("dtype") else call[0]


def _cumsum(call: RangedCall) -> Range:
    term = _summand(call)
    return iv.hull(term, iv.total(term, _reduced_count(call.node)))


def _mean(x: Range, count: Interval) -> Range:
    # The sum may overflow where the mean would not.
    overflows = x.bounds.magnitude * min(count.high, 2.0**63) > torch.finfo(torch.float32).max / 2
    if overflows:
        x = iv.make(x.bounds.times(Interval(1.0, INF)), x.reach)
    return iv.rounded(x, iv.summing_error(count))


def _logsumexp(call: RangedCall) -> Range:
    return iv.add(_largest(call[0]), iv.rounded(iv.within(0.0, _reduced_count(call.node).high)))


def _affine(call: RangedCall, normalised: Range) -> list[Range]:
    weight = _ONE if call.args["weight"] is None else call["weight"]
    bias = _ZERO if call.args.get("bias") is None else call["bias"]
    return [iv.add(iv.mul(normalised, weight), bias)]


def _layer_norm(call: RangedCall) -> list[Range]:
    count = _count(call.shape()[-len(call.args["normalized_shape"]) :])
    has_epsilon = call.args["eps"] is None or call.args["eps"] > 0
    return _affine(call, _normalised(count)) if has_epsilon else []


def _group_norm(call: RangedCall) -> list[Range]:
    share = 1 / call.args["group"]
    count = _count(call.shape()[1:]).times(Interval(share, share))
    return _affine(call, _normalised(count)) if call.args["eps"] > 0 else []


def _batch_norm(call: RangedCall) -> list[Range]:
    """Running statistics are unknown, and so is what they normalise."""
    batch, _, *rest = call.shape()
    is_bounded = call.args["training"] and call.args["eps"] > 0
    return _affine(call, _normalised(_count([batch, *rest]))) if is_bounded else []


def _narrowed(x: Range) -> Range:
    half = torch.finfo(torch.float16)
    return iv.make(x.bounds.padded(_NARROWING, half.tiny), x.reach)


def product_range(call: RangedCall) -> Range:
    """What a matmul gives before anything is added."""
    x, y = multiplicands(call.node)
    shape = ir.val(x).shape
    inner = [shape[0], shape[-1]] if ir.packet(call.node) is aten.addbmm else shape[-1:]
    term = iv.mul(_narrowed(call.known(x)), _narrowed(call.known(y)))
    return _narrowed(iv.total(term, _count(inner)))


def _matmul(call: RangedCall) -> Range:
    product = call.weighted(product_range(call), "alpha")
    if not call.args.get("beta"):
        return product
    return _narrowed(iv.add(product, call.weighted(_narrowed(call[0]), "beta")))


def _convolution(call: RangedCall) -> Range:
    weight = call.shape(1)
    count = _count([weight[0 if call.args["transposed"] else 1], *weight[2:]])
    term = iv.mul(_narrowed(call[0]), _narrowed(call[1]))
    may_miss = call.args["transposed"] or any(call.args["padding"])
    product = iv.total(term, Interval(0.0, count.high) if may_miss else count)
    bias = _ZERO if call.args["bias"] is None else _narrowed(call["bias"])
    return _narrowed(iv.add(product, bias))


def _kept(x: Range, dropout: float) -> Range:
    return iv.hull(iv.mul(x, iv.number(1 / (1 - dropout) if dropout < 1 else 0.0)), _ZERO)


def _attention(call: RangedCall) -> Range:
    """A mean of rows of v, or 0 where all are masked."""
    mean = _mean(_narrowed(call["v"]), _count(call.shape(2)[-2:-1]))
    return _narrowed(_kept(mean, call.args["dropout"]))


def _scatter(call: RangedCall) -> Range:
    if call.args.get("reduce") or call.args.get("accumulate"):
        return UNKNOWN
    return iv.hull(call[0], _filled(call, 3 if "dim" in call.args else 2))


def _fixed(result: Range) -> Rule:
    return lambda _: result


_UNIT = iv.spanning(-1.0, 1.0)
_RULES: dict[str, Rule] = {
    # Constants and random numbers
    "zeros zeros_like new_zeros zero": _fixed(_ZERO),
    "ones ones_like new_ones": _fixed(_ONE),
    "scalar_tensor": lambda call: _filled(call, 0),
    "full full_like fill": lambda call: _filled(call, 1),
    "new_full": lambda call: _filled(call, 2),
    "arange": _arange,
    "linspace logspace": _spaced,
    "eye bernoulli rand rand_like": _fixed(iv.spanning(0.0, 1.0)),
    "uniform": lambda call: _between(call[1], call[2]),
    "randint randint_like": lambda call: iv.rounded(
        iv.hull(call["low"] if "low" in call.args else _ZERO, call["high"])
    ),
    "randperm": lambda call: iv.rounded(iv.hull(_ZERO, call[0])),
    # Moving values about
    "_to_copy": lambda call: _converted(call, 0),
    "copy": lambda call: _converted(call, 1),
    "cat stack": lambda call: iv.hull(*map(call.known, call.args["tensors"])),
    "where": lambda call: iv.hull(call[1], call[2]),
    "select_scatter slice_scatter diagonal_scatter": lambda call: iv.hull(
        call[0], _converted(call, 1)
    ),
    "masked_fill masked_scatter index_put index_fill index_copy scatter": _scatter,
    "constant_pad_nd": lambda call: iv.hull(call[0], _filled(call, 2)),
    "tril triu diag_embed im2col select_backward slice_backward threshold_backward": lambda call: (
        iv.hull(call[0], _ZERO)
    ),
    "native_dropout": lambda call: [iv.hull(call[0], _kept(call[0], call.args["p"]))],
    "native_dropout_backward": lambda call: iv.hull(iv.mul(call[0], call[2]), _ZERO),
    # Arithmetic
    "add": lambda call: iv.add(call[0], call.weighted(call[1], "alpha")),
    "sub": lambda call: iv.add(call[0], iv.neg(call.weighted(call[1], "alpha"))),
    "rsub": lambda call: iv.add(call[1], iv.neg(call.weighted(call[0], "alpha"))),
    "mul": _mul,
    "div floor_divide": _div,
    "addcmul": lambda call: iv.add(call[0], call.weighted(iv.mul(call[1], call[2]), "value")),
    "lerp": _lerp,
    "neg": lambda call: iv.neg(call[0]),
    "abs": lambda call: iv.absolute(call[0]),
    "reciprocal": lambda call: iv.reciprocal(call[0]),
    "sqrt": lambda call: iv.power(call[0], 0.5),
    "rsqrt": lambda call: iv.power(call[0], -0.5),
    "pow": _pow,
    "exp": lambda call: _exp(call[0]),
    "exp2": lambda call: _exp(iv.mul(call[0], iv.number(math.log(2)))),
    "log": lambda call: _log(call[0]),
    "log1p": lambda call: iv.rising(lambda x: math.log1p(x) if x > -1 else -INF, call[0]),
    "floor ceil trunc round": lambda call: (
        UNKNOWN if call.args.get("decimals") else _to_whole(call[0])
    ),
    "remainder": _remainder,
    # Activations
    "clamp clamp_min clamp_max hardtanh": _clamp,
    "relu": lambda call: iv.maximum(call[0], _ZERO),
    "leaky_relu": lambda call: iv.hull(
        iv.maximum(call[0], _ZERO), iv.mul(iv.minimum(call[0], _ZERO), call[1])
    ),
    "gelu": _gated(-0.171),
    "silu mish hardswish": _gated(-0.376),
    "sigmoid": _squashed(lambda x: (1 + math.tanh(x / 2)) / 2, 0.0),
    "tanh": _squashed(math.tanh, -1.0),
    "erf": _squashed(math.erf, -1.0),
    "_softmax _safe_softmax hardsigmoid": _fixed(iv.spanning(0.0, 1.0)),
    "_log_softmax": lambda call: iv.make(
        Interval(-INF, 0.0), Interval(call[0].reach.low - call[0].reach.high, 0.0)
    ),
    "sin cos sign sgn": _fixed(_UNIT),
    "atan atan2 asin acos": _fixed(iv.rounded(iv.spanning(-math.pi, math.pi))),
    # Reductions
    "sum": lambda call: iv.total(_summand(call), _reduced_count(call.node)),
    "cumsum": _cumsum,
    "mean": lambda call: _mean(_summand(call), _reduced_count(call.node)),
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d": lambda call: (
        UNKNOWN
        if call.args.get("divisor_override")
        else _mean(iv.hull(call[0], _ZERO), _count(call.shape()[-3:]))
    ),
    "max amax maximum": lambda call: _extreme(call, 1),
    "min amin minimum": lambda call: _extreme(call, -1),
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d": lambda call: [
        _largest(call[0])
    ],
    "sort kthvalue": lambda call: [call[0], _index(call)],
    "topk": lambda call: _extreme(call, 1 if call.args["largest"] else -1),
    "argmax argmin": _index,
    "logsumexp": _logsumexp,
    "linalg_vector_norm var std": _fixed(iv.within(0.0, INF)),
    # Layers
    "native_layer_norm _fused_rms_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_native_batch_norm_legit _native_batch_norm_legit_functional": _batch_norm,
    "convolution": _convolution,
}
RULES: dict[Any, Rule] = {
    **{op: rule for names, rule in _RULES.items() for op in ops(names)},
    **dict.fromkeys(REARRANGEMENTS, lambda call: call[0]),
    **dict.fromkeys(ir.MATMULS | {aten.dot}, _matmul),
    **dict.fromkeys((ir.seed.overloadpacket, ir.gradient.overloadpacket), lambda call: call[0]),
    ir.cast.overloadpacket: _RULES["_to_copy"],
    ir.bernoulli.overloadpacket: _fixed(iv.spanning(0.0, 1.0)),
    ir.attention.overloadpacket: _attention,
}
