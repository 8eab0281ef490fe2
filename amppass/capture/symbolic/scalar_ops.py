"""The ops that compute a function of Python or NumPy on 0-d tensors."""

from __future__ import annotations

import math
import operator
from typing import Any

from torch import fx

from amppass import _torch
from amppass.ir import Program, aten

ARITHMETIC = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
}
COMPARISONS = {
    getattr(operator, name): getattr(aten, name).Tensor
    for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_SAME_NAME = (
    "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf "
    "floor ceil trunc isnan isinf isfinite hypot"
)
_OF_PYTHON: dict[Any, Any] = {
    **ARITHMETIC,
    **COMPARISONS,
    **{getattr(math, name): getattr(aten, name).default for name in _SAME_NAME.split()},
    operator.neg: aten.neg.default,
    operator.pos: aten.alias.default,
    abs: aten.abs.default,
    round: aten.round.default,
    max: aten.maximum.default,
    min: aten.minimum.default,
    float: aten.alias.default,
    int: aten.trunc.default,
    math.fabs: aten.abs.default,
    math.pow: aten.pow.Tensor_Tensor,
}
# NumPy's functions that ATen has under the same name, and those that it has under another.
_OF_NUMPY = {
    name: getattr(aten, name).default
    for name in f"{_SAME_NAME} exp2 abs sign reciprocal maximum minimum fmax fmin logaddexp".split()
} | {
    "add": aten.add.Tensor,
    "subtract": aten.sub.Tensor,
    "multiply": aten.mul.Tensor,
    **dict.fromkeys(("divide", "true_divide"), aten.div.Tensor),
    "floor_divide": aten.floor_divide.default,
    "remainder": aten.remainder.Tensor,
    "fmod": aten.fmod.Tensor,
    **dict.fromkeys(("power", "float_power"), aten.pow.Tensor_Tensor),
    "negative": aten.neg.default,
    "positive": aten.alias.default,
    **dict.fromkeys(("absolute", "fabs"), aten.abs.default),
    **dict.fromkeys(("rint", "round", "around"), aten.round.default),
    "square": aten.square.default,
    "clip": aten.clamp.Tensor,
    "less": aten.lt.Tensor,
    "less_equal": aten.le.Tensor,
    "greater": aten.gt.Tensor,
    "greater_equal": aten.ge.Tensor,
    "equal": aten.eq.Tensor,
    "not_equal": aten.ne.Tensor,
    **{f"arc{name}": getattr(aten, f"a{name}").default for name in ("sin", "cos", "tan", "tan2")},
}


def emit_call(program: Program, function: Any, args: list[fx.Node]) -> fx.Node | None:
    """None if the call has no form in the graph."""
    if _OF_PYTHON.get(function) is aten.log.default and len(args) == 2:
        return program.emit(aten.div.Tensor, *(program.emit(aten.log.default, x) for x in args))
    is_numpy = "numpy" in (type(function).__module__, getattr(function, "__module__", None))
    op = _OF_NUMPY.get(function.__name__) if is_numpy else _OF_PYTHON.get(function)
    if op is None or len(args) != sum(not each.kwarg_only for each in _torch.schema(op).arguments):
        return None
    return program.emit(op, *args)


def emit_check(program: Program, function: Any, args: list[fx.Node], result: fx.Node) -> None:
    """Python raises where finite operands give a result that is not."""
    passes = program.emit(aten.isfinite.default, result)
    for arg in args:
        is_spoiled = program.emit(
            aten.logical_not.default, program.emit(aten.isfinite.default, arg)
        )
        passes = program.emit(aten.logical_or.default, passes, is_spoiled)
    message = f"Python raises for {function.__name__}() of the number that was read from a tensor"
    program.add(aten._assert_async.msg, (passes, message), {}, None)
