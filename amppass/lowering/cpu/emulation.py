"""Runs 16-bit matmuls as round, fp32 op, round, on a CPU that has no instructions for them.

Torch's own kernels for such a CPU are ten to thirty times slower than fp32. The result is what a
native kernel gives, since that accumulates in fp32 too. Torch's fused attention is fastest in fp32
on every CPU, so it always runs this way. So does a small matmul between fused kernels, since a
16-bit one takes some 25 microseconds to start.

A matmul with a large weight stays one op on 16-bit tensors, which converts them when it runs. So no
weight and no gradient is held in fp32.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.operands import multiplicands
from amppass.lowering.cpu.threads import is_small_matmul

_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    ir.packed_attention.overloadpacket,
    ir.packed_attention_backward.overloadpacket,
}
_EMULATED = {*ir.MATMULS, *ir.CONVOLUTIONS, *_ATTENTION, torch.ops.amppass.grouped_mm}
_LARGE_WEIGHT = 2**17


@torch.library.custom_op("amppass::mm_in_fp32", mutates_args=())
def _mm_in_fp32(a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
    product = a.float() @ b.float()
    return (product if addend is None else product.add_(addend)).to(a.dtype)


_mm_in_fp32.register_fake(lambda a, b, _: a.new_empty(a.shape[0], b.shape[1]))


def _large_weights(program: Program) -> set[tuple[int, ...]]:
    """Their shapes, and those of their transposes."""
    values = (ir.val(node) for node in program.inputs if ir.notes(node).role == "parameter")
    fixed = (
        tuple(x.shape) for x in values if type(x.numel()) is int and x.numel() >= _LARGE_WEIGHT
    )
    return {each for shape in fixed for each in (shape, shape[::-1])}


def _has_one_of(shapes: set[tuple[int, ...]], node: fx.Node) -> bool:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return False
    found = (tuple(ir.val(each).shape) for each in (node, *multiplicands(node)))
    return any(all(type(n) is int for n in shape) and shape in shapes for shape in found)


def convert_when_run(program: Program) -> None:
    """It comes last, so that the other passes see ordinary matmuls."""
    for node in program.nodes:
        if ir.notes(node).is_emulated and ir.is_heavy(node):
            addend = node.args[0] if node.target is aten.addmm.default else None
            op = torch.ops.amppass.mm_in_fp32.default
            node.target, node.args = op, (*multiplicands(node), addend)


def _needs_emulation(node: fx.Node, fused: bool) -> bool:
    if ir.packet(node) not in _EMULATED:
        return False
    first = ir.val(node.args[0])
    if not first.is_cpu or first.dtype not in ir.HALF_DTYPES:
        return False
    is_faster_in_fp32 = ir.packet(node) in _ATTENTION or (fused and is_small_matmul(node))
    return is_faster_in_fp32 or not _torch.cpu_is_native(first.dtype)


def warn_if_emulated(program: Program) -> None:
    """Once per process and dtype."""
    heavy = (node for node in program.nodes if ir.packet(node) in ir.MATMULS | ir.CONVOLUTIONS)
    for value in (ir.val(node.args[0]) for node in heavy):
        if value.dtype in ir.HALF_DTYPES and not _torch.is_native(value.device, value.dtype):
            _warn_once(value.device.type, value.dtype)
    for device in {ir.val(node).device for node in program.find(ir.scaled_mm)}:
        if not _torch.multiplies_fp8(device):
            _warn_once(device.type, ir.FP8)


@functools.cache
def _warn_once(device_type: str, dtype: torch.dtype) -> None:
    has_faster = device_type == "cuda" and dtype == torch.bfloat16
    advice = " It does have them for torch.float16." if has_faster else ""
    warnings.warn(
        f"This {'CPU' if device_type == 'cpu' else 'GPU'} has no instructions for {dtype}, so it "
        f"is emulated: the results are those of {'fp8' if dtype == ir.FP8 else '16 bits'}, but "
        f"nothing is faster than in float32.{advice}",
        RuntimeWarning,
        stacklevel=2,
    )


def _converts(node: Any) -> bool:
    """Whether the node changes the dtype of an fp32 or 16-bit tensor, and nothing else."""
    if node.target not in (ir.cast, aten._to_copy.default):
        return False
    before = ir.val(node.args[0])
    return before.device == ir.val(node).device and before.dtype in (torch.float32, *ir.HALF_DTYPES)


def keep_roundings(program: Program) -> None:
    """Inductor drops a cast down that is cast up again, but a step that writes one means it."""
    for node in program.nodes:
        narrow: Any = (
            node.args[0] if _converts(node) and ir.dtype_of(node) == torch.float32 else None
        )
        if ir.dtype_of(narrow) in ir.HALF_DTYPES and _converts(narrow):
            with program.before(node):
                wide = program.convert(narrow.args[0], dtype=torch.float32)
                program.replace_uses(node, _torch.rounded, wide, ir.dtype_of(narrow))
    program.remove_dead_code()


def emulate_half_ops(program: Program, fused: bool) -> None:
    """`fused` says that the graph goes to Inductor, which drops a cast down that is cast up."""
    widened: dict[fx.Node, fx.Node] = {}

    def widen(node: Any) -> fx.Node:
        if ir.dtype_of(node) not in ir.HALF_DTYPES:
            return node
        if node not in widened:
            base = node.args[0] if node.args else None
            if ir.is_view(node) and ir.dtype_of(base) == ir.dtype_of(node):
                widened[node] = program.emit(node.target, widen(base), *node.args[1:])
            elif fused and _converts(node):
                widened[node] = program.emit(_torch.rounded, widen(base), ir.dtype_of(node))
            else:
                widened[node] = program.emit(ir.cast, node, torch.float32)
        return widened[node]

    weights = _large_weights(program)
    for node in program.nodes:
        if _needs_emulation(node, fused) and _has_one_of(weights, node):
            ir.notes(node).is_emulated = True
        elif _needs_emulation(node, fused):
            with program.before(node):
                node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), widen)
            for result, dtype in program.retype(node):
                with program.after(result):
                    program.replace_uses(result, ir.cast, result, dtype)
        elif node.target is ir.cast and node.args[1] == torch.float32 and ir.val(node).is_cpu:
            with program.before(node):
                node.replace_all_uses_with(widen(node.args[0]))
    program.remove_dead_code()


def emulate_fp8(program: Program) -> None:
    """On a device that cannot multiply fp8, no value is stored in it.

    Inductor's C++ converts to fp8 one element at a time, and before torch 2.13 not at all. Triton
    3.6 does not know the dtype on such a GPU.
    """
    emit = program.emit

    @functools.cache
    def rounded(node: Any) -> fx.Node:
        if ir.is_view(node):
            return emit(node.target, rounded(node.args[0]), *node.args[1:])
        wide = program.convert(node.args[0], dtype=torch.float32)
        return emit(_torch.rounded, emit(aten.div.Tensor, wide, node.args[1]), ir.FP8)

    for node in sorted(program.find(ir.scaled_mm)):
        if _torch.multiplies_fp8(ir.val(node).device):
            continue
        with program.before(node):
            given: Any = node.args
            product = emit(aten.mm.default, rounded(given[0]), rounded(given[1]))
            scaled = emit(aten.mul.Tensor, product, emit(aten.mul.Tensor, *given[2:]))
            program.replace_uses(node, ir.cast, scaled, ir.dtype_of(node))
        product.meta = node.meta | {"val": ir.val(product)}
    program.remove_dead_code()
