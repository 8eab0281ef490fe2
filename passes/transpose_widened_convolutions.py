"""Lets a widened convolution with a fixed filter let go of its input.

`convolution_backward` takes the input even if it is asked for the input's gradient alone, and so
keeps an fp32 image alive until the backward pass. A transposed convolution does without it.

Left alone: ops that a repair has not widened, and those with a stride.

    convolution_backward(g, x, w, only for x)[0]      ->      convolution(g, w, transposed)
"""

from __future__ import annotations

from typing import Any

from amppass import ir
from amppass.ir import Program, aten


def transpose_widened_convolutions(program: Program) -> None:
    for node in program.find(aten.convolution_backward.default):
        given: Any = node.args
        gradient, _, weight, _, stride, padding, dilation, transposed, _, groups, wanted = given
        is_plain = not (transposed or any(wanted[1:]) or ir.notes(node).narrowed)
        if is_plain and set(stride) == {1} and ir.notes(node).is_repaired:
            settings = stride, padding, dilation, True, [0] * len(stride), groups
            with program.before(node):
                new = program.emit(aten.convolution.default, gradient, weight, None, *settings)
                new.meta = node.meta | {"val": ir.val(new)}
                result = program.laid_out_like(new, ir.val(node)[0])
            for item in list(node.users):
                item.replace_all_uses_with(result)
