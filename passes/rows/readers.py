"""Finds the op for whose sake a step computes its padding. That is often a bug in the step."""

from __future__ import annotations

import collections

from torch import fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.placements import Placement, along, formula, row_count
from amppass.passes.analysis.row_ops import CHECKS, form_for_operand, items_of
from amppass.passes.rows.attention import attention_at
from amppass.passes.rows.demands import rows_in
from amppass.passes.rows.liveness import Liveness
from amppass.passes.rows.sets import WHOLE, is_fixed


def reader_of_padding(program: Program, liveness: Liveness) -> fx.Node | None:
    """It reads all rows of the last attention or matmul that has rows which could be padding."""
    known, work = liveness.known, liveness.work
    assert known
    totals = {rows_in(each) for each in work.values() if not is_fixed(each.set)}
    for node in reversed(program.graph.nodes):
        if not ir.is_heavy(node) or node in work or ir.notes(node).phase != "forward":
            continue
        if product := liveness.products.get(node):
            mask, result = product.sight.mask, product.result
            is_padded = result and (mask in known.varying or row_count(result.placement) in totals)
            if result and is_padded and liveness.needs.get(node) == WHOLE:
                return _first_to_mix(node, result.placement, liveness)
            continue
        attention = attention_at(node, known)
        if attention and attention.is_square:
            if attention.sight.mask in known.varying or row_count(attention.queries) in totals:
                return _first_to_mix(node, attention.queries, liveness)
        elif ir.packet(node) in ir.MATMULS and formula(ir.val(node).shape[0]) in totals:
            return _first_to_mix(node, along(ir.val(node).shape, [0]), liveness)
    return None


def _first_to_mix(start: fx.Node, placement: Placement, liveness: Liveness) -> fx.Node | None:
    """For a value that the step returns or stores, the op that has made it."""
    pending, seen = collections.deque([(start, placement)]), {start}
    while pending:
        node, rows = pending.popleft()
        for user in sorted(node.users):
            if user in seen or user.target in CHECKS or ir.notes(user).phase == "backward":
                continue
            if node not in value_inputs(user) or not liveness.reads_whole(user, node):
                continue
            seen.add(user)
            form = form_for_operand(user, node, rows)
            if not (form and all(form.results)):
                return node if user.op == "output" else user
            pending += [(item, form.results[index] or ()) for item, index in items_of(user)]
    return None
