"""Rough times of ops. They only weigh one choice against another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.ir.flops import flops_of


class Speeds(NamedTuple):
    """FLOPs in fp32 and bytes for each second, the gain of 16 bits, and the seconds of a launch."""

    flops: float
    bytes: float
    gain: float
    launch: float

    def seconds(self, flops: float, itemsize: int, moved: float) -> float:
        """A kernel is bound by its arithmetic or by the bytes that it moves."""
        rate = self.flops * (1 if itemsize > 2 else 2 * self.gain / itemsize)
        return self.launch + max(flops / rate, moved / self.bytes)


# An H100, and two cores with AVX-512.
_GPU, _CPU = Speeds(5e13, 3e12, 12, 2e-6), Speeds(1e11, 2e10, 5, 2e-5)


def speeds_on(device: torch.device) -> Speeds:
    return _CPU if device.type == "cpu" else _GPU


def bytes_of(value: Any) -> int:
    """Of a fake tensor, or of several, in the traced call."""
    tensors = (x for x in _torch.pytree.tree_leaves(value) if isinstance(x, torch.Tensor))
    return sum(x.itemsize * math.prod(map(symbols.typical, x.shape)) for x in tensors)


def seconds_of(node: fx.Node, device: torch.device) -> float:
    """Any op but a matmul is taken to read as much as it writes."""
    flops = flops_of(node) or 0
    itemsize = ir.val(node.args[0]).itemsize if flops else 4
    return speeds_on(device).seconds(flops, itemsize, 2 * bytes_of(ir.val(node)))


def total_seconds(program: ir.Program, nodes: Iterable[fx.Node]) -> float:
    return sum(seconds_of(node, program.device) * ir.layers_behind(program, node) for node in nodes)
