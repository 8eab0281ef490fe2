"""Replaces the work that is the same for all parameters with a few launches.

Inductor would launch a kernel for each parameter: to cast it, to check its gradient and take the
norm, and to update it. `stages` picks this work, and `kernel_source` writes the kernels.

    copy_(p, p - lr * g), copy_(q, q - lr * h)      ->      multi_tensor(source, [lr, g, h], [p, q])
"""

from __future__ import annotations

import collections
import json
import math
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.lowering.cuda.kernel_source import PARTIALS, Job, TensorSlot, job_for, kernel_source
from amppass.lowering.cuda.launch import multi_tensor
from amppass.lowering.cuda.stages import MAX_POINTERS, find_stages
from amppass.lowering.rewrites.tasks import (
    Task,
    all_dims,
    gather,
    groups_of,
    in_portions,
    memory_order,
)
from amppass.passes.analysis.costs import bytes_of

# A block reads whole cache lines of a transposed matrix if one side is this short, as are the
# pixels of a convolution's weight. Inductor transposes any other.
MAX_SHORT_SIDE = 64
# Inductor orders each write to a weight after every result of the launch that has read the weight,
# at a cost that grows with the square of the number of such pairs.
MAX_WRITES, MAX_RESULTS = 192, 48


def launch_together(program: Program) -> None:
    stages = find_stages(program)
    gather(program, ([node for task in tasks for node in task.nodes] for tasks in stages))
    partials = _Partials(program, stages)
    for tasks in stages:
        _Stage(program, partials).replace(tasks)
    partials.replace_stacks()
    program.remove_dead_code()


class _Partials:
    """The matrices in which reductions leave their partial results, a row for each.

    Reductions that are stacked share one, so that one kernel of Inductor's gives the stack.
    """

    def __init__(self, program: Program, stages: list[list[Task]]) -> None:
        self._program = program
        left = {n: i for i, tasks in enumerate(stages) for task in tasks for n in task.reductions}
        groups: dict[Any, list[fx.Node]] = collections.defaultdict(list)
        for stack in program.find(aten.stack.default):
            parts: Any = stack.args[0]
            is_whole = len(left.keys() & set(parts)) == len(parts)
            if is_whole and len({part.target for part in parts}) == 1:
                groups[stack] = list(parts)
                left = {node: stage for node, stage in left.items() if node not in set(parts)}
        self._stacks = list(groups)
        for node, stage in left.items():
            groups[stage, node.target].append(node)
        self._rows = {n: (key, row) for key, nodes in groups.items() for row, n in enumerate(nodes)}
        self._heights = {key: len(nodes) for key, nodes in groups.items()}
        self._matrices: dict[Any, fx.Node] = {}
        self._totals: dict[Any, fx.Node] = {}

    def place(self, reduction: fx.Node) -> TensorSlot:
        key, row = self._rows[reduction]
        if key not in self._matrices:
            shape, where = [self._heights[key], PARTIALS], {"device": self._program.device}
            self._matrices[key] = self._program.emit(
                aten.empty.memory_format, shape, dtype=torch.float32, **where
            )
        self._totals.pop(key, None)
        return TensorSlot(self._matrices[key], offset=row * PARTIALS)

    def result(self, reduction: fx.Node) -> fx.Node:
        key, row = self._rows[reduction]
        if key not in self._totals:
            op = aten.sum.dim_IntList if reduction.target is aten.sum.default else aten.amax.default
            self._totals[key] = self._program.emit(op, self._matrices[key], [1])
        return self._program.emit(aten.select.int, self._totals[key], 0, row)

    def replace_stacks(self) -> None:
        for stack in self._stacks:
            stack.replace_all_uses_with(self._totals[stack])


class _Stage:
    def __init__(self, program: Program, partials: _Partials) -> None:
        self._program, self._partials = program, partials
        self._read: set[fx.Node] = set()
        self._written: set[fx.Node] = set()
        self._results: dict[fx.Node, fx.Node] = {}
        self._copies: dict[fx.Node, fx.Node] = {}
        self._scalars: dict[fx.Node, TensorSlot] = {}

    def replace(self, tasks: list[Task]) -> None:
        program, nodes = self._program, sorted(node for task in tasks for node in task.nodes)
        with program.before(nodes[0]):
            self._allocate_scalars([n for task in tasks if not task.shape for n in task.stored])
            most = MAX_WRITES if any(task.writes for task in tasks) else MAX_RESULTS
            for portion in in_portions(tasks, _new_bytes):
                for jobs in self._launches(portion, most):
                    self._launch(jobs)
            for old, new in self._results.items():
                is_block = memory_order(ir.val(old)) is not None
                old.replace_all_uses_with(
                    program.laid_out_like(new, ir.val(old)) if is_block else new
                )
            for reduction in (node for task in tasks for node in task.reductions):
                reduction.replace_all_uses_with(self._partials.result(reduction))
        for node in reversed(nodes):
            program.graph.erase_node(node)

    def _launches(self, tasks: list[Task], most_written: int) -> list[list[Job]]:
        launches: list[list[Job]] = [[]]
        pointers: set[fx.Node] = set()
        for job in map(self._job, tasks):
            joined = pointers.union(job.pointers)
            is_full = len(joined) > MAX_POINTERS or len(joined & self._written) > most_written
            if is_full and pointers:
                launches.append([])
                pointers = set()
            launches[-1].append(job)
            pointers.update(job.pointers)
        return launches

    def _job(self, task: Task) -> Job:
        order = task.order
        sources = {node: self._source(node, order) for node in task.operands}
        targets = {write: TensorSlot(write.all_input_nodes[0]) for write in task.writes}
        targets |= {node: self._target(node, order) for node in task.stored}
        targets |= {node: self._partials.place(node) for node in task.reductions}
        self._read.update(place.tensor for place in sources.values())
        self._written.update(place.tensor for place in targets.values())
        return job_for(task, sources, targets)

    def _source(self, node: fx.Node, order: list[int]) -> TensorSlot:
        value = ir.val(node)
        if node.target is aten.select.int and ir.val(node.args[0]).ndim == 1:
            vector, _, index = node.args  # one pointer then serves all its scalars
            if type(index) is int and index >= 0:
                return TensorSlot(self._packed(vector), offset=index)
        if not value.ndim:
            return TensorSlot(node)
        own, order = memory_order(value), [0] if groups_of(node) else order
        transposed = _transposition(value.shape, order, own)
        if node.op == "placeholder" and (own == order or transposed):
            return TensorSlot(node, transposed)
        # The graph spells the order out, since Inductor is free to choose another layout.
        dims = all_dims(own if own and transposed else order, value.ndim)
        return TensorSlot(self._packed(self._program.permuted(node, dims)), transposed)

    def _packed(self, node: Any) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = self._program.emit(aten.contiguous.default, node)
        return self._copies[node]

    def _allocate_scalars(self, scalars: list[fx.Node]) -> None:
        """Those of one dtype share a tensor, unless the step hands them out."""
        groups = collections.defaultdict(list)
        for node in scalars:
            is_handed_out = any(user.op == "output" or ir.is_view(user) for user in node.users)
            groups[node if is_handed_out else ir.dtype_of(node)].append(node)
        for nodes in groups.values():
            vector = self._program.make(aten.empty.memory_format, nodes[0], [len(nodes)])
            self._scalars |= {node: TensorSlot(vector, offset=i) for i, node in enumerate(nodes)}

    def _target(self, node: fx.Node, order: list[int]) -> TensorSlot:
        value, emit = ir.val(node), self._program.emit
        if place := self._scalars.get(node):
            self._results[node] = emit(aten.select.int, place.tensor, 0, place.offset)
            return place
        order = [0] if groups_of(node) else order
        op, layout = aten.empty_permuted.default, all_dims(order, value.ndim)
        if memory_order(value) == order:
            op, layout = aten.empty_strided.default, list(value.stride())
        self._results[node] = self._program.make(op, node, list(value.shape), layout)
        return TensorSlot(self._results[node])

    def _launch(self, jobs: list[Job]) -> None:
        tensors = list(dict.fromkeys(tensor for job in jobs for tensor in job.pointers))
        reads = [tensor for tensor in tensors if tensor not in self._written]
        writes = [tensor for tensor in tensors if tensor in self._written]
        arguments = {tensor: f"in_{index}" for index, tensor in enumerate(reads)}
        for index, tensor in enumerate(writes):
            arguments[tensor] = f"{'in_out' if tensor in self._read else 'out'}_{index}"
        source, programs = kernel_source(jobs, arguments), sum(job.programs for job in jobs)
        self._program.add(multi_tensor, (json.dumps(source), programs, reads, writes), {}, None)


def _new_bytes(task: Task) -> int:
    return bytes_of(list(map(ir.val, task.kept_gradients)))


def _transposition(
    shape: torch.Size, order: list[int], own: list[int] | None
) -> tuple[int, int] | None:
    """The sizes of two groups of dimensions, if swapping them turns `order` into `own`."""
    if own is None or own == order:
        return None
    start = next(i for i, (a, b) in enumerate(zip(order, own, strict=True)) if a != b)
    middle = order.index(own[start])
    rows, columns = order[start:middle], order[middle:]
    sizes = math.prod(shape[dim] for dim in rows), math.prod(shape[dim] for dim in columns)
    return sizes if own[start:] == columns + rows and min(sizes) <= MAX_SHORT_SIDE else None
