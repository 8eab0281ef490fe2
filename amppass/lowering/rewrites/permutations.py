"""Hides each random permutation from Inductor's patterns.

In torch 2.11 and 2.13, the pattern for `x[randperm(len(x))[:n]]` also matches without the slice, as
in mixup, and then raises.
"""

from __future__ import annotations

from amppass import _torch
from amppass.ir import Program, aten


def store_permutations(program: Program) -> None:
    for node in program.find(aten.randperm.default):
        with program.after(node):
            program.replace_uses(node, _torch.materialized, node)
