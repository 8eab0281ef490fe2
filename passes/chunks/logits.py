"""Puts a loop over chunks in the place of a wide matmul, its softmax and their derivatives.

1. One loop gives the losses and both gradients, if each row's gradient follows from that row alone.
2. Otherwise, as when a loss is made from sums over each sequence, a second loop computes the logits
   again for the backward pass.
3. A chunk has as few rows as cost at most 2% of the step's time, by `costs`. But it must be
   small beside the whole logits or beside the step's other tensors, whatever that costs.
4. Left alone: logits that are small beside the step's other tensors, and those that anything needs
   whole. Under a budget that is hard to meet, neither their size nor the time counts.

    l = mm(h, w); loss = nll(l); dh = mm(g(l), w.T); dw = mm(h.T, g(l))
        ->      losses, dh, dw = call(chunked_loss, h, labels, w); loss = sum(losses)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import ir, symbols
from amppass.ir import Program, aten
from amppass.ir.operands import arguments, multiplicands
from amppass.passes.analysis.costs import bytes_of, seconds_of, speeds_on, total_seconds
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.analysis.logits import Exit, Region, logits_in, most_rows, region_of
from amppass.passes.analysis.row_ops import NLL, NLL_BACKWARD
from amppass.passes.chunks.body import BodyBuilder, MixesRows
from amppass.passes.chunks.frames import from_matrix
from amppass.passes.chunks.loop import InChunks

MAX_SLOWDOWN = 0.02
# Logits matter from this size on, if they are also this share of the inputs and the forward's
# matmul results.
MIN_BYTES, MIN_SHARE = 2**24, 0.05
MIN_ROWS = 128
# A chunk of logits is at most this share of them all, or of those other tensors if that is more.
MAX_SHARE = 1 / 8
_MEAN = 1


def chunk_logits(program: Program, at_any_cost: bool = False) -> None:
    for matmul, region in logits_in(program):
        if most_rows(matmul) > MIN_ROWS and (at_any_cost or _matters(program, matmul)):
            _Rewrite(program, matmul).run(region, at_any_cost)


def _held_bytes(program: Program) -> int:
    forward = (node for node in program.nodes if ir.notes(node).phase == "forward")
    held = *program.inputs, *filter(ir.is_heavy, forward)
    return sum(bytes_of(ir.val(node)) * ir.layers_behind(program, node) for node in held)


def _matters(program: Program, matmul: fx.Node) -> bool:
    value = ir.val(matmul)
    size = most_rows(matmul) * value.shape[1] * value.itemsize
    return size >= max(MIN_BYTES, MIN_SHARE * _held_bytes(program))


def _is_small(program: Program, matmul: fx.Node, rows: int) -> bool:
    value, whole = ir.val(matmul), bytes_of(ir.val(matmul))
    size = rows * value.shape[1] * value.itemsize
    allowance = 1 if value.is_cpu else 2  # a GPU pays for each launch
    return size <= MAX_SHARE * max(allowance * whole, _held_bytes(program) - whole)


def _step_seconds(program: Program, region: Region) -> float:
    """Its matmuls, and the work on the logits. On a GPU that is one or two fused kernels."""
    heavy = (node for node in program.nodes if ir.is_heavy(node) or ir.is_attention_kernel(node))
    softmax = (node for node in region.wide if not (ir.is_view(node) or ir.is_heavy(node)))
    matmuls, rest = total_seconds(program, heavy), total_seconds(program, softmax)
    return matmuls + rest / (1 if program.device.type == "cpu" else 4)


def _extra_seconds(matmul: Any, rows: int) -> float:
    """What chunks of so many rows add. Each reads the weight twice, and adds to its gradient."""
    value, weight = ir.val(matmul), ir.val(matmul.args[-1])
    speeds, size, itemsize = speeds_on(value.device), weight.numel(), weight.itemsize
    flops, total = 2 * rows * size, symbols.typical(value.shape[0])
    # A CPU packs the weight for each matmul, and adds in a kernel of its own.
    moved = [(flops, itemsize * size)] * 2 + [(flops, 8 * size), (0, value.is_cpu * 12 * size)]
    chunk = sum(speeds.seconds(count, itemsize, each) for count, each in moved) + 8 * speeds.launch
    count = total / rows - (type(value.shape[0]) is int)
    return count * (chunk - 3 * (speeds.seconds(flops, itemsize, 0) - speeds.launch))


class _Rewrite:
    def __init__(self, program: Program, matmul: fx.Node) -> None:
        self._program, self._matmul = program, matmul

    def run(self, region: Region, at_any_cost: bool) -> None:
        program, matmul, rows = self._program, self._matmul, MIN_ROWS
        spare = MAX_SLOWDOWN * _step_seconds(program, region)
        while not at_any_cost and rows < most_rows(matmul) and _extra_seconds(matmul, rows) > spare:
            if not _is_small(program, matmul, 2 * rows):
                break
            rows *= 2
        if rows >= most_rows(matmul):
            return
        may_repeat = at_any_cost or seconds_of(matmul, program.device) <= spare / 2
        self._take_reductions_out(region)
        while matmul.users and (rest := region_of(matmul)):
            if not self._insert_loop(rest, rows, may_repeat):
                break
            program.remove_dead_code()

    def _take_reductions_out(self, region: Region) -> None:
        """The derivative of a mean then needs the labels alone, and no longer the loss."""
        program = self._program
        for exit in region.exits:
            if exit.node.target in NLL and exit.source:
                _split_nll(program, exit.node)
        for node in region.wide:
            if node.target in NLL_BACKWARD and node.args[4]:
                _split_nll_backward(program, node)
        after = ir.descendants(program.graph, {self._matmul})
        for node in program.find(aten.ones_like.default):
            if node in after:
                with program.before(node):
                    ones = program.make(aten.ones.default, node, list(ir.val(node).shape))
                node.replace_all_uses_with(ones)
        program.remove_dead_code()

    def _insert_loop(self, region: Region, rows: int, may_repeat: bool) -> bool:
        """For the exits that can be computed where the first one is."""
        program, first = self._program, min(exit.node for exit in region.exits)
        dependent = ir.descendants(program.graph, region.wide, reads=value_inputs)
        # These cannot move in front of the first exit.
        fixed = {n for n in program.nodes if n > first and n not in region.wide and ir.is_pinned(n)}
        exits = {exit.node for exit in region.exits}
        waiting = ir.descendants(program.graph, fixed | exits) | region.wide.keys()
        body, found = BodyBuilder(program, dependent, region.least_width, rows), {}
        body.count_rows_by(multiplicands(self._matmul)[0])
        for exit in region.exits:
            try:
                outputs = body.outputs_for(exit)
            except MixesRows:
                return False
            if not (needs := body.needs(outputs)).isdisjoint(region.wide):
                return False
            if needs.isdisjoint(waiting):
                found[exit] = outputs
        if not found or (len(found) < len(region.exits) and not may_repeat):
            return False
        outputs = tuple(each for part in found.values() for each in part)
        late = ir.ancestors(*body.needs(outputs), stop=lambda node: node < first)
        for node in sorted(node for node in late if node > first):
            first.prepend(node)
        with program.before(first, like=self._matmul):
            self._call(body, found, rows)
        return True

    def _call(self, body: BodyBuilder, found: dict[Exit, tuple[fx.Node, ...]], rows: int) -> None:
        program = self._program
        split, shared = body.finish([each for part in found.values() for each in part])
        terms = tuple(len(part) * bool(exit.source) for exit, part in found.items())
        once = sum(seconds_of(node, program.device) for node in body.program.nodes[:-1])
        count = symbols.typical(ir.val(self._matmul).shape[0]) / rows
        seconds = count * once + _extra_seconds(self._matmul, rows)
        loop = ir.Body(body.program, InChunks(rows, len(split), terms), seconds)
        call = ir.add_call(program, "chunked_loss", loop, [*split, *shared])
        for index, (node, frame, source) in enumerate(found):
            result, like = program.item(call, index), ir.val(node)
            program.origin = {key: node.meta[key] for key in ir.ORIGIN_KEYS if key in node.meta}
            if node.target is ir.overflow_check:
                # On CUDA the checks are stacked in one launch, if each ends in such a sum.
                total = program.emit(
                    aten.sum.default, program.emit(aten.reshape.default, result, [1])
                )
                ir.notes(total).label = "overflow_check"
                node.replace_all_uses_with(total)
            elif source:
                total = program.emit(aten.reshape.default, result, list(like.shape))
                _use_unrounded(program, node, total)
            else:
                node.replace_all_uses_with(from_matrix(program, result, frame, like))


def _use_unrounded(program: Program, old: fx.Node, total: fx.Node) -> None:
    """A gradient that has been summed in fp32 is not rounded to 16 bits on its way."""
    for user in list(old.users):
        if user.target is ir.cast and user.args[1] == ir.dtype_of(total):
            user.replace_all_uses_with(total)
        elif ir.is_view(user) and user.all_input_nodes == [old] and ir.dtype_of(user):
            _use_unrounded(program, user, program.emit(user.target, total, *user.args[1:]))
        else:
            user.replace_input_with(old, program.convert(total, dtype=ir.dtype_of(old)))


def _split_nll(program: Program, node: fx.Node) -> None:
    emit, (scores, labels, weight, reduction, ignored) = program.emit, arguments(node).values()
    with program.before(node):
        losses = program.item(emit(node.target, scores, labels, weight, 0, ignored), 0)
        is_ignored = emit(aten.eq.Scalar, labels, ignored)
        if weight:
            classes = program.convert(
                emit(aten.masked_fill.Scalar, labels, is_ignored, 0), dtype=torch.int64
            )
            weights = emit(aten.index.Tensor, weight, [classes])
        else:
            weights = emit(aten.ones_like.default, labels, dtype=ir.dtype_of(scores))
        total = emit(aten.sum.default, emit(aten.masked_fill.Scalar, weights, is_ignored, 0))
        loss = emit(aten.sum.default, losses) if reduction else losses
        results = emit(aten.div.Tensor, loss, total) if reduction == _MEAN else loss, total
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]


def _split_nll_backward(program: Program, node: Any) -> None:
    gradient, _, labels, _, reduction, _, total = node.args
    with program.before(node):
        if reduction == _MEAN:
            gradient = program.emit(aten.div.Tensor, gradient, total)
        node.update_arg(0, program.emit(aten.expand.default, gradient, list(ir.val(labels).shape)))
    node.update_arg(4, 0)
