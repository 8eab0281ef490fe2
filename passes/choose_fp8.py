"""Marks the matmuls that are to run in fp8. `multiply_in_fp8` rewrites them, after the scaling.

1. Each of a layer's three matmuls is judged by itself. Its bias is added beside it.
2. Left in the step's dtype, with the reason in the note `precision`: the output layer, whose
   errors nothing averages out; what is too small to gain; sizes that the kernel cannot take; what
   an audit has moved back; and every other kind of matmul, convolution or attention.

    y = addmm(b, x, w)      ->      y = add(mm(x, w), b)   # the mm has the note fp8
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.addends import split_off_addend

MULTIPLE = 16
# On an H100, converting the operands of a smaller matmul would take the time that fp8 saves. An
# emulation gains nothing at any size, and is there to try the numerics on a small model.
MIN_SIZE, MIN_EMULATED_SIZE = 512, 128


def choose_fp8(program: Program) -> None:
    outputs = _output_layers(program)
    for node in filter(ir.is_heavy, program.nodes):
        if ir.notes(node).keep_fp32 or ir.dtype_of(node.args[0]) not in (
            torch.float32,
            *ir.HALF_DTYPES,
        ):
            continue
        if reason := _reason_against(node, outputs):
            ir.notes(node).not_fp8 = reason
            continue
        if node.target is aten.addmm.default:
            node, _ = split_off_addend(program, node)
        ir.notes(node).fp8 = True
    program.remove_dead_code()


def _reason_against(node: Any, outputs: set[str]) -> str | None:
    if node.target not in (aten.mm.default, aten.addmm.default):
        return "only a product of two matrices runs in fp8"
    if ir.notes(node).site in outputs:
        return "the output layer does not run in fp8"
    left, right = map(ir.val, node.args[-2:])
    least = MIN_SIZE if _torch.multiplies_fp8(left.device) else MIN_EMULATED_SIZE
    if min(map(symbols.typical, (*left.shape, *right.shape))) < least:
        return f"it is too small to gain from fp8, with a size under {least}"
    if not all(symbols.known_equal(size % MULTIPLE, 0) for size in right.shape):
        return f"the fp8 kernel needs sizes that are always multiples of {MULTIPLE}"
    return ir.notes(node).not_fp8


def _output_layers(program: Program) -> set[str]:
    """The sites from which the forward leads to no other matmul."""
    feeding, sites = set[fx.Node](), set[str]()
    for node in reversed(program.nodes):
        if ir.notes(node).phase == "forward":
            if ir.is_heavy(node) and node not in feeding:
                sites.add(ir.notes(node).site)
            if ir.is_heavy(node) or node in feeding:
                feeding.update(node.all_input_nodes)
    return sites
