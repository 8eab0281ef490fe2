"""Scale degrees. A value of degree k is S^k times its true value, for a loss scale S.

A tensor of zeros has every degree. An op has a degree only if it is homogeneous in its arguments.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import aten
from amppass.ir.operands import arguments
from amppass.passes.analysis.gradient_flow import SHAPE_ONLY, value_inputs
from amppass.passes.analysis.pointwise_degrees import FORMULAS, Scaled, pointwise_degree

ZEROS = math.inf
Terms = tuple[tuple[int, ...], ...]


def _each(names: str, *terms: tuple[int, ...]) -> dict[Any, Terms]:
    return {getattr(aten, name): terms for name in names.split()}


# Each op as a sum of terms, and each term as the arguments that it multiplies.
_MULTILINEAR: dict[Any, Terms] = {
    **_each(
        "clone sum mean cumsum cat stack flip roll repeat tril triu trace diag_embed index gather "
        "index_select embedding _unsafe_index as_strided_copy view_copy conj_physical "
        "pixel_shuffle pixel_unshuffle im2col col2im avg_pool2d avg_pool3d _adaptive_avg_pool2d "
        "upsample_nearest2d upsample_bilinear2d reflection_pad2d replication_pad2d "
        "_fft_c2c _fft_r2c _fft_c2r _to_copy",
        (0,),
    ),
    **_each("mm bmm mv dot vdot linalg_cross", (0, 1)),
    **_each("addmm baddbmm addbmm addmv", (0,), (1, 2)),
    **_each("convolution", (0, 1), (2,)),
    **_each("select_scatter slice_scatter diagonal_scatter as_strided_scatter complex", (0,), (1,)),
    **_each("index_put _unsafe_index_put masked_scatter put constant_pad_nd", (0,), (2,)),
    **_each("index_add index_copy index_fill scatter scatter_add", (0,), (3,)),
    **_each("copy fill", (1,)),
    **_each("linalg_solve_triangular", (1,)),
    torch.ops.amppass.grouped_mm: ((0, 1),),
    torch.ops.amppass.fp8_scale: ((0,),),
    torch.ops.amppass.scaled_mm: ((2, 3),),
    torch.ops.amppass.scatter_sum: ((0,),),
    torch.ops.amppass.cast: ((0,),),
    operator.getitem: ((0,),),
}
_MAKES_ZEROS = frozenset(
    {aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor}
    | {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
)
_FILL_POSITION = {aten.scalar_tensor: 0, aten.full: 1, aten.full_like: 1, aten.new_full: 2}


@functools.cache
def _gradient_terms(op: Any) -> Terms | None:
    """A view is linear in its base, and a backward op in the gradients that it is given."""
    if not isinstance(op, _torch.OpOverload) or op.namespace not in ("aten", "amppass"):
        return None
    if op.is_view:
        return None if op is aten.view.dtype else ((0,),)
    schema = _torch.schema(op).arguments if "_backward" in _torch.op_name(op) else ()
    is_gradient = [arg.name.startswith("grad") and "Tensor" in str(arg.type) for arg in schema]
    return tuple((position,) for position, found in enumerate(is_gradient) if found) or None


def _is_inexact(node: fx.Node) -> bool:
    dtype = ir.dtype_of(node)
    return dtype is None or dtype.is_floating_point or dtype.is_complex


class Degrees(dict[fx.Node, float]):
    """The degree of each node seen so far."""

    def __missing__(self, node: fx.Node) -> float:
        return 0

    def scaled_inputs(self, node: fx.Node) -> list[fx.Node]:
        return [arg for arg in value_inputs(node) if self[arg] not in (0, ZEROS)]

    def derive(self, node: fx.Node) -> float | None:
        """The degree of a node, or None if it has none and its inputs must be unscaled."""
        op, scaled = ir.packet(node), self.scaled_inputs(node)
        if node.target in (ir.scale, ir.unscale, ir.seed):
            step = {ir.scale: 1, ir.unscale: -1, ir.seed: 0}[node.target]
            return self[node.all_input_nodes[0]] + step
        if node.target is ir.to_fp8:  # it divides a tensor by its own scales
            return 0
        if op in _MAKES_ZEROS or (op in _FILL_POSITION and node.args[_FILL_POSITION[op]] == 0):
            return ZEROS
        if not scaled and ZEROS not in map(self.__getitem__, value_inputs(node)):
            return 0
        degree = self._homogeneous(node, op) if _is_inexact(node) else None
        return 0 if degree is None and not scaled else degree

    def _homogeneous(self, node: fx.Node, op: Any) -> float | None:
        is_operator = isinstance(node.target, _torch.OpOverload)
        args = list(arguments(node).values() if is_operator else node.args)
        if op in FORMULAS:
            if not self.scaled_inputs(node):
                return None
            return pointwise_degree(op, [self._symbol(arg) for arg in args])
        terms = _MULTILINEAR.get(op) or _gradient_terms(node.target)
        if ir.is_collective(node) and "product" not in node.args:  # all ranks have one scale
            terms = ((0,),)
        if not terms or "reduce" in node.kwargs:
            return None
        used = {position for term in terms for position in term}
        used |= {0} if op in SHAPE_ONLY else set()
        unused = (arg for i, arg in enumerate(args) if i not in used)
        if any(self._of(arg) not in (0, ZEROS) for arg in unused if isinstance(arg, fx.Node)):
            return None
        sums = {sum(self._of(args[position]) for position in term) for term in terms}
        degree = _common(sums)
        return degree if degree in (0, 1, 2, ZEROS) else None

    def _of(self, arg: Any) -> float:
        if isinstance(arg, fx.Node):
            return self[arg]
        if isinstance(arg, (list, tuple)):
            return _common(set(map(self._of, arg)))
        return 0 if arg else ZEROS

    def _symbol(self, arg: Any) -> Any:
        if not isinstance(arg, fx.Node):
            return arg
        return 0 if self[arg] == ZEROS else Scaled(self[arg])


def is_homogeneous(node: fx.Node, operands: list[fx.Node], zeros: Iterable[fx.Node] = ()) -> bool:
    """Whether scaling these operands scales the result, so that it is zero where they are."""
    is_marker = node.target in (ir.scale, ir.unscale, ir.seed, ir.gradient)
    if is_marker or ir.is_view(node) or node.target is aten._to_copy.default:
        return operands == [node.args[0]]
    degrees = Degrees(dict.fromkeys(zeros, ZEROS) | dict.fromkeys(operands, 1))
    return degrees.derive(node) in (1, 2)


def _common(degrees: set[float]) -> float:
    """The degree of a sum. NaN if its terms disagree."""
    rest = degrees - {ZEROS}
    return ZEROS if not rest else rest.pop() if len(rest) == 1 else math.nan
