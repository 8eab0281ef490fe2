"""Keeps in fp32 the ops that have overflowed fp16 in earlier calls.

1. Each matmul, convolution and attention gets a site in `meta["site"]`: the name of its module,
   and which of that module's such ops it is. A site outlasts a retrace and a restart.
2. The ops of its derivative share its site, since they read the same operands.

    y = mm(x, w)   # site "mlp.down#1"      ->      y = mm(x, w)   # keep_fp32
"""

from __future__ import annotations

import collections

from amppass import ir
from amppass.ir import Program
from amppass.passes.flow import gradient_flow


def widen_sites(program: Program, sites: frozenset[str]) -> None:
    flow, counts = gradient_flow(program), collections.Counter[str]()
    by_forward: dict[object, str] = {}
    for node in filter(ir.is_heavy, program.graph.nodes):
        forward = node.meta.get("forward_op")
        site = by_forward.get(forward) if node in flow else None
        if site is None:
            module = next(reversed(node.meta["nn_module_stack"]), "")
            counts[module] += 1
            site = f"{module}#{counts[module]}"
            by_forward.setdefault(node if forward is None else forward, site)
        node.meta["site"] = site
        if site in sites:
            node.meta.setdefault("keep_fp32", "it overflows float16")
