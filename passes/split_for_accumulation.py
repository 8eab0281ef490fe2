"""Splits a step at its gradients, for `accumulation_steps`.

Capture has marked the writes that belong to the update. There are three graphs:
1. Every call of a window but the last adds each parameter's gradient to an fp32 sum, and leaves the
   update out. Other state, such as BatchNorm's statistics, is written as usual.
2. The last call is the whole step, with the mean over the window in place of each gradient.
3. A flush is the update alone, from the mean of the calls so far. It leaves out the other state,
   and runs only as much of the forward as the update reads.

In each, the loss that is reported, and that the update reads, is the mean so far.

    accumulate:  p -= lr * g      ->      copy_(sum, sum + g)
    update:      p -= lr * g      ->      p -= lr * (sum + g) / N; copy_(sum, 0)
    flush:       p -= lr * g      ->      p -= lr * sum / calls; copy_(sum, 0)
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.gradient_flow import final_gradients
from amppass.passes.analysis.window_updates import (
    describe_sums,
    loss_root,
    require_a_split,
    update_from,
    windowed_gradients,
)


def _sum_input(program: Program, gradient: fx.Node, name: str) -> fx.Node:
    return program.input_beside("sum", name, ir.val(gradient), ir.val(gradient).dtype)


def keep_unused_gradients(program: Program) -> None:
    """Of a parameter that this call does not update, since the window's last call may."""
    gradients, used = final_gradients(program), ir.ancestors(program.output, *program.writes)
    updated = {ir.notes(node).parameter for node in gradients & used}
    unused = {node: ir.notes(node) for node in sorted(gradients - used)}
    # The step throws away the gradients of these backward passes.
    cleared = {each.backward_pass for each in unused.values() if each.parameter in updated}
    for node, each in unused.items():
        if each.accumulates and each.backward_pass not in cleared:
            program.add_output(node, ir.Output("held", "unused"))


def split_for_accumulation(program: Program, steps: int, accumulates: bool) -> None:
    gradients = windowed_gradients(program)
    require_a_split(program, gradients)
    program.sums = describe_sums(program, gradients)
    if gradients:
        program.only_accumulates = accumulates
        if accumulates:
            _accumulate(program, gradients)
        else:
            _update(program, gradients, steps)
        _average_loss(program)
    _settle_partial_writes(program, lambda _: True)


def _update(program: Program, gradients: dict[fx.Node, str], steps: int) -> None:
    _update_from_mean_loss(program, gradients, is_call=True)
    for gradient, name in gradients.items():
        total = _sum_input(program, gradient, name)
        with program.after(gradient):
            summed = program.emit(aten.add.Tensor, gradient, total)
            mean = program.emit(aten.div.Tensor, summed, steps)
        _take_mean(program, gradient, total, mean)


def _take_mean(program: Program, gradient: fx.Node, total: fx.Node, mean: fx.Node) -> None:
    """The step goes on from the mean, and the sum starts again."""
    gradient.replace_all_uses_with(
        mean, lambda user: user > mean and user.target is not ir.finite_check
    )
    with program.after(mean):
        program.write(total, program.emit(aten.zeros_like.default, total))


def _after(program: Program, gradients: dict[fx.Node, str]) -> set[fx.Node]:
    """What depends on a gradient, or on the work of an optimizer."""
    starts = {*gradients, *(node for node in program.nodes if ir.notes(node).in_optimizer)}
    return ir.descendants(program.graph, starts, stop=lambda n: n.target is ir.finite_check)


def _accumulate(program: Program, gradients: dict[fx.Node, str]) -> None:
    _settle_partial_writes(program, lambda proposal: not ir.notes(proposal).in_update)
    of_update = {node for node in program.nodes if ir.notes(node).in_update}
    # What the step computes later sees the old weights. An average that is taken before the
    # forward pass is seen there, as the window's last call will leave it.
    written = {write.args[1] for write in program.writes}
    _hide({p for p in of_update & _after(program, gradients) if p in written or _is_weight(p)})
    after = _after(program, gradients) | of_update
    for write in program.writes:
        target, proposal = write.all_input_nodes
        if proposal in after and _old_value(proposal):
            program.graph.erase_node(write)
        elif proposal in after:  # a .grad that the step zeroes
            with program.epilogue():
                zeros = program.emit(aten.zeros_like.default, target)
                zero = program.scalar(0, ir.val(target).dtype, ir.val(target).device)
                write.update_arg(1, program.emit(ir.propose, zeros, zero))
    for index, node in enumerate(program.outputs):
        if node in after:
            program.leave_out(index)
            if ir.notes(node).state:
                _blank(program, index)
    _waive_branches(program, after.__contains__)  # they are not reached in this call
    for node in program.find(ir.average):  # the ranks exchange gradients at the window's end
        program.bypass(node)
    for gradient, name in gradients.items():
        total = _sum_input(program, gradient, name)
        with program.after(gradient):
            added = program.emit(aten.add.Tensor, total, gradient)
        program.write(total, added)
    program.remove_dead_code()


def keep_update_alone(program: Program, outputs: frozenset[int]) -> None:
    """`outputs` are those that the Python side of the update reads."""
    gradients, emit = windowed_gradients(program), program.emit
    _update_from_mean_loss(program, gradients, is_call=False)
    _settle_partial_writes(program, lambda proposal: ir.notes(proposal).in_update)
    of_calls = {p for p in program.find(ir.propose) if not ir.notes(p).has_update}
    _hide(of_calls)  # the window's calls have made these already
    after, moved = _after(program, gradients), _moved_on(program, of_calls)
    _waive_branches(program, lambda node: node in moved and node not in after)
    for write in program.writes:
        if write.args[1] in of_calls:
            program.graph.erase_node(write)
    masters = {i for i, master in program.signature.masters.items() if master.number in outputs}
    for index in set(range(len(program.outputs))) - outputs - masters:
        program.leave_out(index)
        _blank(program, index)
    calls = program.state_input("loss_count", torch.float32)
    for gradient, name in gradients.items():
        total = _sum_input(program, gradient, name)
        with program.after(gradient):
            mean = emit(aten.div.Tensor, total, program.convert(calls, device=ir.val(total).device))
        _take_mean(program, gradient, total, mean)
    _check_nothing(program)
    _average_loss(program, is_call=False)
    needed = ir.ancestors(program.output, *program.writes)
    for node in reversed(program.nodes):  # random draws and collectives too
        if node not in needed and node.op != "placeholder":
            program.graph.erase_node(node)


def _moved_on(program: Program, of_calls: set[fx.Node]) -> set[fx.Node]:
    """What depends on the batch, or on state that the last call has changed."""
    starts = {node for node in program.nodes if ir.is_random(node) or ir.is_heavy(node)}
    starts.update(node for node in program.inputs if ir.notes(node).role == "argument")
    return ir.descendants(program.graph, starts.union(filter(None, map(_old_value, of_calls))))


def _check_nothing(program: Program) -> None:
    """The calls have checked their gradients, and `decide_skip` will add what they found."""
    if program.finite is not None:
        with program.before(program.finite):
            program.finite = program.scalar(True, torch.bool, program.device)
            program.first_cause = program.scalar(-1, torch.int64, program.device)
        program.fits = program.overflowed = None


def _settle_partial_writes(program: Program, is_made: Callable[[fx.Node], bool]) -> None:
    for proposal in program.find(ir.propose):
        if ir.notes(proposal).partial:
            chosen = proposal.all_input_nodes[0 if is_made(proposal) else -1]
            proposal.replace_all_uses_with(chosen)
            program.graph.erase_node(proposal)


def _old_value(proposal: fx.Node) -> fx.Node | None:
    """What its tensor held when the call began, if it falls back to that."""
    old = proposal.all_input_nodes[-1]
    is_kept = proposal.target is ir.propose and (old.op == "placeholder" or ir.notes(old).widens)
    return old if is_kept else None


def _is_weight(proposal: fx.Node) -> bool:
    return bool(_old_value(proposal)) and ir.notes(ir.stored_in(proposal)).role == "parameter"


def _hide(proposals: set[fx.Node]) -> None:
    """Whatever reads one of these tensors gets its old value."""
    for proposal in sorted(proposals):
        if old := _old_value(proposal):
            new = proposal.all_input_nodes[0]
            new.replace_all_uses_with(old, lambda user: user not in proposals)


def _blank(program: Program, index: int) -> None:
    with program.epilogue():
        program.set_output(index, program.scalar(False, torch.bool, program.device))


def _waive_branches(program: Program, is_waived: Callable[[fx.Node], bool]) -> None:
    with program.epilogue():
        for index, (node, output) in enumerate(program.all_outputs):
            if output.role == "branch" and is_waived(node):
                program.set_output(
                    index, program.scalar(output.number, torch.int64, program.device)
                )


def _loss_sums(program: Program, loss: fx.Node | None) -> tuple[fx.Node, fx.Node]:
    """The window's total and its count of calls, with this loss if one is given."""
    total, calls = (program.state_input(n, torch.float32) for n in ("loss_sum", "loss_count"))
    if loss is None:
        return total, calls
    loss = program.convert(loss, dtype=torch.float32, device=program.device)
    return program.emit(aten.add.Tensor, total, loss), program.emit(aten.add.Tensor, calls, 1)


def _update_from_mean_loss(program: Program, gradients: dict[fx.Node, str], is_call: bool) -> None:
    """As a Polyak step size does. What else is made from the loss goes on with this call's."""
    if (root := loss_root(program)) is None:
        return
    update, like = update_from(program, gradients), ir.val(root)
    # What a call stores outside the optimizer, such as a running loss, is made from its own.
    own = {each.all_input_nodes[0] for each in program.find(ir.propose)} - update
    ends = {*gradients, *(node for node in own if not ir.notes(node).in_optimizer)}
    read = ir.ancestors(*update, stop=lambda node: node in ends or node is root) - ends
    if root not in read:
        return
    with program.after(root):
        loss = program.emit(aten.sum.default, root) if is_call else None
        mean = program.emit(aten.div.Tensor, *_loss_sums(program, loss))
        mean = program.convert(mean, dtype=like.dtype, device=like.device)
        means = {root: program.emit(aten.reshape.default, mean, list(like.shape))}
    for node in sorted(read):
        if not (operands := means.keys() & node.all_input_nodes):
            continue
        if node not in update and not ir.notes(node).in_optimizer:
            with program.graph.inserting_after(node):
                means[node] = program.graph.node_copy(node)
        for operand in operands:
            means.get(node, node).replace_input_with(operand, means[operand])


def _average_loss(program: Program, is_call: bool = True) -> None:
    if program.loss is None:
        return
    emit = program.emit
    with program.epilogue():
        sums = _loss_sums(program, program.loss if is_call else None)
        program.loss = emit(aten.div.Tensor, *sums)
        kept = [s if program.only_accumulates else emit(aten.zeros_like.default, s) for s in sums]
    for before, after in zip(_loss_sums(program, None), kept, strict=True):
        program.write(before, after)
