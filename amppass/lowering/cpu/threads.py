"""Keeps the kernels of a small CPU graph on one thread, since splitting them would not pay."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program

# An op above one of these gains from a second thread.
MAX_ELEMENTS, MAX_MULTIPLICATIONS = 2**16, 2**20
# Memory is no concern here. In the order given, the checks and the update make one kernel.
SMALL_GRAPH_SETTINGS = {"cpp.threads": 1, "reorder_for_peak_memory": False}


def thread_settings(program: Program) -> dict[str, Any]:
    return SMALL_GRAPH_SETTINGS if _is_small(program) else {}


def is_small_matmul(node: fx.Node) -> bool:
    if ir.packet(node) not in ir.MATMULS:
        return False
    multiplications = ir.val(node).numel() * ir.val(node.args[-2]).shape[-1]
    return type(multiplications) is int and multiplications <= MAX_MULTIPLICATIONS


def _is_small(program: Program) -> bool:
    if program.device.type != "cpu" or program.has_changing_sizes:
        return False
    for node in program.graph.nodes:
        value = ir.val(node)
        is_large = isinstance(value, Tensor) and value.numel() > MAX_ELEMENTS
        if is_large or ir.notes(node).recomputed:  # a checkpoint says that memory is a concern
            return False
        if (ir.is_heavy(node) or ir.is_attention_kernel(node)) and not is_small_matmul(node):
            return False
    return True
