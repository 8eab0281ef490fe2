"""Which of the tensors that a step changes are only logs, such as a running total of the loss.

A log is no parameter, buffer or optimizer state. Nothing that trains reads it, no gradient goes
into it, and it does not follow a weight as an EMA does.
"""

from __future__ import annotations

from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import made_from, mixes, value_inputs


def logs_of(program: Program) -> dict[fx.Node, bool]:
    """Their proposals, each with whether it is a sum."""
    gradients, proposals = set(program.find(ir.gradient)), program.find(ir.propose)
    plain = {each for each in proposals if _is_plain(each)}
    if not (plain and gradients):
        return {}
    forward = ir.ancestors(*gradients)
    in_optimizer = {node for node in program.nodes if ir.notes(node).in_optimizer}
    held = set(proposals) - plain | made_from(program, gradients | in_optimizer, set())
    ends = {node for node in program.nodes if mixes(node) or (node in forward and _computes(node))}
    weights = {node for node in program.inputs if ir.notes(node).role in ("parameter", "buffer")}
    logs = plain - held - made_from(program, weights, ends)
    while read := logs & _read_by(gradients | set(proposals) - logs, logs):
        logs -= read
    # A count beside a sum that is held back, as of squared gradients, belongs to that sum.
    measured = made_from(program, weights, set())
    if any(map(_is_sum, plain - logs)) and logs.isdisjoint(measured):
        return {}
    sums = {ir.stored_in(each) for each in logs if _is_sum(each)}  # a master speaks for its tensor
    return {each: ir.stored_in(each) in sums for each in logs}


def _is_sum(proposal: fx.Node) -> bool:
    """It adds to its old value."""
    terms = {proposal.all_input_nodes[0]}
    while sums := {node for node in terms if ir.packet(node) in (aten.add, aten.sub, aten.copy)}:
        terms = (terms - sums).union(*map(value_inputs, sums))
    return proposal.all_input_nodes[-1] in terms


def _is_plain(proposal: fx.Node) -> bool:
    role = ir.notes(ir.stored_in(proposal)).role
    return role in ("state", "argument") and not ir.notes(proposal).optimizer_state


def _computes(node: fx.Node) -> bool:
    return not (node.op == "placeholder" or ir.notes(node).widens or ir.is_view(node))


def _read_by(readers: set[fx.Node], proposals: set[fx.Node]) -> set[fx.Node]:
    needed = ir.ancestors(*readers)
    return {each for each in proposals if ir.stored_in(each) in needed}
