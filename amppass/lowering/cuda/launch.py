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
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import aten
from amppass.lowering.cuda.kernel_source import WARPS, misalignment

_library = torch.library.Library("amppass", "FRAGMENT")
_library.define("multi_tensor(str source, int programs, Tensor[] reads, Tensor(a!)[] writes) -> ()")
multi_tensor = torch.ops.amppass.multi_tensor.default
_REORDER = (aten.t.default, aten.transpose.int, aten.permute.default)
_RESHAPE = (aten.contiguous.default, aten.reshape.default, aten.view.default)


class _Kernel:
    """Triton's own launch looks at every tensor, at about 2 microseconds for each."""

    def __init__(self, source: str) -> None:
        self.function = _torch.load_module(json.loads(source)).kernel
        # By the device and the alignments. The source is for one set of dtypes.
        self.binaries: dict[tuple[int, bytes], Any] = {}

    def launch(self, programs: int, tensors: list[Tensor]) -> None:
        device, addresses = tensors[0].get_device(), list(map(Tensor.data_ptr, tensors))
        key = device, bytes([address % ir.ALIGNMENT for address in addresses])
        with torch.cuda.device(device):
            if binary := self.binaries.get(key):
                binary[programs, 1, 1](*addresses)
            else:
                self.binaries[key] = self.function[programs,](*tensors, num_warps=WARPS)


kernel_for = functools.cache(_Kernel)


def launch(source: str, programs: int, reads: list[Tensor], writes: list[Tensor]) -> None:
    kernel_for(source).launch(programs, [*reads, *writes])


_library.impl("multi_tensor", launch, "CUDA")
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
            kernel_for(source).function.run(*pointers, grid=(1,), warmup=True, num_warps=WARPS)


def launch_from_python(program: ir.Program) -> None:
    """For a graph that runs op by op, where the dispatcher and each view would cost time."""
    for node in program.find(multi_tensor):
        node.target, node.args = launch, fx.map_arg(node.args, _behind_views)
    for node in reversed(program.nodes):
        if node.target in (*_REORDER, *_RESHAPE) and not node.users:
            program.graph.erase_node(node)


def _behind_views(node: fx.Node) -> fx.Node:
    """A kernel takes only the address of a tensor."""
    while node.target in _REORDER or (
        node.target in _RESHAPE and symbols.is_contiguous(ir.val(node.args[0]))
    ):
        node = node.all_input_nodes[0]
    return node
