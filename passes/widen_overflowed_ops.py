"""Keeps in fp32 the ops that have overflowed fp16 in earlier calls.

1. Each matmul, convolution and attention gets the note `site`: the name of its module,
   and which of that module's such ops it is. A site outlasts a retrace and a restart. The turns of
   a loop are one site, if they have one source line and the same weights.
2. The ops of its derivative share its site, since they read the same operands.

    y = mm(x, w)   # site "model.mlp.down#1"      ->      y = mm(x, w)   # keep_fp32
"""

from __future__ import annotations

import collections

from torch import fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import gradient_flow


def widen_overflowed_ops(program: Program, sites: frozenset[str]) -> None:
    flow, by_forward = gradient_flow(program), dict[int | None, str]()
    numbers: dict[str, dict[object, int]] = collections.defaultdict(dict)
    for node in filter(ir.is_heavy, program.graph.nodes):
        forward = ir.notes(node).forward_op
        site = by_forward.get(forward) if forward and node in flow else None
        if site is None:
            module = ir.module_of(node)
            weights = frozenset(filter(None, map(_weight_behind, ir.factors(node))))
            kind = node.target, ir.line_of(node), weights
            site = f"{module}#{numbers[module].setdefault(kind, len(numbers[module]) + 1)}"
            by_forward.setdefault(forward, site)
        ir.notes(node).site = site
        if site in sites:
            ir.notes(node).keep_in_fp32("it overflows float16")


def _weight_behind(operand: fx.Node) -> str | None:
    base = ir.base_of(operand)
    base = ir.widened_from(base) or base
    return ir.notes(base).source if ir.notes(base).role == "parameter" else None
