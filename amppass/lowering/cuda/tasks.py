"""Finds the work that a multi-tensor kernel can do for many parameters in one launch.

A task is a connected piece of elementwise work on tensors of one parameter's shape, such as its
update, or on scalars, such as its bias correction. It may end in sums over all elements. A stage
is a set of tasks of which none needs another's result.

1. Each node gets a level, which counts the stages that must come after it. So a node runs as late
   as it can, and the same work for all parameters comes to lie on one level.
2. The cast and the unscale of a gradient belong to every task that reads it, so that no wide copy
   is stored. So does a constant.
3. A task that needs only inputs and stores little, such as a cast, runs at the start of the step.
4. A task writes an input in place, unless something else still needs the old value.
5. Left to Inductor: stages of a few tasks, and work that it can fuse with the model's own.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from typing import Any

import torch
from torch import fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.lowering.cuda.expressions import is_expressible, values_read
from amppass.lowering.rewrites.conversions import CONVERSIONS
from amppass.lowering.rewrites.memory_order import memory_order

MIN_TASKS = 4
# A scalar with more readers than this is shared, and would tie their tasks into one.
MAX_SCALAR_READERS = 8
# A kernel indexes in 32 bits, and takes 4 KB of arguments.
MAX_ELEMENTS, MAX_POINTERS = 2**30, 448
REDUCTIONS = (aten.sum.default, aten.max.default)
# The roles of inputs that are not kept for a parameter.
_PASSING = ("argument", "constant", "control", None)
_COPIES = (*CONVERSIONS, aten.clone.default, aten.copy.default)


@dataclasses.dataclass(eq=False)
class Task:
    # In the order of the graph. `borrowed` are the conversions that it repeats.
    nodes: list[fx.Node]
    borrowed: list[fx.Node] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> torch.Size:
        return _shape_worked_on(self.nodes[0])

    @property
    def operands(self) -> list[fx.Node]:
        own = dict.fromkeys((*self.borrowed, *self.nodes))
        return list({arg: 0 for node in own for arg in values_read(node) if arg not in own})

    @property
    def writes(self) -> list[fx.Node]:
        return list(filter(ir.is_write, self.nodes))

    @property
    def reductions(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.target in REDUCTIONS]

    @property
    def stored(self) -> list[fx.Node]:
        """The results that need a tensor of their own."""
        own = set(self.nodes)
        needed = (node for node in self.nodes if not own.issuperset(node.users))
        return [node for node in needed if node.target not in REDUCTIONS]

    @property
    def order(self) -> list[int]:
        """The dimensions as the kernel goes through them, from the outermost in."""
        tensors = (*(write.args[0] for write in self.writes), *self.stored, *self.operands)
        orders = (memory_order(ir.val(x)) for x in tensors if ir.val(x).shape == self.shape)
        usual = [dim for dim, size in enumerate(self.shape) if size > 1]
        return next((order for order in orders if order is not None), usual)


def _shape_worked_on(node: fx.Node) -> torch.Size:
    return ir.val(node.args[0] if node.target in REDUCTIONS else node).shape


def parameter_shapes(program: Program) -> set[torch.Size]:
    held = (node for node in program.inputs if ir.notes(node).role not in _PASSING)
    return {ir.val(node).shape for node in held if _is_plain(node, program.device)}


def is_parameter_shaped(node: Any, shapes: set[torch.Size]) -> bool:
    shape = getattr(ir.val(node), "shape", None)
    return shape is not None and all(type(n) is int for n in shape) and shape in shapes


def _is_plain(node: fx.Node, device: torch.device) -> bool:
    value = ir.val(node)
    if not isinstance(value, torch.Tensor) or value.device != device:
        return False
    return all(type(n) is int for n in value.shape) and 0 < value.numel() <= MAX_ELEMENTS


def ordering_constraints(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """What each node must come after. Random draws keep their order, and so do collectives."""
    needs = {node: list(node.all_input_nodes) for node in program.nodes}
    for is_ordered in (ir.is_random, ir.is_collective):
        for earlier, later in itertools.pairwise(filter(is_ordered, needs)):
            needs[later].append(earlier)
    return needs


def find_stages(program: Program) -> list[list[Task]]:
    """In the order in which they run."""
    batchable, borrowable = _classify(program)
    levels = _levels(program, batchable)
    tasks = _connect(batchable, borrowable, levels)
    for task in tasks:
        _drop_unsafe_writes(task, levels, batchable, borrowable)
    by_level, early = collections.defaultdict(list), _known_at_the_start(program, batchable)
    for task in filter(_is_worth_it, tasks):
        given = {arg for node in task.nodes for arg in node.all_input_nodes}.difference(task.nodes)
        starts = given <= early and _stores_little(task)
        by_level[len(levels) if starts else levels[task.nodes[0]]].append(task)
    by_level[len(levels)] = _merge_by_operand(by_level[len(levels)])
    stages = [by_level[level] for level in sorted(by_level, reverse=True)]
    for tasks in stages[1:-1]:  # Inductor fuses a few scalars with the reductions around them
        if sum(not task.shape for task in tasks) < MIN_TASKS:
            tasks[:] = [task for task in tasks if task.shape]
    stages = _join_reductions(program, [tasks for tasks in stages if len(tasks) >= MIN_TASKS])
    for task in itertools.chain(*stages):
        read = [arg for arg in task.operands if arg in borrowable]
        sources = ir.ancestors(*read, stop=lambda node: node not in borrowable)
        task.borrowed = sorted(sources & borrowable)
    return stages


def _join_reductions(program: Program, stages: list[list[Task]]) -> list[list[Task]]:
    """Two stages of nothing but reductions become one, unless the second needs the first."""
    joined: list[list[Task]] = []
    for tasks in stages:
        pair = [*joined[-1], *tasks] if joined else []
        if pair and all(task.reductions and not (task.stored or task.writes) for task in pair):
            earlier = {node for task in joined[-1] for node in task.nodes}
            for node, needs in ordering_constraints(program).items():
                earlier.update([] if earlier.isdisjoint(needs) else [node])
            if earlier.isdisjoint(node for task in tasks for node in task.nodes):
                joined[-1] = pair
                continue
        joined.append(tasks)
    return joined


def _classify(program: Program) -> tuple[dict[fx.Node, None], set[fx.Node]]:
    """The nodes that may belong to a task, and the conversions that tasks may borrow."""
    shapes = parameter_shapes(program) | {torch.Size()}
    batchable: dict[fx.Node, None] = {}
    borrowable: set[fx.Node] = set()
    for node in program.nodes:
        tensors = (node, *node.all_input_nodes)
        if node.op != "call_function" or ir.notes(node).recomputed:
            continue
        if not all(_is_plain(each, program.device) for each in tensors):
            continue
        if node.target in REDUCTIONS:
            is_known = ir.dtype_of(node) == ir.dtype_of(node.args[0]) == torch.float32
            # A maximum starts from zero.
            is_known &= ir.packet(node) is aten.sum or ir.packet(tensors[1]) is aten.abs
            shape = _shape_worked_on(node)
            if is_known and shape and (shape in shapes or ir.notes(node).label):
                batchable[node] = None
            continue
        shape = ir.val(node).shape
        if shape not in shapes or any(ir.val(each).shape not in (shape, ()) for each in tensors):
            continue
        if not is_expressible(node):
            continue
        if _is_borrowable(node, batchable):
            borrowable.add(node)
        elif shape or len(node.users) <= MAX_SCALAR_READERS:
            batchable[node] = None
    return batchable, borrowable


def _is_borrowable(node: Any, batchable: Any) -> bool:
    if node.target is aten.full.default:
        return True
    if not ir.val(node).ndim:  # such as the learning rate in fp32
        is_shared = node.target is aten._to_copy.default and len(node.users) > 1
        return is_shared and node.args[0].op == "placeholder"
    source = node.args[1] if node.target is aten.copy.default else node.args[0]
    return node.target in _COPIES and source.op != "placeholder" and source not in batchable


def _can_share_task(node: fx.Node, user: fx.Node, batchable: Any) -> bool:
    are_batchable = node in batchable and user in batchable and node.target not in REDUCTIONS
    return are_batchable and ir.val(node).shape == _shape_worked_on(user)


def _levels(program: Program, batchable: Any) -> dict[fx.Node, int]:
    """The writes are on level 0. On each level, Inductor's nodes run in front of the stage."""

    def distance(node: fx.Node, user: fx.Node) -> int:
        return node in batchable and not _can_share_task(node, user, batchable)

    needs, levels = ordering_constraints(program), dict.fromkeys(program.writes, 0)
    for user in reversed(needs):
        for node in needs[user] if user in levels else ():
            levels[node] = max(levels.get(node, 0), levels[user] + distance(node, user))
    for user in needs:  # what no write needs runs with the writes, or after them
        if user not in levels:
            levels[user] = min([0, *(levels[node] - distance(node, user) for node in needs[user])])
    return levels


def _connect(
    batchable: dict[fx.Node, None], borrowable: set[fx.Node], levels: dict[fx.Node, int]
) -> list[Task]:
    def neighbours(node: fx.Node) -> list[fx.Node]:
        args = [arg for arg in node.all_input_nodes if _can_share_task(arg, node, batchable)]
        users = [user for user in node.users if _can_share_task(node, user, batchable)]
        # The readers of a gradient go together, and those of an input go with the write to it.
        gradients = [a for a in node.all_input_nodes if a in borrowable and ir.val(a).ndim]
        written = [a for a in node.all_input_nodes if _is_written_with(a, node)]
        readers = [
            user for arg in (*gradients, *written) for user in arg.users if user in batchable
        ]
        readers = [user for user in readers if _shape_worked_on(user) == _shape_worked_on(node)]
        return [other for other in (*args, *users, *readers) if levels[other] == levels[node]]

    tasks, seen = [], set()
    for start in batchable:
        if start not in seen:
            seen.add(start)
            members = [start]
            for node in members:
                members += (fresh := [n for n in dict.fromkeys(neighbours(node)) if n not in seen])
                seen.update(fresh)
            tasks.append(Task(sorted(members)))
    return tasks


def _is_written_with(arg: fx.Node, reader: fx.Node) -> bool:
    is_alike = arg.op == "placeholder" and ir.val(arg).shape == _shape_worked_on(reader)
    return is_alike and any(ir.is_write(user) and user.args[0] is arg for user in arg.users)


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


def _drop_unsafe_writes(
    task: Task, levels: dict[fx.Node, int], batchable: Any, borrowable: Any
) -> None:
    """Inductor then does the write, after the stage."""
    own, order = set(task.nodes), task.order

    def is_done_with(node: fx.Node) -> bool:
        return all(
            is_done_with(user)
            if ir.is_view(user) or user in borrowable
            else levels[user] >= (user in batchable)
            for user in node.users
            if user not in own or node.op != "placeholder"
        )

    for write in task.writes:
        target: Any = write.args[0]
        if memory_order(ir.val(target)) != order or not is_done_with(target):
            task.nodes.remove(write)


def _is_worth_it(task: Task) -> bool:
    if not task.nodes or 2 * len(task.operands) + len(task.stored) > MAX_POINTERS:
        return False
    if not task.shape or task.writes or task.reductions:
        return True
    users = [user for node in task.stored for user in node.users]
    if all(user.target is aten.cat.default for user in users):  # it is being padded
        return False
    reads_state = any(node.op == "placeholder" and ir.val(node).ndim for node in task.operands)
    return reads_state or any(user.op == "output" for user in users)
