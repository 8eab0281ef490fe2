"""Spells out a cross entropy and its derivative, so that a CPU goes through the logits less often.

Inductor would add up each row of a one-hot matrix, and need a second matrix for the gradient.

1. The loss and its derivative run on one column, which holds the log-probability of each label.
2. The gradient of a row is then its entry in that column, times the one-hot row less the softmax.
   One loop computes that, and can write it over the logits.

A loss with weights for its classes is left alone, and so is a `log_softmax` with other readers.

    nll(log_softmax(x), labels)      ->      nll(x[labels] - logsumexp(x), 0)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.ir import Program, aten
from amppass.ir.operands import arguments

_LOSS, _LOSS_BACKWARD = aten.nll_loss_forward.default, aten.nll_loss_backward.default
_SOFTMAX_BACKWARD = aten._log_softmax_backward_data.default
# With fewer classes there is too little to gain.
MIN_CLASSES = 256
# In the single column, the label of a row that does not count.
_IGNORED = -1


def spell_out_cross_entropy(program: Program) -> None:
    for softmax in program.find(aten._log_softmax.default):
        if _is_wide(softmax) and (readers := _readers_of(softmax)):
            loss, of_loss, of_softmax = readers
            with program.before(loss, like=softmax):
                program.origin["label"] = "cross_entropy"
                entropy = _CrossEntropy(program, softmax.all_input_nodes[0], loss)
                entropy.run_on_column(loss)
            with program.before(of_loss):
                entropy.run_on_column(of_loss)
            with program.before(of_softmax):
                program.origin["label"] = "cross_entropy_backward"
                of_softmax.replace_all_uses_with(entropy.gradient(of_loss))
    program.remove_dead_code()


def _is_wide(softmax: fx.Node) -> bool:
    logits = ir.val(softmax.args[0])
    if not logits.is_cpu or logits.dtype != torch.float32 or _torch.depends_on_data(logits):
        return False
    is_by_rows = logits.ndim == 2 and softmax.args[1] in (1, -1)
    return is_by_rows and type(logits.shape[1]) is int and logits.shape[1] >= MIN_CLASSES


def _readers_of(softmax: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """The loss, its derivative and that of the softmax, if these are all and belong together."""
    readers = {user.target: user for user in softmax.users}
    if len(softmax.users) != 3 or set(readers) != {_LOSS, _LOSS_BACKWARD, _SOFTMAX_BACKWARD}:
        return None
    loss, of_loss, of_softmax = readers[_LOSS], readers[_LOSS_BACKWARD], readers[_SOFTMAX_BACKWARD]
    is_chain = list(of_loss.users) == [of_softmax] and of_softmax.args[1] is softmax
    is_plain = all(arguments(node)["weight"] is None for node in (loss, of_loss))
    return (loss, of_loss, of_softmax) if is_chain and is_plain and loss < of_loss else None


class _CrossEntropy:
    """Every value but the logits and their gradient is a column, with one number for each row."""

    def __init__(self, program: Program, logits: fx.Node, loss: fx.Node) -> None:
        self._program, self._logits, emit = program, logits, program.emit
        given = arguments(loss)
        self._is_ignored = emit(aten.eq.Scalar, given["target"], given["ignore_index"])
        labels = emit(aten.masked_fill.Scalar, given["target"], self._is_ignored, 0)
        self._labels = emit(aten.unsqueeze.default, program.convert(labels, dtype=torch.int64), 1)
        self._largest = emit(aten.amax.default, logits, [1], True)
        self._total = emit(aten.sum.dim_IntList, self._exponentials(), [1], True)
        picked = emit(aten.gather.default, logits, 1, self._labels)
        shifted = emit(aten.sub.Tensor, picked, self._largest)
        self._column = self._stored(aten.sub.Tensor, shifted, emit(aten.log.default, self._total))

    def run_on_column(self, node: fx.Node) -> None:
        """For the loss, or for its derivative."""
        program = self._program
        ignored = program.convert(self._is_ignored, dtype=torch.int64)
        labels = program.emit(aten.mul.Tensor, ignored, _IGNORED)
        changes: dict[str, Any] = {"self": self._column, "target": labels, "ignore_index": _IGNORED}
        node.args, node.kwargs = tuple((arguments(node) | changes).values()), {}
        node.meta["val"] = program.evaluate(node.target, node.args, {})

    def gradient(self, of_column: fx.Node) -> fx.Node:
        emit, like = self._program.emit, ir.val(self._logits)
        missing = emit(aten.rsub.Scalar, emit(aten.exp.default, self._column), 1)
        # Inductor overwrites the logits only in a kernel of its own, after all their other readers.
        at_label = emit(_torch.copy_after, emit(aten.mul.Tensor, of_column, missing), self._column)
        share = self._stored(aten.div.Tensor, emit(aten.neg.default, of_column), self._total)
        elsewhere = emit(aten.mul.Tensor, self._exponentials(), share)
        # A vector holds as many int32 as floats.
        classes = emit(aten.arange.default, like.shape[1], dtype=torch.int32, device=like.device)
        labels = emit(_torch.materialized, self._program.convert(self._labels, dtype=torch.int32))
        return emit(aten.where.self, emit(aten.eq.Tensor, classes, labels), at_label, elsewhere)

    def _exponentials(self) -> fx.Node:
        """Anew for each reader, or Inductor would store them in a second matrix."""
        emit = self._program.emit
        return emit(aten.exp.default, emit(aten.sub.Tensor, self._logits, self._largest))

    def _stored(self, op: Any, *args: fx.Node) -> fx.Node:
        return self._program.emit(_torch.materialized, self._program.emit(op, *args))
