"""View ops, and how a write through each one reaches the tensor under it."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program, aten


class View(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_RESHAPES = {aten.reshape, aten.squeeze, aten.unsqueeze}
_SCATTERS = {
    aten.select: aten.select_scatter.default,
    aten.slice: aten.slice_scatter.default,
    aten.diagonal: aten.diagonal_scatter.default,
    aten.as_strided: aten.as_strided_scatter.default,
}
_INVERSES = {
    aten.t: aten.t.default,
    aten.transpose: aten.transpose.int,
    aten._conj: aten._conj.default,
    aten._neg_view: aten._neg_view.default,
    aten.view_as_real: aten.view_as_complex.default,
    aten.view_as_complex: aten.view_as_real.default,
}


def views_of(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[View | None]:
    """One view for each tensor that a view op returns. None stands for a plain alias."""
    if op in (aten.detach.default, aten.alias.default):
        return [None]
    if op in (aten.view.default, aten._reshape_alias.default):
        # Passes may change strides, and in a pure graph a reshape means the same.
        return [View(aten.reshape.default, (args[1],), {})]
    if isinstance(result, Tensor):
        return [View(op, args[1:], kwargs)]
    position = 1 if op is aten.unbind.int else 2
    dim = args[position] if len(args) > position else kwargs.get("dim", 0)
    if op is aten.unbind.int:
        return [View(aten.select.int, (dim, index), {}) for index in range(len(result))]
    ends = [0, *itertools.accumulate(part.shape[dim] for part in result)]
    return [View(aten.slice.Tensor, (dim, *bounds), {}) for bounds in itertools.pairwise(ends)]


def scatter(program: Program, view: View, parent: fx.Node, new: fx.Node) -> fx.Node:
    """The value of `parent` after `new` has been written through a view of it."""
    kind, whole = view.op.overloadpacket, ir.val(parent)
    if view.op is aten.view.dtype:
        return program.emit(view.op, new, whole.dtype)
    if kind in _RESHAPES:
        return program.emit(aten.reshape.default, new, list(whole.shape))
    if kind in _SCATTERS:
        return program.emit(_SCATTERS[kind], parent, new, *view.args, **view.kwargs)
    if kind in _INVERSES:
        return program.emit(_INVERSES[kind], new, *view.args)
    if kind is aten.permute:
        order = [dim % whole.ndim for dim in view.args[0]]
        return program.emit(view.op, new, [order.index(dim) for dim in range(whole.ndim)])
    # Any other view: take the same view of the positions, and write there.
    positions = program.emit(aten.arange.default, whole.numel(), device=whole.device)
    positions = program.emit(aten.reshape.default, positions, list(whole.shape))
    positions = program.emit(view.op, positions, *view.args, **view.kwargs)
    flat = program.emit(aten.reshape.default, parent, [-1])
    flat = program.emit(aten.index_put.default, flat, [positions], new)
    return program.emit(aten.reshape.default, flat, list(whole.shape))
