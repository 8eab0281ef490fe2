"""Which gradients a window sums, and whether its update then equals that of one large batch."""

from __future__ import annotations

import collections
from typing import NoReturn

from torch import fx

from amppass import ir, symbols
from amppass.errors import CaptureError
from amppass.ir import Program, Summed, aten
from amppass.passes.analysis.gradient_flow import final_gradients, made_from, value_inputs


def windowed_gradients(program: Program) -> dict[fx.Node, str]:
    """The gradients that a window sums, each with the name of its sum."""
    final, seen = final_gradients(program), collections.Counter[str]()
    names = {}
    for node in sorted(final):
        parameter = ir.notes(node).parameter
        names[node] = f"{parameter}#{seen[parameter]}" if seen[parameter] else parameter
        seen[parameter] += 1
    return names


def describe_sums(program: Program, gradients: dict[fx.Node, str]) -> dict[str, Summed]:
    updated = {
        ir.notes(ir.stored_in(each)).source
        for each in program.find(ir.propose)
        if ir.notes(each).has_update
    } | program.updated_outside.keys()
    notes = {name: ir.notes(node) for node, name in gradients.items()}
    return {
        name: Summed(each.parameter, each.backward_pass, each.parameter in updated)
        for name, each in notes.items()
    }


def require_a_split(program: Program, gradients: dict[fx.Node, str]) -> None:
    """Refuse a step whose update needs more of the calls than their mean gradient and loss."""
    every = program.find(ir.gradient)
    for node in every:
        if node not in gradients and ir.notes(node).parameter and ir.notes(node).accumulates:
            later = ir.descendants(program.graph, {node}) - {node}
            _refuse(
                f"a later backward pass depends on the gradient of {ir.notes(node).parameter}, or "
                "on the update made from it",
                min(later.intersection(every)),
                "Compile each backward pass with its update as a step of its own. If they share "
                "one update, as in FGM or SAM, leave accumulation_steps out, divide the loss, and "
                "call the optimizer and zero_grad() under an `if`.",
            )
    if stray := _trained_by(program, set(every) - gradients.keys(), gradients):
        _refuse(
            "it trains with a gradient that is not that of a parameter as it stands",
            stray,
            "Differentiate the whole batch's loss by the parameters, and update them in place. Or "
            "leave accumulation_steps out, and call the optimizer and zero_grad() under an `if`.",
        )
    if reader := _reader_of_the_batch(program, gradients):
        _refuse(
            "its update reads the batch, as in a division by a count of tokens, and a window would "
            "use that of its last call alone",
            reader,
            "Apply it to the loss, before the backward pass.",
        )


def _refuse(cause: str, node: fx.Node, cure: str) -> NoReturn:
    raise CaptureError(
        f"accumulation_steps cannot split this step: {cause}.\n{node.meta['stack_trace']}{cure}"
    )


def _new_weights(program: Program) -> list[fx.Node]:
    """Or the gradients, if an optimizer makes the weights from those after the graph."""
    proposals, outputs = program.find(ir.propose), program.outputs
    made = [each for each in proposals if ir.notes(ir.stored_in(each)).role == "parameter"]
    return made + [outputs[index] for index in program.updated_outside.values()]


def _trained_by(
    program: Program, strays: set[fx.Node], gradients: dict[fx.Node, str]
) -> fx.Node | None:
    """The first of the gradients that no window sums, if the step trains with them."""
    results = _new_weights(program)
    # Without any parameter, the weights are plain tensors that it stores or returns.
    if not any(ir.notes(node).role == "parameter" for node in program.inputs):
        results = [*program.stored_values, *program.outputs]
        results = [node for node in results if getattr(ir.val(node), "ndim", 0)]
    used = ir.ancestors(*results, stop=gradients.__contains__)
    return min(strays & used & made_from(program, strays, set(gradients)), default=None)


def update_from(program: Program, gradients: dict[fx.Node, str]) -> set[fx.Node]:
    """The nodes on the way from the gradients to the new weights."""
    needed = ir.ancestors(*_new_weights(program))
    return (made_from(program, set(gradients), set()) & needed) - gradients.keys()


def _reader_of_the_batch(program: Program, gradients: dict[fx.Node, str]) -> fx.Node | None:
    update, forward = update_from(program, gradients), ir.ancestors(*gradients)
    given = {n for n in program.inputs if ir.notes(n).role == "argument" or ir.notes(n).is_given}
    # A single number may be a rate, for which the last call's value is the right one.
    numbers = {n for n in given - forward if _is_one_number(n)}
    drawn = {n for n in forward if ir.is_random(n) or n.target is ir.opaque}
    # The loss is averaged, and state carries what every call has added to it.
    stored = {each.all_input_nodes[0] for each in program.find(ir.propose)}
    ends = {*gradients, *stored, *filter(None, [loss_root(program)])}
    batch = made_from(program, (given - numbers) | drawn, ends | update)
    single = made_from(program, numbers, ends | update)
    unmixed = ir.descendants(program.graph, set(gradients), stop=_mixes_with_state)
    in_optimizer = ir.ancestors(*(node for node in update if ir.notes(node).in_optimizer))
    for node in sorted(update):
        operands, op = value_inputs(node), ir.packet(node)
        is_count = op is aten.div or (op is aten.mul and node in in_optimizer)
        if not batch.isdisjoint(operands):
            return node
        if is_count and node in unmixed and not single.isdisjoint(operands):
            return node
    return None


def _is_one_number(node: fx.Node) -> bool:
    value = ir.val(node)
    return isinstance(value, symbols.SYMBOLIC) or symbols.known_equal(value.numel(), 1)


def _mixes_with_state(node: fx.Node) -> bool:
    held = (ir.widened_from(each) or each for each in node.all_input_nodes)
    is_state = (ir.notes(n).role not in (None, "grad") and not _is_one_number(n) for n in held)
    return ir.notes(node).in_optimizer or any(is_state)


def loss_root(program: Program) -> fx.Node | None:
    """The loss as the step holds it, if that is one number."""
    root = program.loss.all_input_nodes[0] if program.loss else None
    return root if root and _is_one_number(root) else None
