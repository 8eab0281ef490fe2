"""Holds a sum of 16-bit matmuls for the backward pass as one 16-bit tensor.

A layer with LoRA ends in such a sum. Inductor would hold each of its terms, and add them again.

1. The forward pass goes on with the exact sum. The backward pass gets its own copies of the ops on
   it, which read the rounded one.
2. Those ops may only be activations and products, which rounding changes as little as it changes
   the terms. A difference, a comparison or a maximum would have the two passes disagree.
3. In fp16 the sum is held at a power of two that keeps it in range.

    s = a + 2 * b; ...; gelu_backward(g, s)      ->      h = cast(s, bf16); ...; gelu_backward(g, h)
"""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import ops
from amppass.lowering.rewrites.conversions import ROUNDINGS, stored_narrow
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.stored_values import is_fusable
from amppass.passes.recompute.choice import is_backward
from amppass.passes.recompute.copies import Recomputer

_TOLERANT = ops("mul neg relu leaky_relu gelu silu sigmoid tanh elu mish softplus")


class _Terms(NamedTuple):
    """Results of matmuls in one dtype, each times a number, added up."""

    dtype: torch.dtype
    # The total of the numbers' sizes.
    gain: float


def hold_sums_of_products(program: Program) -> None:
    copied, all_readers, due = set[fx.Node](), set[fx.Node](), collections.defaultdict(list)
    for total, (dtype, gain) in _sums(program).items():
        followers = ir.reachable([total], lambda node: filter(_tolerates_rounding, _readers(node)))
        users = {user for node in followers for user in _readers(node)} - followers
        readers = {user for user in users if not _makes_operand_or_mask(user)}
        if readers and all(map(_is_loop_of_a_derivative, readers)):
            shrunk_by = 2.0 ** math.ceil(math.log2(max(gain, 1))) if dtype == torch.float16 else 1
            with program.after(total):
                stored = stored_narrow(program, _times(program, total, 1 / shrunk_by), dtype)
            due[min(readers)].append((total, stored, shrunk_by))
            copied |= followers
            all_readers |= readers
    if not due:
        return
    recomputer = Recomputer(program, lambda node: node not in copied, waits=False)
    for reader in recomputer.readers(all_readers.__contains__):
        for total, stored, shrunk_by in due.get(reader, ()):
            wide = program.emit(ir.cast, stored, torch.float32)
            recomputer.copies[total] = _times(program, wide, shrunk_by)
        for operand in filter(copied.__contains__, reader.all_input_nodes):
            recomputer.serve(reader, operand)
    program.remove_dead_code()


def _times(program: Program, node: fx.Node, factor: float) -> fx.Node:
    return node if factor == 1 else program.emit(aten.mul.Tensor, node, factor)


def _sums(program: Program) -> dict[fx.Node, _Terms]:
    """Those of the forward pass. One that is a term of another is left alone in the end."""
    found: dict[fx.Node, _Terms] = {}
    for node in program.graph.nodes:
        if ir.notes(node).phase == "forward" and (terms := _terms_of(node, found)):
            found[node] = terms
    return {node: terms for node, terms in found.items() if node.target is aten.add.Tensor}


def _terms_of(node: Any, found: dict[fx.Node, _Terms]) -> _Terms | None:
    """A term that something else reads may be held anyway."""
    operands = [each for each in node.all_input_nodes if ir.dtype_of(each)]
    is_product = node.target in ROUNDINGS and ir.packet(operands[0]) in ir.MATMULS
    if not (is_product or (operands and all(map(found.__contains__, operands)))):
        return None
    if ir.notes(node).keep_fp32 or any(len(_readers(each)) > 1 for each in operands):
        return None
    if is_product:  # an emulated matmul gives fp32, which is then rounded
        dtype = node.args[1] if node.target is _torch.rounded else ir.dtype_of(operands[0])
        return _Terms(dtype, 1.0) if dtype in ir.HALF_DTYPES else None
    dtype, gain = found[operands[0]]
    if ir.is_view(node):
        return _Terms(dtype, gain)
    if node.target is aten.mul.Tensor and type(node.args[1]) in (int, float):
        return _Terms(dtype, gain * abs(node.args[1]))
    if node.target is aten.add.Tensor and len(operands) == 2 and not node.kwargs:
        is_alike = symbols.known_equal(*(ir.val(each).shape for each in operands))
        return _Terms(dtype, gain + found[operands[1]].gain) if is_alike else None
    return None


def _readers(node: fx.Node) -> list[fx.Node]:
    """Not those that take its shape, or check it in the kernel that makes it."""
    return [user for user in node.users if node in value_inputs(user) and not _only_checks(user)]


def _only_checks(node: fx.Node) -> bool:
    is_for_checks = node.target is ir.cast and all(map(_only_checks, node.users))
    return is_for_checks or node.target is ir.overflow_check


def _tolerates_rounding(node: fx.Node) -> bool:
    is_tolerant = ir.is_view(node) or ir.packet(node) in _TOLERANT
    return is_tolerant and ir.notes(node).phase == "forward"


def _makes_operand_or_mask(node: fx.Node) -> bool:
    narrows = node.target in ROUNDINGS and node.args[1] in ir.HALF_DTYPES
    return (narrows or node.target is aten.native_dropout.default) and not is_backward(node)


def _is_loop_of_a_derivative(node: fx.Node) -> bool:
    return is_backward(node) and is_fusable(node) and not ir.notes(node).recomputed
