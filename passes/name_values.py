"""Gives each value an id, and each matmul, convolution and attention a site.

Both outlast a retrace and a restart, and neither depends on the dtype.

1. The note `value_id` is the name of a value's module, its op, and which of that module's such ops
   it is. A pass that computes a value in another way hands the id on, with `Program.hand_over`.
2. The note `site` is the name of the module, and which of its heavy ops this is. The turns of a
   loop are one site, if they have one source line and the same weights.
3. The ops of a derivative share the site of its forward op, since they read the same operands.

    y = mm(x, w)      ->      y = mm(x, w)   # value_id "model.fc/mm#1", site "model.fc#1"
"""

from __future__ import annotations

import collections

from amppass import _torch, ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import gradient_flow


def name_values(program: Program) -> None:
    counts = collections.Counter[str]()
    for node in program.nodes:
        kind = f"{ir.module_of(node)}/{_torch.op_name(node.target) or 'value'}"
        counts[kind] += 1
        ir.notes(node).value_id = f"{kind}#{counts[kind]}"
    _name_sites(program)


def _name_sites(program: Program) -> None:
    flow, by_forward = gradient_flow(program), dict[int | None, str]()
    numbers: dict[str, dict[object, int]] = collections.defaultdict(dict)
    for node in filter(ir.is_heavy, program.graph.nodes):
        forward = ir.notes(node).forward_op
        site = by_forward.get(forward) if forward and node in flow else None
        if site is None:
            module = ir.module_of(node)
            weights = frozenset(filter(None, map(ir.weight_behind, ir.factors(node))))
            kind = node.target, ir.line_of(node), weights
            site = f"{module}#{numbers[module].setdefault(kind, len(numbers[module]) + 1)}"
            by_forward.setdefault(forward, site)
        ir.notes(node).site = site
