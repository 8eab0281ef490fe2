"""Turns the step's tensors into the matrices that a loop takes, and its results back.

A matrix has the rows of the logits. Rows that a slice has left out, as a shift of the
labels does, are computed all the same, from zeros, and are dropped on the way out.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program
from amppass.passes.analysis.logits import Frame
from amppass.passes.analysis.placements import (
    Placement,
    formula,
    reshape,
    row_count,
    rows_back,
    rows_first,
    width_of,
)
from amppass.passes.analysis.row_slices import Slice


def flattened(program: Program, node: fx.Node, placement: Placement) -> fx.Node:
    shape = [row_count(placement), width_of(ir.val(node).shape, placement)]
    return reshape(program, rows_first(program, node, placement), shape)


def as_matrix(program: Program, node: fx.Node, frame: Frame) -> fx.Node:
    return _spread(program, flattened(program, node, frame.placement), frame.slices)


def from_matrix(program: Program, matrix: fx.Node, frame: Frame, like: Tensor) -> fx.Node:
    for each in frame.slices:
        matrix = each.take(program, matrix)
    node = rows_back(program, matrix, frame.placement, list(map(formula, like.shape)))
    return program.laid_out_like(node, like)


def rows_taken(program: Program, slices: tuple[Slice, ...], device: torch.device) -> fx.Node:
    """Whether the slices keep each row."""
    return _spread(program, slices[-1].taken(program, device), slices[:-1])


def _spread(program: Program, node: Any, slices: tuple[Slice, ...]) -> fx.Node:
    for each in reversed(slices):
        node = each.spread(program, node)
    return node
