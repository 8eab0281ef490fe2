"""The op that launches a multi-tensor kernel.

It carries the kernel's source, so a graph that comes from Inductor's cache needs nothing else. The
source is in JSON, because Inductor copies each argument into a comment of one line.
"""

from __future__ import annotations

import functools
import json
import types
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.lowering.cuda.kernel_source import WARPS, misalignment

_library = torch.library.Library("amppass", "FRAGMENT")
_library.define("multi_tensor(str source, int programs, Tensor[] reads, Tensor(a!)[] writes) -> ()")
multi_tensor = torch.ops.amppass.multi_tensor.default


@functools.cache
def _kernel(source: str) -> Any:
    return _torch.load_module(json.loads(source)).kernel


def _launch(source: str, programs: int, reads: list[Tensor], writes: list[Tensor]) -> None:
    _kernel(source)[programs,](*reads, *writes, num_warps=WARPS)


_library.impl("multi_tensor", _launch, "CUDA")
torch.library.register_fake(multi_tensor, lambda *_: None, lib=_library)


def compile_kernels(program: ir.Program) -> None:
    """Triton would compile each at its first launch, and a failure there would split the update."""
    for node in program.find(multi_tensor):
        given: Any = node.args
        source, _, reads, writes = given
        pointers = [
            types.SimpleNamespace(dtype=x.dtype, data_ptr=functools.partial(misalignment, x))
            for x in map(ir.val, (*reads, *writes))
        ]
        with torch.cuda.device(program.device):
            _kernel(source).run(*pointers, grid=(1,), warmup=True, num_warps=WARPS)
