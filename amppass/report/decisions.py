"""The dtype of each module's matmuls, convolutions and attention, and the reason for it."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir.flops import flops_of
from amppass.report.nodes import source_line, tensors_of

# The number that ends a part of a module's name, as in `blocks.3.fc1`.
_NUMBER = re.compile(r"([1-9]\d*|0)(?=\.|$)")
# A pass starts its reason with the verdict, which has a column of its own here.
_VERDICT = re.compile(r"^(torch\.\w+|fp32|unchanged): ")


@dataclasses.dataclass(frozen=True)
class Decision:
    """The ops of one module that share a dtype and a reason, forward and backward."""

    module: str
    dtype: torch.dtype | None
    reason: str
    # The source line, of ops that are not in 16 bits.
    line: str = ""
    flops: int = 0

    @property
    def is_narrow(self) -> bool:
        return self.dtype in (*ir.HALF_DTYPES, ir.FP8)


def decisions_in(graph: fx.Graph, step_dtype: torch.dtype | None) -> list[Decision]:
    # The nodes that stand for one op, such as an attention's, may have its reason on just one.
    reasons = {
        _origin(node, results[0].dtype): ir.notes(node).precision
        for node in graph.nodes
        if ir.notes(node).precision and (results := tensors_of(node))
    }
    totals = collections.Counter[Decision]()
    for node in graph.nodes:
        if (flops := flops_of(node)) is None:
            continue
        dtype = ir.dtype_of(node.args[0])
        reason = ir.notes(node).precision or reasons.get(_origin(node, dtype))
        reason = _VERDICT.sub("", reason) if reason else _unstated_reason(dtype, step_dtype)
        reason = ir.notes(node).not_fp8 or reason
        line = "" if dtype in (*ir.HALF_DTYPES, ir.FP8) else source_line(node)[0]
        totals[Decision(ir.module_of(node), dtype, reason, line)] += flops
    return [dataclasses.replace(decision, flops=flops) for decision, flops in totals.items()]


def _origin(node: fx.Node, dtype: torch.dtype | None) -> tuple[Any, ...]:
    return ir.module_of(node), node.meta.get("stack_trace"), dtype


def _unstated_reason(dtype: torch.dtype | None, step_dtype: torch.dtype | None) -> str:
    if dtype == step_dtype:
        return "it is the step's dtype"
    if step_dtype == torch.float32:
        return f"it is in {dtype}"
    return "the kernel that was chosen for it computes in this dtype"


def folded(decisions: list[Decision]) -> list[Decision]:
    """First each module that is not wholly in 16 bits, then the rest, with siblings as one."""
    wide = {decision.module for decision in decisions if not decision.is_narrow}
    rows = [(_NUMBER.split(each.module), each) for each in decisions if each.module not in wide]
    for position in range(1, max((len(parts) for parts, _ in rows), default=0), 2):
        rows = _fold(rows, position)
    return [
        *(decision for decision in decisions if decision.module in wide),
        *(dataclasses.replace(decision, module="".join(parts)) for parts, decision in rows),
    ]


def _fold(rows: list[tuple[list[str], Decision]], at: int) -> list[tuple[list[str], Decision]]:
    """Merge the rows that differ in nothing but the number at one place in their names."""
    alike = collections.defaultdict(list)
    for parts, decision in rows:
        rest = tuple(parts[:at]), tuple(parts[at + 1 :])
        alike[rest, decision.dtype, decision.reason].append((parts, decision))
    merged = []
    for group in alike.values():
        parts, decision = group[0]
        if len(group) > 1:
            numbers = runs(int(each[at]) for each, _ in group)
            parts = [*parts[:at], f"{{{numbers}}}", *parts[at + 1 :]]
        flops = sum(each.flops for _, each in group)
        merged.append((parts, dataclasses.replace(decision, flops=flops)))
    return merged


def runs(numbers: Iterable[int]) -> str:
    """`0-2,5` for 0, 1, 2 and 5."""
    grouped = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in grouped)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
