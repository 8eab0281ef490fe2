"""The ops that treat each row by itself, and how each is written for packed rows.

A rule labels the dimensions of an op's operands and results, as einsum does. Given the rows of one
of those tensors, the labels say where the rows lie in the others. An op without a rule mixes rows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments, ops
from amppass.passes.analysis import placements
from amppass.passes.analysis.placements import Placement, formula, packed_shape

NLL = frozenset({aten.nll_loss_forward.default, aten.nll_loss2d_forward.default})
NLL_BACKWARD = frozenset({aten.nll_loss_backward.default, aten.nll_loss2d_backward.default})
# These look at whichever rows have been computed.
CHECKS = (ir.overflow_check, ir.range_factor)
FILLS = ops("zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full")
_RESHAPES = ops("reshape _unsafe_view squeeze unsqueeze alias detach contiguous")
_TAKE_SHAPES = ops("expand slice_backward select_backward")
_OURS = (ir.cast, ir.scale, ir.unscale, ir.seed, ir.gradient)
_ELEMENTWISE = {op.overloadpacket for op in _OURS} | ops(
    "_to_copy clone copy expand masked_fill native_dropout native_dropout_backward "
    "gelu_backward silu_backward softplus_backward leaky_relu_backward elu_backward mish_backward "
    "hardtanh_backward hardswish hardswish_backward hardsigmoid_backward log_sigmoid_backward"
)

# One label for each dimension. None marks a dimension along which elements interact.
Labels = Sequence[Hashable]


class Operand(NamedTuple):
    node: fx.Node
    # None if all rows share it.
    placement: Placement | None
    # It lacks some of the axes, and has the rows only once it is broadcast to this shape.
    shape: tuple[Any, ...] | None = None


class Form(NamedTuple):
    """How an op treats some rows. A result without a placement has a sum over the rows."""

    operands: tuple[Operand, ...]
    results: tuple[Placement | None, ...]

    @property
    def placement(self) -> Placement:
        """That of any of its tensors."""
        return next(filter(None, (*(each.placement for each in self.operands), *self.results)))

    def fineness(self) -> int:
        return placements.fineness(self.placement)


def results_of(node: fx.Node) -> list[Any]:
    value = ir.val(node)
    return list(value) if isinstance(value, (list, tuple)) else [value]


def items_of(node: fx.Node) -> list[tuple[fx.Node, int]]:
    """The nodes that hold an op's results, each with the number of its result."""
    if not isinstance(ir.val(node), (list, tuple)):
        return [(node, 0)]
    return [(user, user.args[1]) for user in node.users if user.target is operator.getitem]  # type: ignore[misc]


def form_for_result(node: fx.Node, placement: Placement, index: int = 0) -> Form | None:
    return _form(node, placement, lambda operands: len(operands) + index)


def form_for_operand(node: fx.Node, operand: fx.Node, placement: Placement) -> Form | None:
    return _form(node, placement, lambda given: given.index(operand) if operand in given else None)


def reads_sizes(node: fx.Node) -> bool:
    """Whether the op, on packed rows, still takes a number that another node computes."""
    op, given = ir.packet(node), [*node.args, node.kwargs]
    if op in FILLS:
        given = [arguments(node).get("fill_value")]
    elif op in _TAKE_SHAPES:
        del given[1]
    found: list[fx.Node] = []
    fx.map_arg(given, found.append)
    return not (reshaped_operand(node) or all(map(ir.dtype_of, found)))


def emit_on_rows(
    program: Program, node: fx.Node, form: Form, operands: Sequence[fx.Node], count: Any
) -> fx.Node:
    """The op on `count` rows. `operands` stand for those of the form."""
    op, value, given = ir.packet(node), results_of(node)[0], iter(operands)
    shape = packed_shape(value.shape, form.results[0], count) if form.results[0] else []
    if reshaped_operand(node):
        return placements.reshape(program, operands[0], shape)
    sizes = placements.sizes_from(program, shape)
    if op in FILLS:
        number = arguments(node).get("fill_value", int("ones" in _torch.op_name(node.target)))
        return program.emit(
            aten.full.default, sizes, number, dtype=value.dtype, device=value.device
        )
    if not (is_elementwise(node) or ir.is_view(node) or op in ir.MATMULS):
        # Some of these kernels take a contiguous operand for granted.
        pairs = zip(operands, form.operands, strict=True)
        given = (
            program.emit(aten.contiguous.default, new)
            if _in_order(old.node) > _in_order(new)
            else new
            for new, old in pairs
        )
    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda arg: next(given) if ir.dtype_of(arg) else arg
    )
    if op in _TAKE_SHAPES:
        args = args[0], sizes, *args[2:]
    return program.emit(node.target, *args, **kwargs)


def _in_order(node: fx.Node) -> bool:
    value = ir.val(node)
    order = [dim for dim in symbols.dim_order(value) if formula(value.shape[dim]) != 1]
    return order == sorted(order)


def _form(
    node: fx.Node, placement: Placement, find: Callable[[list[fx.Node]], int | None]
) -> Form | None:
    if placements.row_count(placement) in (0, 1) or not _has_plain_tensors(node):
        return None
    if source := reshaped_operand(node):
        old, new, start = ir.val(source).shape, ir.val(node).shape, find([source])
        other = placements.reshaped(placement, *((new, old) if start else (old, new)))
        before, after = (other, placement) if start else (placement, other)
        return Form((Operand(source, before),), (after,)) if other and start is not None else None
    operands: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), operands.append)
    operands = [] if ir.packet(node) in FILLS else list(filter(ir.dtype_of, operands))
    values, results = list(map(ir.val, operands)), results_of(node)
    if (start := find(operands)) is None or not (labels := _labels(node, values, results)):
        return None
    tensors = [*values, *results]
    axes = [(labels[start][a.dim], a, formula(tensors[start].shape[a.dim])) for a in placement]
    if any(label is None for label, _, _ in axes):
        return None
    found = []
    for place, (tensor, own) in enumerate(zip(tensors, labels, strict=True)):
        may_broadcast = place < len(operands) and _broadcasts(node)
        if (rows := _rows_in(tensor, list(own), axes, may_broadcast)) is None:
            return None
        found.append(rows)
    if any(shape for _, shape in found[len(operands) :]):
        return None
    return Form(
        tuple(Operand(each, *rows) for each, rows in zip(operands, found, strict=False)),
        tuple(rows for rows, _ in found[len(operands) :]),
    )


def _rows_in(
    tensor: Tensor | None, labels: list[Any], axes: list[Any], may_broadcast: bool
) -> tuple[Placement | None, tuple[Any, ...] | None] | None:
    """The tensor's placement and the shape that it must be broadcast to, if it fits the axes."""
    if tensor is None or not any(label in labels for label, _, _ in axes):
        return None, None
    if not all(label in labels for label, _, _ in axes):
        return None
    shape = [*[1] * (len(labels) - tensor.ndim), *tensor.shape]
    own, sizes = list(map(formula, shape)), {labels.index(label): size for label, _, size in axes}
    lacking = [dim for dim, size in sizes.items() if own[dim] != size]
    if lacking and not (may_broadcast and all(own[dim] == 1 for dim in lacking)):
        return None
    if len(lacking) == len(sizes):
        return None, None
    placement = tuple(axis._replace(dim=labels.index(label)) for label, axis, _ in axes)
    if lacking:
        return placement, tuple(sizes.get(dim, size) for dim, size in enumerate(own))
    return tuple(a._replace(dim=a.dim - len(labels) + tensor.ndim) for a in placement), None


def _has_plain_tensors(node: fx.Node) -> bool:
    if not isinstance(node.target, _torch.OpOverload):
        return False
    values = [*results_of(node), *map(ir.val, node.all_input_nodes)]
    tensors = [each for each in values if isinstance(each, Tensor)]
    if any(x.layout != torch.strided or _torch.depends_on_data(x.shape) for x in tensors):
        return False
    return len({x.device for x in tensors if x.ndim}) == 1


def reshaped_operand(node: Any) -> fx.Node | None:
    """The operand, if the node only gives it a shape. An empty cache is joined to the keys so."""
    op = ir.packet(node)
    if op in _RESHAPES:
        return node.args[0]
    if op is aten.cat:
        parts = node.args[0]
    elif op in (aten.slice, aten.slice_backward, aten.slice_scatter, aten.copy):
        parts = [node.args[op in (aten.slice_scatter, aten.copy)]]
    else:
        return None
    value = ir.val(node)
    size = list(map(formula, value.shape))
    alike = (x for x in parts if list(map(formula, ir.val(x).shape)) == size)
    return next((x for x in alike if ir.dtype_of(x) == value.dtype), None)


def is_elementwise(node: fx.Node) -> bool:
    return ir.packet(node) in _ELEMENTWISE or (ir.is_pointwise(node) and not ir.is_random(node))


def _broadcasts(node: fx.Node) -> bool:
    return is_elementwise(node) or ir.packet(node) in (aten.addmm, aten.baddbmm)


def _labels(node: fx.Node, operands: list[Any], results: list[Any]) -> list[Labels] | None:
    """For each operand and then each result. One that is broadcast has those of the result."""
    if is_elementwise(node) or ir.packet(node) in FILLS:
        return [range(results[0].ndim)] * (len(operands) + len(results))
    rule = _RULES.get(ir.packet(node))
    return rule(node, operands, results) if rule else None


def _permutation(node: fx.Node, operands: list[Any], _: Any) -> list[Labels]:
    return [range(operands[0].ndim), ir.dim_order_after(node)]


def _matmul(node: fx.Node, operands: list[Any], _: Any) -> list[Labels]:
    batch = "b" * (operands[-1].ndim - 2)
    result = [*batch, "m", "n"]
    return [*[result] * (len(operands) - 2), [*batch, "m", "k"], [*batch, "k", "n"], result]


def _along_dims(node: fx.Node, operands: list[Any], results: list[Any]) -> list[Labels] | None:
    """It works along `dim`, which its operands or its results may lack."""
    given, tensors = arguments(node), [*operands, *results]
    rank, dims = max(x.ndim for x in tensors), given.get("dim", given.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if not rank or not (dims or ir.packet(node) is aten.sum):
        return None
    dims = {dim % rank for dim in dims or range(rank)}
    full = [None if dim in dims else dim for dim in range(rank)]
    labels: list[Labels] = []
    for each in tensors:
        if each.ndim not in (rank, rank - len(dims), 0):
            return None
        labels.append([x for x in full if x is not None or each.ndim == rank] if each.ndim else [])
    return [range(rank), *labels[1:]] if ir.packet(node) is aten.sum else labels


def _padding(node: Any, operands: list[Any], _: Any) -> list[Labels]:
    rank = operands[0].ndim
    padded = {rank - 1 - place // 2 for place, extra in enumerate(node.args[1]) if extra != 0}
    return [[None if dim in padded else dim for dim in range(rank)]] * 2


def _norm(node: fx.Node, operands: list[Any], results: list[Any]) -> list[Labels] | None:
    """Either way. A weight, a bias and their gradients have the normalized dimensions alone."""
    rank, count = operands[0].ndim, len(arguments(node)["normalized_shape"])
    full = [*range(rank - count), *[None] * count]
    return [full if x is not None and x.ndim == rank else [] for x in (*operands, *results)]


def _embedding(node: fx.Node, operands: list[Any], _: Any) -> list[Labels] | None:
    ids = list(range(operands[1].ndim))
    if ir.packet(node) is aten.embedding:
        return [[None, None], ids, [*ids, None]]
    return None if arguments(node)["scale_grad_by_freq"] else [[*ids, None], ids, [None, None]]


def _nll(node: fx.Node, _: Any, results: list[Any]) -> list[Labels]:
    given = arguments(node)
    rows = list(range(ir.val(given["target"]).ndim))
    scores, losses = [*rows[:1], None, *rows[1:]], [] if given["reduction"] else rows
    both: list[Labels] = [scores, rows, *[[None]] * bool(given["weight"])]
    return [*both, losses, []] if node.target in NLL else [losses, *both, [], scores]


def _check(node: fx.Node, operands: list[Any], _: Any) -> list[Labels]:
    return [range(operands[0].ndim), []]


_ALONG_DIMS = ops(
    "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data "
    "logsumexp sum mean var std var_mean linalg_vector_norm amax amin max min argmax argmin "
    "any all topk sort cumsum flip roll gather scatter scatter_add cat stack unbind split "
    "split_with_sizes slice slice_backward slice_scatter select select_backward select_scatter "
    "glu glu_backward"
)
_RULES: dict[Any, Callable[[fx.Node, list[Any], list[Any]], list[Labels] | None]] = {
    **dict.fromkeys(_ALONG_DIMS, _along_dims),
    **dict.fromkeys(ops("t transpose permute"), _permutation),
    **dict.fromkeys(ops("mm addmm bmm baddbmm"), _matmul),
    **dict.fromkeys(ops("native_layer_norm native_layer_norm_backward"), _norm),
    **dict.fromkeys(ops("_fused_rms_norm _fused_rms_norm_backward"), _norm),
    **dict.fromkeys(ops("embedding embedding_dense_backward"), _embedding),
    **dict.fromkeys((op.overloadpacket for op in NLL | NLL_BACKWARD), _nll),
    aten.constant_pad_nd: _padding,
    ir.overflow_check.overloadpacket: _check,
}
