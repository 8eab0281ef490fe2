"""Takes what a matmul or a convolution adds to its product out of the op."""

from __future__ import annotations

from typing import Any

from torch import fx

from amppass.ir.nodes import packet, val
from amppass.ir.notes import notes
from amppass.ir.ops import aten
from amppass.ir.program import Program

WITHOUT_ADDEND = {
    aten.addmm: aten.mm.default,
    aten.baddbmm: aten.bmm.default,
    aten.addmv: aten.mv.default,
}


def split_off_addend(program: Program, node: Any) -> tuple[fx.Node, fx.Node]:
    """Returns the bare product, and the sum that takes the node's place."""
    emit = program.emit
    with program.before(node):
        if packet(node) is aten.convolution:
            image, weight, bias, *settings = node.args
            product = term = emit(node.target, image, weight, None, *settings)
            addend = emit(aten.reshape.default, bias, [-1, *[1] * (val(node).ndim - 2)])
        else:
            addend, *factors = node.args
            product = term = emit(WITHOUT_ADDEND[packet(node)], *factors)
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        term = term if alpha == 1 else emit(aten.mul.Tensor, term, alpha)
        total = emit(aten.add.Tensor, term, addend, alpha=beta) if beta else term
    whole, part = notes(node), notes(product)
    part.precision, part.site, part.scaled = whole.precision, whole.site, whole.scaled
    part.not_fp8 = whole.not_fp8
    program.hand_over(node, total)
    return product, total
