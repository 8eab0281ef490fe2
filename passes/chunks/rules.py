"""The ops that treat each row by itself, and how each is written for a chunk of rows.

A rule is given a node and the frame of its result. It asks a `Chunk` for its operands, each in the
frame that follows from that, and raises `MixesRows` if there is none.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import aten
from amppass.ir.operands import arguments, ops
from amppass.passes.chunks.frames import (
    Frame,
    Slice,
    frame_of,
    is_one,
    rows_of,
    slice_at,
    width_of,
)


class MixesRows(Exception):
    pass


class Chunk(Protocol):
    # The number of its rows.
    size: Any

    def rows(self, node: Any, frame: Frame, shape: Any = None) -> Any:
        """Its rows of a tensor, which is first broadcast to `shape` if that is given."""

    def shared(self, node: Any) -> Any:
        """A tensor that is the same for all rows."""

    def taken(self, slices: tuple[Slice, ...]) -> Any:
        """A column that is true in the rows that the slices keep."""

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Any: ...


Rule = Callable[[Chunk, Any, Frame], Any]
NLL = {aten.nll_loss_forward.default, aten.nll_loss2d_forward.default}
NLL_BACKWARD = {aten.nll_loss_backward.default, aten.nll_loss2d_backward.default}
_AMPPASS_POINTWISE = (ir.cast, ir.scale, ir.unscale)


def on_rows(chunk: Chunk, node: fx.Node, frame: Frame) -> Any:
    """The node's value in a chunk, as a matrix."""
    rule = _RULES.get(ir.packet(node)) or (_pointwise if ir.is_pointwise(node) else None)
    _require(rule and not ir.is_random(node) and type(width_of(result_of(node), frame)) is int)
    assert rule
    return rule(chunk, node, frame)


def summed_over_rows(chunk: Chunk, node: Any, source: fx.Node, frame: Frame) -> tuple[Any, ...]:
    """For an op that adds up the rows of its operand: a chunk's term, or that term's factors."""
    _require(frame.dim is not None)
    if node.target is aten.mm.default:
        left, right = node.args
        _require(frame == Frame((), 0 if source is left else 1))
        frames = (frame_of(ir.val(x), (), dim) for x, dim in ((left, 0), (right, 1)))
        return tuple(map(chunk.rows, node.args, frames))
    _require(node.target in (ir.overflow_check, aten.sum.default, aten.sum.dim_IntList))
    term = _masked(chunk, chunk.rows(source, frame), frame.slices, ir.dtype_of(source))
    if node.target is not aten.sum.dim_IntList:
        return (chunk.emit(node.target, term, *node.args[1:], **node.kwargs),)
    every = range(ir.val(source).ndim)
    _require(sorted(every[dim] for dim in node.args[1] or ()) == rows_of(every, frame.dim))
    return (chunk.emit(node.target, term, [0], **node.kwargs),)


def result_of(node: fx.Node) -> Any:
    """Of several results, the first."""
    value = ir.val(node)
    return value[0] if isinstance(value, (list, tuple)) else value


def _require(holds: Any) -> None:
    if not holds:
        raise MixesRows


def _masked(chunk: Chunk, matrix: Any, slices: tuple[Slice, ...], dtype: Any) -> Any:
    if not slices:
        return matrix
    left_out = chunk.emit(aten.logical_not.default, chunk.taken(slices))
    return chunk.emit(aten.masked_fill.Scalar, matrix, left_out, 0)


def _broadcast(chunk: Chunk, operand: Any, result: Any, frame: Frame) -> Any:
    value = ir.val(operand)
    _require(isinstance(value, torch.Tensor))
    missing = result.ndim - value.ndim
    shape = [1] * missing + list(value.shape)
    if all(map(is_one, rows_of(shape, frame.dim))):
        shared = chunk.shared(operand)
        return chunk.emit(aten.reshape.default, shared, [-1]) if value.ndim else shared
    dim: Any = frame.dim
    has_width = dim is not None and not is_one(shape[dim])
    if symbols.known_equal(rows_of(shape, frame.dim), rows_of(result.shape, frame.dim)):
        return chunk.rows(operand, Frame(frame.slices, frame.dim - missing if has_width else None))
    whole = [shape[each] if each == dim else size for each, size in enumerate(result.shape)]
    return chunk.rows(operand, frame if has_width else Frame(frame.slices, None), whole)


def _pointwise(chunk: Chunk, node: Any, frame: Frame) -> Any:
    kwargs = {name: value for name, value in node.kwargs.items() if name != "memory_format"}
    _require(all(ir.dtype_of(arg) for arg in node.all_input_nodes))
    _require(kwargs.get("device") in (None, ir.val(node.all_input_nodes[0]).device))
    args, kwargs = fx.map_arg(
        (node.args, kwargs), lambda arg: _broadcast(chunk, arg, ir.val(node), frame)
    )
    return chunk.emit(node.target, *args, **kwargs)


def _expand(chunk: Chunk, node: Any, frame: Frame) -> Any:
    given = _broadcast(chunk, node.args[0], ir.val(node), frame)
    return chunk.emit(aten.expand.default, given, [chunk.size, width_of(ir.val(node), frame)])


def _copy(chunk: Chunk, node: Any, frame: Frame) -> Any:
    return chunk.rows(node.args[0], frame)


def _reshape(chunk: Chunk, node: Any, frame: Frame) -> Any:
    if frame.dim is None:
        return chunk.rows(node.args[0], frame)
    old, new = ir.val(node.args[0]).shape, ir.val(node).shape
    place = new[frame.dim], math.prod(new[frame.dim + 1 :])
    for dim, size in enumerate(old):
        if symbols.known_equal((size, math.prod(old[dim + 1 :])), place):
            return chunk.rows(node.args[0], frame._replace(dim=dim))
    raise MixesRows


def _permute(chunk: Chunk, node: Any, frame: Frame) -> Any:
    order = ir.dim_order_after(node)
    shape = ir.val(node.args[0]).shape
    counting = [dim for dim in rows_of(order, frame.dim) if not is_one(shape[dim])]
    _require(counting == sorted(counting))
    return chunk.rows(
        node.args[0], frame if frame.dim is None else frame._replace(dim=order[frame.dim])
    )


def _slice(chunk: Chunk, node: Any, frame: Frame) -> Any:
    source, given, value = node.args[0], arguments(node), ir.val(node)
    dim, is_derivative = given["dim"] % value.ndim, node.target is not aten.slice.Tensor
    if symbols.known_equal(ir.val(source).shape, value.shape):
        return chunk.rows(source, frame)
    if dim == frame.dim:
        bounds = [given[name] for name in ("start", "end", "step")]
        _require(not any(isinstance(each, fx.Node) for each in bounds))
        shape = [[chunk.size, value.shape[dim]]] * is_derivative
        matrix = chunk.rows(source, frame_of(ir.val(source), frame.slices, dim))
        return chunk.emit(node.target, matrix, *shape, 1, *bounds)
    own = slice_at(node, frame.dim)
    if is_derivative:
        slices = (*frame.slices, own)
        return _masked(chunk, chunk.rows(source, Frame(slices, frame.dim)), slices, value.dtype)
    _require(frame.slices[-1:] == (own,))
    return chunk.rows(source, Frame(frame.slices[:-1], frame.dim))


def _cat(chunk: Chunk, node: Any, frame: Frame) -> Any:
    _require(arguments(node)["dim"] % ir.val(node).ndim == frame.dim)
    parts = [chunk.rows(x, frame_of(ir.val(x), *frame)) for x in node.args[0]]
    return chunk.emit(node.target, parts, 1)


def _filled(chunk: Chunk, node: Any, frame: Frame) -> Any:
    value, number = ir.val(node), arguments(node).get("fill_value", 0)
    _require(not isinstance(number, fx.Node))
    shape = [chunk.size, width_of(value, frame)]
    return chunk.emit(aten.full.default, shape, number, dtype=value.dtype, device=value.device)


def _along_rows(chunk: Chunk, node: Any, frame: Frame) -> Any:
    """A softmax, a reduction, a gather or a scatter, whose `dim` runs along the rows."""
    given, result, source = arguments(node), result_of(node), ir.val(node.args[0])
    is_list = isinstance(given.get("dim"), (list, tuple))
    dims = given["dim"] if is_list else [given.get("dim")]
    _require(len(dims) == 1 and dims[0] is not None and source.ndim)
    dim = dims[0] % source.ndim
    _require(frame == frame_of(result, frame.slices, dim if result.ndim == source.ndim else None))

    def operand(arg: fx.Node) -> Any:
        _require(ir.dtype_of(arg))
        value = ir.val(arg)
        _require(symbols.known_equal(rows_of(value.shape, dim), rows_of(source.shape, dim)))
        return chunk.rows(arg, frame_of(value, frame.slices, dim))

    given |= {"dim": [1] if is_list else 1} | ({"keepdim": True} if "keepdim" in given else {})
    by_name = {each.name for each in _torch.schema(node.target).arguments if each.kwarg_only}
    given = dict(fx.map_arg(given, operand))
    args = [value for name, value in given.items() if name not in by_name]
    return chunk.emit(
        node.target, *args, **{name: given[name] for name in node.kwargs.keys() & by_name}
    )


def _item(chunk: Chunk, node: Any, frame: Frame) -> Any:
    source, index = node.args
    _require(symbols.known_equal(ir.val(node).shape, result_of(source).shape))
    results = chunk.rows(source, frame)
    return results if source.target in NLL else chunk.emit(operator.getitem, results, index)


def _nll(chunk: Chunk, node: Any, frame: Frame) -> Any:
    """Both ways. `logits` takes the reduction out before a body is built."""
    emit, given, is_forward = chunk.emit, arguments(node), node.target in NLL
    _require(ir.val(given["self"]).ndim > 1 and frame.dim == (None if is_forward else 1))

    def vector(name: str) -> Any:
        return emit(aten.reshape.default, chunk.rows(given[name], Frame(frame.slices, None)), [-1])

    weight = given["weight"] and chunk.shared(given["weight"])
    scores = chunk.rows(given["self"], Frame(frame.slices, 1))
    args = scores, vector("target"), weight, 0, given["ignore_index"]
    if is_forward:
        losses = emit(operator.getitem, emit(aten.nll_loss_forward.default, *args), 0)
        return emit(aten.reshape.default, losses, [-1, 1])
    total = chunk.shared(given["total_weight"])
    return emit(aten.nll_loss_backward.default, vector("grad_output"), *args, total)


def _matmul(chunk: Chunk, node: Any, frame: Frame) -> Any:
    *addend, left, right = node.args
    _require(frame == frame_of(ir.val(node), frame.slices, 1))
    addend = [_broadcast(chunk, each, ir.val(node), frame) for each in addend]
    rows = chunk.rows(left, frame_of(ir.val(left), frame.slices, 1))
    return chunk.emit(node.target, *addend, rows, chunk.shared(right), **node.kwargs)


_ALONG_ROWS = ops(
    "_log_softmax _softmax _log_softmax_backward_data _softmax_backward_data logsumexp sum mean "
    "amax amin max min argmax argmin topk any all gather scatter scatter_add"
)
_RULES: dict[Any, Rule] = {
    **dict.fromkeys((op.overloadpacket for op in _AMPPASS_POINTWISE), _pointwise),
    **dict.fromkeys(ops("_to_copy masked_fill"), _pointwise),
    **dict.fromkeys(ops("clone contiguous alias detach"), _copy),
    **dict.fromkeys(ops("reshape _unsafe_view squeeze unsqueeze"), _reshape),
    **dict.fromkeys(ops("t transpose permute"), _permute),
    **dict.fromkeys(ops("slice slice_backward"), _slice),
    **dict.fromkeys(ops("zeros zeros_like new_zeros full full_like new_full"), _filled),
    **dict.fromkeys(ops("mm addmm"), _matmul),
    **dict.fromkeys(_ALONG_ROWS, _along_rows),
    **dict.fromkeys((op.overloadpacket for op in NLL | NLL_BACKWARD), _nll),
    aten.expand: _expand,
    aten.cat: _cat,
    operator.getitem: _item,
}
