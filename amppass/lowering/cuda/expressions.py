"""Writes elementwise ATen ops as Triton expressions, with torch's rules for dtypes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import aten
from amppass.ir.operands import arguments
from amppass.lowering.cuda import codecs
from amppass.lowering.rewrites.tasks import values_read

TRITON_DTYPES = {
    torch.bool: "tl.int1",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
_AT_LEAST = "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)"
_AT_MOST = "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)"

# A field is an argument of the op, by its name in the schema.
_OF_ANY_DTYPE: dict[Any, str] = {
    **dict.fromkeys((aten.clone, aten._to_copy), "{self}"),
    **dict.fromkeys((aten.copy, aten.copy_), "{src}"),
    **dict.fromkeys((aten.full, aten.full_like), "{fill_value}"),
    aten.zeros_like: "{zero}",
    aten.ones_like: "{one}",
    aten.where: "tl.where({condition}, {self}, {other})",
    aten.masked_fill: "tl.where({mask}, {value}, {self})",
    ir.commit.overloadpacket: "tl.where({flag}, {new}, {old})",
    ir.cast.overloadpacket: "{x}",
}
_OF_BOOLS: dict[Any, str] = {
    **dict.fromkeys((aten.logical_and, aten.bitwise_and), "{self} & {other}"),
    **dict.fromkeys((aten.logical_or, aten.bitwise_or), "{self} | {other}"),
    **dict.fromkeys((aten.logical_not, aten.bitwise_not), "{self} == {zero}"),
}
_COMPARISONS: dict[Any, str] = {
    getattr(aten, name): f"{{self}} {sign} {{other}}"
    for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
}
_OF_NUMBERS: dict[Any, str] = {
    aten.add: "{self} + {alpha} * {other}",
    aten.sub: "{self} - {alpha} * {other}",
    aten.rsub: "{other} - {alpha} * {self}",
    aten.mul: "{self} * {other}",
    aten.addcmul: "{self} + {value} * {tensor1} * {tensor2}",
    aten.neg: "-{one} * {self}",
    aten.abs: "tl.abs({self})",
    aten.maximum: _AT_LEAST.format("{self}", "{other}"),
    aten.minimum: _AT_MOST.format("{self}", "{other}"),
    aten.clamp_min: _AT_LEAST.format("{self}", "{min}"),
    aten.clamp_max: _AT_MOST.format("{self}", "{max}"),
    aten.clamp: _AT_MOST.format(_AT_LEAST.format("{self}", "{min}"), "{max}"),
    **dict.fromkeys(
        (aten.sign, aten.sgn), "tl.where({self} > 0, {one}, tl.where({self} < 0, -{one}, {zero}))"
    ),
}
_OF_FLOATS: dict[Any, str] = {
    **{
        getattr(aten, name): f"libdevice.{name}({{self}})"
        for name in "sqrt rsqrt exp expm1 log log1p sin cos tanh floor ceil".split()
    },
    aten.div: "{self} / {other}",
    aten.reciprocal: "{one} / {self}",
    aten.addcdiv: "{self} + {value} * ({tensor1} / {tensor2})",
    aten.pow: "libdevice.pow({self}, {exponent})",
    aten.atan2: "libdevice.atan2({self}, {other})",
    aten.lerp: "tl.where(tl.abs({weight}) < 0.5, {self} + {weight} * ({end} - {self}), "
    "{end} - ({end} - {self}) * ({one} - {weight}))",
    ir.unscale.overloadpacket: "{x} * ({one} / {loss_scale})",
    _torch.rounded.overloadpacket: "{x}.to({half})",
}
# A kernel only passes these on, apart from the ops of `codecs`.
_CODES = (torch.int8, torch.uint8, torch.int16)
_FLAGS = ("condition", "mask", "flag")


def working_dtype(dtype: Any) -> torch.dtype:
    return torch.float32 if dtype in ir.HALF_DTYPES else dtype


def _operand_dtype(node: fx.Node) -> torch.dtype:
    if ir.packet(node) in _COMPARISONS:
        return working_dtype(torch.result_type(*fx.map_arg(node.args, ir.val)))  # type: ignore[arg-type]
    return working_dtype(ir.dtype_of(node))


def _template(node: fx.Node) -> str | None:
    op, dtype = ir.packet(node), _operand_dtype(node)
    if node.kwargs.get("rounding_mode"):
        return None
    if op is aten.pow and node.args[1] in (2, 0.5) and dtype.is_floating_point:
        return "{self} * {self}" if node.args[1] == 2 else _OF_FLOATS[aten.sqrt]
    if dtype in _CODES:
        return _OF_ANY_DTYPE.get(op) if op in (ir.commit.overloadpacket, aten.copy_) else None
    tables = [_OF_ANY_DTYPE, _OF_BOOLS] if dtype == torch.bool else [_OF_ANY_DTYPE, _OF_NUMBERS]
    tables += [_COMPARISONS] * (dtype != torch.bool) + [_OF_FLOATS] * dtype.is_floating_point
    return next((table[op] for table in tables if op in table), None)


def is_expressible(node: fx.Node) -> bool:
    """For a node that holds a tensor, and whose arguments do."""
    if node.target in codecs.OPS:
        return True
    dtypes = [*map(ir.dtype_of, (node, *node.all_input_nodes))]
    dtypes += [arg for arg in node.args if isinstance(arg, torch.dtype)]
    return all(dtype in TRITON_DTYPES for dtype in dtypes) and _template(node) is not None


def converted(text: str, old: Any, new: Any) -> str:
    if old == new:
        return text
    if new == torch.bool:
        return f"({text} != 0)"
    if torch.float32 not in (old, new) and (old in ir.HALF_DTYPES or new in ir.HALF_DTYPES):
        text += ".to(tl.float32)"
    return f"{text}.to({TRITON_DTYPES[new]})"


def expression(node: fx.Node, name_of: Callable[[fx.Node], str]) -> str:
    if node.target in codecs.OPS:
        return codecs.call_of(node, name_of)
    dtype, given, read = _operand_dtype(node), arguments(node), values_read(node)

    def operand(field: str, value: Any) -> str:
        if isinstance(value, fx.Node):
            wanted = torch.bool if field in _FLAGS else dtype
            return converted(name_of(value), ir.dtype_of(value), wanted) if value in read else ""
        number = f'float("{value}")' if dtype.is_floating_point else int(value)
        return f"tl.full([], {number}, {TRITON_DTYPES[dtype]})"

    if ir.packet(node) is aten.clamp:
        limits = torch.iinfo(dtype) if not dtype.is_floating_point else None
        absent = {
            "min": limits.min if limits else -torch.inf,
            "max": limits.max if limits else torch.inf,
        }
        given |= {field: bound for field, bound in absent.items() if given.get(field) is None}
    fields = {
        field: operand(field, value)
        for field, value in (given | {"zero": 0, "one": 1}).items()
        if isinstance(value, (fx.Node, int, float))
    }
    half = TRITON_DTYPES.get(given.get("dtype"))  # type: ignore[arg-type]
    text = f"({(_template(node) or '').format(**fields, half=half)})"
    made = torch.bool if ir.packet(node) in _COMPARISONS else dtype
    made = given["dtype"] if node.target is _torch.rounded else made
    return converted(text, made, ir.dtype_of(node))
