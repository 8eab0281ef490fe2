"""Has a ReLU in front of max pooling take its signs from the pooled map.

Only a maximum gets a gradient, so its sign is the only one that counts, and the large map need not
be held for the backward pass.

    relu_backward(unpool(g), x)      ->      unpool(relu_backward(g, max_pool(x)))
"""

from __future__ import annotations

from typing import Any

from amppass import ir
from amppass.ir import Program, aten

_POOL = aten.max_pool2d_with_indices.default


def mask_before_unpooling(program: Program) -> None:
    for backward in program.find(aten.max_pool2d_with_indices_backward.default):
        _move_mask(program, backward)


def _move_mask(program: Program, backward: Any) -> None:
    (grad, image), pool = backward.args[:2], ir.op_behind(backward.args[-1])
    maxima = next((item for item in pool.users if item.args[1:] == (0,)), None)
    sign, *others = list(backward.users) or [backward]
    is_relus = sign.target is aten.threshold_backward.default and sign.args[:2] == (backward, image)
    if is_relus and not others and maxima and pool.target is _POOL and pool.args[0] is image:
        with program.before(backward):
            backward.update_arg(0, program.emit(sign.target, grad, maxima, sign.args[2]))
        program.bypass(sign)
