"""Chooses the tasks that multi-tensor kernels do, and those that can share a launch: a stage.

1. The tasks on one level are a stage.
2. A task that needs only inputs and stores little, such as a cast, runs at the start of the step.
3. Left to Inductor: stages of a few tasks, and work that it can fuse with the model's own.
"""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.lowering.cuda.expressions import is_expressible
from amppass.lowering.rewrites.tasks import REDUCTIONS, Task, Work, ordering_constraints

MIN_TASKS = 4
# A kernel takes 4 KB of arguments.
MAX_POINTERS = 448


def find_stages(program: Program) -> list[list[Task]]:
    """In the order in which they run."""
    work, by_level = Work(program, _can_do), collections.defaultdict(list)
    early, first = _known_at_the_start(program, work.batchable), len(work.levels)
    for task in filter(_is_worth_it, work.tasks):
        given = {arg for node in task.nodes for arg in node.all_input_nodes}.difference(task.nodes)
        starts = given <= early and _stores_little(task)
        by_level[first if starts else work.levels[task.nodes[0]]].append(task)
    by_level[first] = _merge_by_operand(by_level[first])
    stages = [by_level[level] for level in sorted(by_level, reverse=True)]
    for tasks in stages[1:-1]:  # Inductor fuses a few scalars with the reductions around them
        if sum(not task.shape for task in tasks) < MIN_TASKS:
            tasks[:] = [task for task in tasks if task.shape]
    stages = _join_reductions(program, [tasks for tasks in stages if len(tasks) >= MIN_TASKS])
    work.lend_conversions(itertools.chain(*stages))
    return stages


def _can_do(node: Any) -> bool:
    if node.target not in REDUCTIONS:
        return is_expressible(node)
    # A maximum starts from zero.
    is_maximum = node.target is aten.max.default and ir.packet(node.args[0]) is aten.abs
    is_wide = ir.dtype_of(node) == ir.dtype_of(node.args[0]) == torch.float32
    return is_wide and (is_maximum or node.target is aten.sum.default)


def _join_reductions(program: Program, stages: list[list[Task]]) -> list[list[Task]]:
    """Two stages of nothing but reductions become one, unless the second needs the first."""
    joined: list[list[Task]] = []
    for tasks in stages:
        pair = [*joined[-1], *tasks] if joined else []
        if pair and all(task.reductions and not (task.stored or task.writes) for task in pair):
            first, needs = (
                (n for task in joined[-1] for n in task.nodes),
                ordering_constraints(program),
            )
            later = ir.descendants(program.graph, first, reads=needs.__getitem__)
            if later.isdisjoint(node for task in tasks for node in task.nodes):
                joined[-1] = pair
                continue
        joined.append(tasks)
    return joined


def _known_at_the_start(program: Program, batchable: Any) -> set[fx.Node]:
    """The inputs, and the scalars that Inductor computes from scalar inputs."""
    scalars: set[fx.Node] = set()
    for node in program.nodes:
        is_plain = node not in batchable and not (ir.is_random(node) or ir.is_collective(node))
        is_scalar = getattr(ir.val(node), "ndim", None) == 0
        if is_plain and is_scalar and scalars.issuperset(node.all_input_nodes):
            scalars.add(node)
    return scalars | set(program.inputs)


def _stores_little(task: Task) -> bool:
    is_light = not task.shape or all(ir.dtype_of(n) in ir.HALF_DTYPES for n in task.stored)
    return is_light and not task.writes


def _merge_by_operand(tasks: list[Task]) -> list[Task]:
    """So that a weight is read once, for its cast and for its check."""
    nodes: dict[Any, list[fx.Node]] = collections.defaultdict(list)
    for task in tasks:
        nodes[(task.shape, frozenset(task.operands)) if task.shape else task] += task.nodes
    return [Task(sorted(each)) for each in nodes.values()]


def _is_worth_it(task: Task) -> bool:
    if 2 * len(task.operands) + len(task.stored) > MAX_POINTERS:
        return False
    if not task.shape or task.writes or task.reductions:
        return True
    users = [user for node in task.stored for user in node.users]
    if all(user.target is aten.cat.default for user in users):  # it is being padded
        return False
    reads_state = any(node.op == "placeholder" and ir.val(node).ndim for node in task.operands)
    return reads_state or any(user.op == "output" for user in users)
