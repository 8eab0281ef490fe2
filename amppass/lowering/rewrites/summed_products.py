"""Holds a sum of 16-bit matmuls for the backward pass as one 16-bit tensor.

A layer with LoRA ends in such a sum. Inductor would hold each of its terms, and add them again.

1. The forward pass goes on with the exact sum. The backward pass gets its own copies of the
   elementwise ops on it, which read the rounded one. That is as accurate as its terms are.
2. Left alone: a sum that goes on to a reduction. The derivative of a maximum or of a softmax must
   see the very values that the forward pass has seen.
3. In fp16 the sum is held at a power of two that keeps it in range.

    s = a + 2 * b; ...; relu_backward(g, s)      ->      h = cast(s, bf16); ...; relu_backward(g, h)
"""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.lowering.rewrites.conversions import ROUNDINGS
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.stored_values import is_fusable
from amppass.passes.recompute.choice import is_backward
from amppass.passes.recompute.copies import Recomputer, is_cheap

# The most ops on a sum that the backward pass runs again.
MAX_FOLLOWERS = 32


class _Combination(NamedTuple):
    """Results of matmuls in one dtype, each times a number, added up."""

    dtype: torch.dtype
    # The total of the numbers' sizes.
    gain: float


def hold_sums_of_products(program: Program) -> None:
    copied, all_readers, due = set[fx.Node](), set[fx.Node](), collections.defaultdict(list)
    for total, (dtype, gain) in _sums(program).items():
        followers = ir.reachable([total], lambda node: filter(_follows, _readers(node)))
        users = {user for node in followers for user in _readers(node)} - followers
        readers = {user for user in users if not _is_indifferent(user)}
        if readers and len(followers) <= MAX_FOLLOWERS and all(map(_is_derivative, readers)):
            shrunk_by = 2.0 ** math.ceil(math.log2(max(gain, 1))) if dtype == torch.float16 else 1
            with program.after(total):
                narrow = program.emit(ir.cast, _times(program, total, 1 / shrunk_by), dtype)
                stored = program.emit(_torch.materialized, narrow)
            due[min(readers)].append((total, stored, shrunk_by))
            copied |= followers
            all_readers |= readers
    recomputer = Recomputer(program, lambda node: node not in copied, waits=False)
    for reader in recomputer.readers(all_readers.__contains__):
        for total, stored, shrunk_by in due.get(reader, ()):
            wide = program.emit(ir.cast, stored, torch.float32)
            recomputer.copies[total] = _times(program, wide, shrunk_by)
        for operand in filter(copied.__contains__, reader.all_input_nodes):
            recomputer.serve(reader, operand)
    if due:
        program.remove_dead_code()


def _times(program: Program, node: fx.Node, factor: float) -> fx.Node:
    return node if factor == 1 else program.emit(aten.mul.Tensor, node, factor)


def _sums(program: Program) -> dict[fx.Node, _Combination]:
    """Those of the forward pass that are no term of another."""
    found: dict[Any, _Combination] = {}
    # By a combination: the sum that it is a view or a multiple of.
    sum_in: dict[Any, fx.Node] = {}
    sums: dict[Any, _Combination] = {}
    for node in (node for node in program.graph.nodes if ir.notes(node).phase == "forward"):
        given: Any = (*node.args, None, None)
        first, second = given[:2]
        if node.target in ROUNDINGS and ir.packet(first) in ir.MATMULS and _has_one_reader(first):
            # An emulated matmul gives fp32, which is rounded.
            dtype = second if node.target is _torch.rounded else ir.dtype_of(first)
            found |= {node: _Combination(dtype, 1.0)} if dtype in ir.HALF_DTYPES else {}
        elif first not in found or not _has_one_reader(first):
            continue
        elif ir.is_view(node) or (node.target is aten.mul.Tensor and type(second) in (int, float)):
            factor = 1 if ir.is_view(node) else abs(second)
            found[node] = found[first]._replace(gain=factor * found[first].gain)
            sum_in |= {node: sum_in[first]} if first in sum_in else {}
        elif _is_plain_sum(node) and second in found and _has_one_reader(second):
            gain = found[first].gain + found[second].gain
            for term in (first, second):
                sums.pop(sum_in.get(term), None)
            sum_in[node], found[node] = node, found[first]._replace(gain=gain)
            sums[node] = found[node]
    return sums


def _is_plain_sum(node: fx.Node) -> bool:
    is_sum = node.target is aten.add.Tensor and not (node.kwargs or ir.notes(node).keep_fp32)
    shapes = (ir.val(each).shape for each in node.all_input_nodes)
    return is_sum and all(symbols.known_equal(each, ir.val(node).shape) for each in shapes)


def _readers(node: fx.Node) -> list[fx.Node]:
    """Not those that take its shape, or check it in the kernel that makes it."""
    return [user for user in node.users if node in value_inputs(user) and not _only_checks(user)]


def _only_checks(node: fx.Node) -> bool:
    is_for_checks = node.target is ir.cast and all(map(_only_checks, node.users))
    return is_for_checks or node.target is ir.overflow_check


def _has_one_reader(node: fx.Node) -> bool:
    return len(_readers(node)) == 1


def _narrows(node: fx.Node) -> bool:
    return node.target in ROUNDINGS and node.args[1] in ir.HALF_DTYPES


def _follows(node: fx.Node) -> bool:
    return is_cheap(node) and ir.notes(node).phase == "forward" and not _narrows(node)


def _is_indifferent(user: fx.Node) -> bool:
    """It makes the next matmul's operand, or a dropout's mask."""
    return (_narrows(user) or user.target is aten.native_dropout.default) and not is_backward(user)


def _is_derivative(node: fx.Node) -> bool:
    return is_backward(node) and is_fusable(node) and not ir.notes(node).recomputed
