"""Splits a step at its gradients, for `accumulation_steps`.

In all calls of a window but the last:
1. Each parameter's gradient is added to an fp32 sum, and goes no further.
2. The update is left out: all state that depends on a gradient or that an optimizer writes, every
   average of weights or buffers, and the counters of those averages.
3. Other state, such as BatchNorm's statistics, is written as usual.

In the last call, each gradient is the mean over the window. In both, the loss that is reported is
the mean so far.

    accumulate:  p -= lr * g      ->      copy_(sum, sum + g)
    update:      p -= lr * g      ->      p -= lr * (sum + g) / N; copy_(sum, 0)

A step in which a backward pass depends on the update cannot be split, and is refused.
"""

from __future__ import annotations

import collections

import torch
from torch import fx

from amppass import ir
from amppass.errors import CaptureError
from amppass.ir import Program, aten
from amppass.passes.flow import final_gradients


def windowed_gradients(program: Program) -> dict[fx.Node, str]:
    """The gradients that a window sums, each with the name of its sum."""
    final, seen = final_gradients(program), collections.Counter[str]()
    names = {}
    for node in program.find(ir.gradient):
        parameter = node.meta.get("parameter", "")
        if node in final:
            names[node] = f"{parameter}#{seen[parameter]}" if seen[parameter] else parameter
            seen[parameter] += 1
        elif parameter and node.meta["accumulates"]:
            later = ir.descendants(program.graph, {node})
            culprit = next(n for n in program.find(ir.gradient) if n in later and n is not node)
            raise CaptureError(
                f"accumulation_steps cannot split this step: a later backward pass depends on the "
                f"gradient of {parameter}, or on the update made from it.\n"
                f"{culprit.meta['stack_trace']}"
                "Compile each backward pass with its update as a step of its own."
            )
    return names


def _sum_input(program: Program, gradient: fx.Node, name: str) -> fx.Node:
    return program.companion("sum", name, ir.val(gradient), ir.val(gradient).dtype)


def split(program: Program, steps: int, accumulates: bool) -> None:
    gradients = windowed_gradients(program)
    if gradients:
        program.only_accumulates = accumulates
        if accumulates:
            _accumulate(program, gradients)
        else:
            _update(program, gradients, steps)
        _average_loss(program)


def _update(program: Program, gradients: dict[fx.Node, str], steps: int) -> None:
    for gradient, name in gradients.items():
        total = _sum_input(program, gradient, name)
        users = [user for user in gradient.users if user.target is not ir.finite_check]
        with program.after(gradient):
            summed = program.emit(aten.add.Tensor, gradient, total)
            mean = program.emit(aten.div.Tensor, summed, steps)
            empty = program.emit(aten.zeros_like.default, total)
        gradient.replace_all_uses_with(mean, users.__contains__)
        program.write(total, empty)


def _accumulate(program: Program, gradients: dict[fx.Node, str]) -> None:
    def from_gradients() -> set[fx.Node]:
        starts = {*gradients, *(node for node in program.nodes if node.meta.get("in_update"))}
        return ir.descendants(program.graph, starts, stop=lambda n: n.target is ir.finite_check)

    after = from_gradients()
    averages = _averages(program, after, {node.meta["parameter"] for node in gradients})
    of_update = {p for p in program.find(ir.propose) if p in after} | averages
    _leave_out_writes(program, after, of_update)
    after = from_gradients() | of_update
    for index, node in enumerate(program.outputs):
        if node in after:
            program.left_out.add(index)
            if node.meta.get("state"):
                with program.epilogue():
                    program.set_output(index, program.scalar(False, torch.bool, program.device))
    for position, (node, assumed) in enumerate(program.assumptions):
        if node in after:  # that branch is not reached in this call
            with program.epilogue():
                program.assumptions[position] = (
                    program.scalar(assumed, torch.int64, program.device),
                    assumed,
                )
    for node in program.find(ir.average):  # the ranks exchange gradients at the window's end
        program.bypass(node)
    for gradient, name in gradients.items():
        total = _sum_input(program, gradient, name)
        with program.after(gradient):
            added = program.emit(aten.add.Tensor, total, gradient)
        program.write(total, added)
    program.remove_dead_code()


def _averages(program: Program, after: set[fx.Node], trained: set[str]) -> set[fx.Node]:
    """The proposals that belong to the update, though no gradient flows into them."""
    heavy, histories = ir.MATMULS | ir.CONVOLUTIONS, {}
    for proposal in program.find(ir.propose):
        if proposal not in after:
            own = {
                node
                for node in ir.ancestors(proposal.all_input_nodes[-1])
                if node.op == "placeholder"
            }
            past = ir.ancestors(proposal, stop=lambda node: ir.packet(node) in heavy)
            histories[proposal] = own, {node for node in past if node.op == "placeholder"} - own

    def is_average(proposal: fx.Node, own: set[fx.Node], source: fx.Node) -> bool:
        name = source.meta.get("source", "")
        twins = (node.meta.get("source", "").rpartition(".")[2] for node in own)
        is_twin_buffer = source.meta.get("role") == "buffer" and name.rpartition(".")[2] in twins
        return (name in trained or is_twin_buffer) and ir.val(source).shape == ir.val(
            proposal
        ).shape

    found = {
        p for p, (own, others) in histories.items() if any(is_average(p, own, n) for n in others)
    }
    update = [p for p in program.find(ir.propose) if p in after or p in found]
    steering = ir.ancestors(*update, *(node for node, _ in program.assumptions))
    steering -= ir.ancestors(*program.find(ir.gradient))
    for proposal, (own, others) in histories.items():
        is_counter = (
            not ir.val(proposal).is_floating_point() and not others and own and own <= steering
        )
        found.update([proposal] if is_counter else [])
    return found


def _leave_out_writes(program: Program, after: set[fx.Node], of_update: set[fx.Node]) -> None:
    for write in program.writes:
        target, proposal = write.all_input_nodes
        if proposal not in of_update:
            continue
        new, old = proposal.all_input_nodes[0], proposal.all_input_nodes[-1]
        if old.op == "placeholder" or old.target is ir.follow:
            program.graph.erase_node(write)
            if new in after:  # what the step computes later sees the old weights
                new.replace_all_uses_with(old)
        else:  # a .grad that the step zeroes
            with program.epilogue():
                write.update_arg(1, program.emit(aten.zeros_like.default, target))


def _average_loss(program: Program) -> None:
    if program.loss is None:
        return
    emit = program.emit
    total, calls = (program.state_input(n, torch.float32) for n in ("loss_sum", "loss_count"))
    with program.epilogue():
        loss = program.convert(program.loss, device=program.device)
        sums = emit(aten.add.Tensor, total, loss), emit(aten.add.Tensor, calls, 1)
        program.loss = emit(aten.div.Tensor, *sums)
        kept = [s if program.only_accumulates else emit(aten.zeros_like.default, s) for s in sums]
    program.write(total, kept[0])
    program.write(calls, kept[1])
