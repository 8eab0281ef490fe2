"""Stores integers that have been padded or joined, such as the shifted labels of a language model.

Inductor's C++ spells out such a load again at each use. A label's check, its list of rows and its
loss use it dozens of times, which makes a kernel of thousands of lines.
"""

from __future__ import annotations

import torch

from amppass import _torch, ir
from amppass.ir import Program, aten


def store_padded_labels(program: Program) -> None:
    for node in (*program.find(aten.constant_pad_nd.default), *program.find(aten.cat.default)):
        if ir.val(node).is_cpu and ir.dtype_of(node) in (torch.int32, torch.int64):
            with program.after(node):
                program.replace_uses(node, _torch.materialized, node)
