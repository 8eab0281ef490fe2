"""Dequantizes a weight anew for each pass that reads it, so that no pass holds it for another.

1. Codes are a stored tensor of narrow integers or of fp8. A dequantized weight is computed from
   codes and other stored tensors alone, by any ops but matmuls, and takes more memory than they do.
2. The forward pass, a checkpoint's second run and the backward pass each get their own.
3. Inductor would fuse two loops that read the same codes, so each but the first waits for the
   matmul in front of it. That includes those which the weight's own code has written out twice.

    w = mul(q, s); mm(x, w); ...; mm(g, t(w))      ->      ...; mm(g, t(mul(q, s)))
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program
from amppass.ir.notes import Phase
from amppass.passes.analysis.stored_values import is_alias
from amppass.passes.recompute.copies import Recomputer

_STORED = ("parameter", "buffer", "state")


def dequantize_where_read(program: Program, fused: bool) -> None:
    if not any(map(_is_codes, program.inputs)):
        return
    sources = _stored_sources(program)
    recomputer = Recomputer(program, lambda node: node.op != "call_function", waits=fused)
    # By a dequantized weight and a pass: the ops that make it there.
    made: dict[Any, dict[fx.Node, fx.Node]] = collections.defaultdict(dict)
    first_use: dict[fx.Node, Any] = {}
    for reader in recomputer.readers(lambda node: node not in sources and _is_in_a_pass(node)):
        for operand in filter(sources.__contains__, reader.all_input_nodes):
            weight = ir.base_of(operand)
            if not (codes := _codes_of(weight, sources[weight])):
                continue
            use = weight, _pass_of(reader)
            ops = [n for n in ir.ancestors(weight) if n.op == "call_function" and not is_alias(n)]
            is_first = first_use.setdefault(codes, use) == use
            if not (is_first and all(_pass_of(node) == _pass_of(reader) for node in ops)):
                recomputer.copies = made[use]
                recomputer.serve(reader, operand)
                ops = list(made[use].values())
            for notes in map(ir.notes, ops):
                notes.dequantizes, (notes.phase, notes.recomputed) = True, _pass_of(reader)
    program.remove_dead_code()


def _is_codes(node: fx.Node) -> bool:
    dtype = ir.dtype_of(node)
    if dtype in (None, torch.bool) or ir.notes(node).role not in _STORED:
        return False
    return dtype in (torch.int16, torch.int32) or ir.val(node).itemsize == 1


def _is_in_a_pass(node: fx.Node) -> bool:
    return node.op == "call_function" and ir.notes(node).phase != "update" and not ir.is_write(node)


def _pass_of(node: fx.Node) -> tuple[Phase, bool]:
    return ir.notes(node).phase, ir.notes(node).recomputed


def _stored_sources(program: Program) -> dict[fx.Node, frozenset[fx.Node]]:
    """For each value that can be computed from stored tensors at any time, those tensors."""
    sources: dict[fx.Node, frozenset[fx.Node]] = {}
    for node in program.nodes:
        if node.op == "get_attr" or (node.op == "placeholder" and ir.notes(node).role in _STORED):
            sources[node] = frozenset([node] if ir.dtype_of(node) else [])
        elif _can_repeat(node) and all(map(sources.__contains__, node.all_input_nodes)):
            sources[node] = frozenset().union(*map(sources.__getitem__, node.all_input_nodes))
    return sources


def _can_repeat(node: fx.Node) -> bool:
    op = ir.op_behind(node)
    if not isinstance(op.target, _torch.OpOverload) or _torch.schema(op.target).is_mutable:
        return False
    is_dear = ir.is_heavy(op) or ir.is_attention_kernel(op) or op.target is ir.call
    return not (is_dear or ir.is_pinned(op) or ir.acts(op) or _torch.depends_on_data(ir.val(op)))


def _codes_of(weight: fx.Node, sources: frozenset[fx.Node]) -> fx.Node | None:
    """The largest tensor behind a value, if that value is a dequantized weight."""
    sizes = {node: _bytes(node) for node in sorted(sources)}
    largest = max(sizes, key=sizes.__getitem__, default=None)
    is_larger = ir.dtype_of(weight) and _bytes(weight) > sum(sizes.values())
    return largest if largest and is_larger and _is_codes(largest) else None


def _bytes(node: fx.Node) -> int:
    """A weight's size does not change, so a value whose size does counts for nothing."""
    count = ir.val(node).numel()
    return count * ir.val(node).itemsize if type(count) is int else 0
