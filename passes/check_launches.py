"""Keeps a user's Triton kernel from running behind a wrong guess about a branch.

The branch may be all that keeps the kernel within its memory, as when it checks the labels. The
host reads the answers in front of the launch, as it does in plain PyTorch. A call that leaves a
launch out is repeated, since `check_branches` tests the same answers.

    triton_launch(..., None)      ->      triton_launch(..., all(seen == assumed))
"""

from __future__ import annotations

import itertools

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.passes.analysis.own_branches import own_branches

_CONDITION = 5


def check_launches(program: Program) -> None:
    launches = sorted(program.find(ir.triton_launch))
    own, emit = own_branches(program) if launches else [], program.emit
    checked, holds, on_host = 0, list[fx.Node](), None
    for launch in launches:
        # A later branch does not count, since the answers in front of it must stay true.
        earlier = [*itertools.takewhile(lambda x, end=launch: x[0] < end, program.assumptions)]  # type: ignore[misc]
        new = [(i, *each) for i, each in enumerate(earlier) if i >= checked and i not in own]
        with program.before(launch):
            for index, node, assumed in new:
                same = emit(aten.eq.Scalar, program.convert(node, device=program.device), assumed)
                waived = emit(aten.gt.Scalar, program.state_input("trusted", torch.int64), index)
                holds.append(emit(aten.logical_or.default, same, waived))
            if new:
                holds = [emit(aten.all.default, emit(aten.stack.default, holds))]
                on_host = program.convert(holds[0], device=torch.device("cpu"))
        checked = len(earlier)
        launch.update_arg(_CONDITION, on_host)
