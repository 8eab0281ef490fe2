"""Runs matmuls, convolutions, attention and cuDNN's RNNs in 16 bits.

1. Such an op gets its fp32 operands cast down, and its results cast back up. Everything else
   still computes in fp32, which costs nothing inside a fused kernel.
2. A value is cast once, under its views, so that forward and backward share the cast. A value that
   was just cast up is not cast down again, nor is the master of a 16-bit weight.
3. An added mask is not narrowed, or is narrowed with saturation: -1e9 must not become -inf. In fp32
   a row of such numbers drowns its scores. In fp16 it cannot, so that row gets a query of zeros.
4. In fp16, a product of two gradients stays in fp32, since it carries the loss scale twice.
5. Left alone: ops that capture marked `keep_fp32`, and those in float64, complex or 16 bits.

    y = mm(x, t(w))      ->      y = cast(mm(cast(x, f16), t(cast(w, f16))), f32)

Each op that could be narrowed gets its reason in the note `precision`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.addends import WITHOUT_ADDEND, split_off_addend
from amppass.passes.analysis.gradient_flow import gradient_flow

# Views that keep every element, so that casting under them costs nothing extra.
_WHOLE_VIEWS = {aten.t, aten.transpose, aten.permute, aten.reshape, aten.expand}
_WHOLE_VIEWS |= {aten.squeeze, aten.unsqueeze}
# Beside a number of this size, fp32 cannot tell scores apart that differ by less than 8.
_DROWNING = 2.0**26
_SCALED = "it would underflow, so its operands are scaled by powers of two"
_REARRANGEMENTS = _WHOLE_VIEWS | {aten.slice, aten.select, aten.clone}


def insert_casts(program: Program, dtype: torch.dtype) -> None:
    if dtype == torch.float32:
        return
    caster, flow = _Caster(program, dtype), gradient_flow(program)
    for node in program.nodes:
        if ir.is_heavy(node):
            reason = _reason_to_keep(node, dtype, flow)
            usual = _SCALED if ir.notes(node).scaled else "it is a matmul, convolution or attention"
            ir.notes(node).precision = reason or f"{dtype}: {usual}"
            if reason is None:
                caster.narrow_op(node, flow)
    program.remove_dead_code()


def _reason_to_keep(node: fx.Node, dtype: torch.dtype, flow: set[fx.Node]) -> str | None:
    operands = [arg for arg in node.args if isinstance(arg, fx.Node) and ir.dtype_of(arg)]
    if ir.dtype_of(operands[0]) != torch.float32:
        return f"unchanged: it is in {ir.dtype_of(operands[0])}"
    if forward := ir.forward_of(node):
        return None if ir.notes(forward).narrowed else ir.notes(forward).precision
    if ir.notes(node).keep_fp32:
        return f"fp32: {ir.notes(node).keep_fp32}"
    if node.target in (ir.rnn, ir.rnn_backward):
        if not ir.val(node.args[0]).is_cuda or dtype not in _torch.CUDNN_DTYPES:
            return "fp32: only cuDNN runs an RNN in 16 bits, and only in float16"
        if ir.layers_of(node.args[-1]).function == "rnn_relu":
            return "fp32: nothing bounds the state of an RNN with ReLU"
    if dtype == torch.float16 and sum(operand in flow for operand in operands) > 1:
        return "fp32: it multiplies two gradients"
    return None


class _Caster:
    def __init__(self, program: Program, dtype: torch.dtype) -> None:
        self._program, self._dtype = program, dtype
        self._narrowed: dict[Any, fx.Node] = {}

    def narrow_op(self, node: fx.Node, flow: set[fx.Node]) -> None:
        program = self._program
        # Unlike a bias, a matrix that is added may be a mask.
        if ir.packet(node) in WITHOUT_ADDEND and ir.val(node.args[0]).ndim > 1:
            is_gradient, (node, total) = node in flow, split_off_addend(program, node)
            flow.update([node, total] if is_gradient else [])
        mask, ir.notes(node).narrowed = ir.MASK_POSITIONS.get(node.target), True
        with program.before(node):
            given: Any = node.args
            node.args = tuple(
                (self._narrow_mask if position == mask else self._narrow)(arg)
                if ir.dtype_of(arg) == torch.float32
                else arg
                for position, arg in enumerate(given)
            )
            if mask and node.args[mask] is not given[mask] and self._dtype == torch.float16:
                node.update_arg(mask - 3, self._silenced(node.args[mask - 3], given[mask]))
        for result, dtype in program.retype(node):
            with program.after(result):
                wide = program.replace_uses(result, ir.cast, result, dtype)
            flow.update([wide] if result in flow else [])

    def _narrow(self, node: Any) -> fx.Node:
        if node not in self._narrowed:
            op, base = ir.packet(node), node.args[0] if node.args else None
            if self._was_widened(node):
                narrow: Any = node.all_input_nodes[-1]
            elif ir.is_plain_copy(node):
                narrow = self._narrow(base)
            elif op in _WHOLE_VIEWS or (op in _REARRANGEMENTS and self._is_available(base)):
                narrow = self._program.emit(
                    node.target, self._narrow(base), *node.args[1:], **node.kwargs
                )
            else:
                narrow = self._program.emit(ir.cast, node, self._dtype)
            self._narrowed[node] = narrow
        return self._narrowed[node]

    def _was_widened(self, node: fx.Node) -> bool:
        if node.target not in (ir.cast, ir.follow, aten._to_copy.default):
            return False
        before = ir.val(node.all_input_nodes[-1])
        return (before.dtype, before.device) == (self._dtype, ir.val(node).device)

    def _is_available(self, node: Any) -> bool:
        while node not in self._narrowed and ir.packet(node) in _REARRANGEMENTS:
            node = node.args[0]
        return node in self._narrowed or self._was_widened(node)

    def _narrow_mask(self, mask: Any) -> fx.Node:
        if ir.val(mask).device.type == "cpu":  # its kernel takes an fp32 mask
            return mask
        if (mask, "mask") not in self._narrowed:
            emit, limit = self._program.emit, torch.finfo(self._dtype).max / 2
            # A softmax ignores a shift, and what counts in a row is then small.
            shifted = mask
            if self._dtype == torch.float16:
                shift = emit(aten.nan_to_num.default, self._row_maxima(mask), 0.0, 0.0, 0.0)
                shifted = emit(aten.sub.Tensor, mask, shift)
            clamped = emit(aten.clamp.default, shifted, -limit, limit)
            saturated = emit(aten.where.self, emit(aten.isinf.default, mask), mask, clamped)
            self._narrowed[mask, "mask"] = emit(ir.cast, saturated, self._dtype)
        return self._narrowed[mask, "mask"]

    def _row_maxima(self, mask: fx.Node) -> fx.Node:
        if (mask, "maxima") not in self._narrowed:
            self._narrowed[mask, "maxima"] = self._program.emit(aten.amax.default, mask, [-1], True)
        return self._narrowed[mask, "maxima"]

    def _silenced(self, queries: Any, mask: fx.Node) -> fx.Node:
        if (queries, mask) not in self._narrowed:
            emit, like = self._program.emit, ir.val(queries)
            drowns = emit(aten.lt.Scalar, self._row_maxima(mask), -_DROWNING)
            zero = self._program.scalar(0, like.dtype, like.device)
            silenced = emit(aten.where.self, drowns, zero, queries)
            self._narrowed[queries, mask] = self._program.laid_out_like(silenced, like)
        return self._narrowed[queries, mask]
