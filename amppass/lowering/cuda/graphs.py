"""What Inductor needs in order to replay a step as one CUDA graph.

The skip is a select and the scale's schedule is arithmetic, so the graph has no branch.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir
from amppass.ir import Program


def static_inputs(program: Program) -> list[int]:
    """The inputs that the graph uses where they lie. Any other is copied in on each call.

    They are likely to keep their address, and `addresses` deals with those that do not.
    """
    written = {write.args[0] for write in program.writes}

    def stays(node: fx.Node) -> bool:
        role = ir.notes(node).role
        if role == "buffer" and node not in written:
            return not ir.notes(node).trains  # or else the step replaces it
        return role in ("parameter", "constant") or (node in written and role != "argument")

    return [position for position, node in enumerate(program.inputs) if stays(node)]


@torch.library.custom_op(
    "amppass::grouped_mm_on_host", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _grouped_mm_on_host(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return ir.grouped_mm(a, b, offsets)


_grouped_mm_on_host.register_fake(lambda *args: ir.grouped_mm(*args))


def split_at_grouped_loops(program: Program) -> None:
    """A grouped matmul that waits for its offsets runs between two CUDA graphs."""
    for node in program.find(ir.grouped_mm):
        if ir.val(node).is_cuda and not _torch.has_grouped_kernel(ir.val(node)):
            with program.before(node):
                program.replace_uses(node, torch.ops.amppass.grouped_mm_on_host.default, *node.args)
            program.graph.erase_node(node)


def is_worth_a_call(piece: list[fx.Node], count: int) -> bool:
    """Inductor must see an op that cannot be recorded, to split the CUDA graph there."""
    tags = (tag for node in piece for tag in getattr(node.target, "tags", ()))
    on_host = (getattr(ir.val(node), "is_cpu", False) for node in piece)
    is_recordable = torch.Tag.cudagraph_unsafe not in tags and not any(on_host)
    return count > 1 and is_recordable and not any(map(ir.is_write, piece))


def with_own_outputs(run: _torch.Boxed, program: Program) -> _torch.Boxed:
    """The next replay overwrites the graph's outputs, so those that outlive the call are copied."""
    read_at_once = {ir.Output("report", name) for name in ("findings", "branches", "spoiled")}
    outputs = enumerate(program.signature.outputs)
    kept = [i for i, each in outputs if each not in read_at_once and not each.is_left_out]

    def run_and_copy(inputs: list[Any]) -> Sequence[Any]:
        outputs, alike = list(run(inputs)), collections.defaultdict(list)
        for index in kept:
            alike[outputs[index].dtype, outputs[index].device].append(index)
        for indices in alike.values():
            originals = [outputs[index] for index in indices]
            for index in indices:
                outputs[index] = torch.empty_like(outputs[index])
            _torch.copy_all([outputs[index] for index in indices], originals)
        return outputs

    return run_and_copy


def released_with_groups(run: _torch.Boxed, program: Program) -> _torch.Boxed:
    groups, device = {g for node in program.exchanges for g in ir.group_of(node)}, program.device

    def run_and_note(inputs: list[Any]) -> Sequence[Any]:
        outputs = run(inputs)
        _torch.release_last_graph_with(groups, device)
        return outputs

    return run_and_note if groups else run
