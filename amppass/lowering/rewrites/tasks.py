"""Finds the work that is done for each parameter, so that a device can do it for many at once.

A task is a connected piece of elementwise work on tensors of one parameter's shape, such as its
update, or on scalars, such as its bias correction. It may end in reductions over all elements.

1. Each node gets a level, which counts the tasks that must come after it. So a node runs as late
   as it can, and the same work for all parameters comes to lie on one level. No task needs the
   result of another on its level.
2. The cast and the unscale of a gradient belong to every task that reads it, so that no wide copy
   is stored. So do a constant and the reading of a master.
3. A task writes an input in place, unless something else still needs the old value.
4. The scales of compact state count as having the shape of their codes.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from amppass import ir
from amppass.ir import Program, aten
from amppass.lowering.rewrites.conversions import CONVERSIONS, convert_last
from amppass.passes.analysis.gradient_flow import value_inputs

T = TypeVar("T")
# A scalar with more readers than this is shared, and would tie their tasks into one.
MAX_SCALAR_READERS = 8
# A kernel may index in 32 bits.
MAX_ELEMENTS = 2**30
PORTIONS, MIN_PORTION_BYTES = 16, 2**22
REDUCTIONS = (aten.sum.default, aten.max.default, ir.update_check)
# The roles of inputs that are not kept for a parameter.
_PASSING = ("argument", "constant", "control", "scales", None)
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
    def kept_gradients(self) -> list[fx.Node]:
        """The results that an update hands out beside its writes."""
        stored = self.stored if self.writes and self.shape else []
        return [node for node in stored if ir.dtype_of(node) in (torch.float32, *ir.HALF_DTYPES)]

    @property
    def order(self) -> list[int]:
        """The dimensions as the kernel goes through them, from the outermost in."""
        tensors = (*(write.args[0] for write in self.writes), *self.stored, *self.operands)
        orders = (memory_order(ir.val(x)) for x in tensors if ir.val(x).shape == self.shape)
        usual = [dim for dim, size in enumerate(self.shape) if size > 1]
        return next((order for order in orders if order is not None), usual)

    @property
    def grouping(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.target in (ir.spread, ir.group_scales)]

    @property
    def keeps_groups_together(self) -> bool:
        orders: Any = (node.kwargs.get("order", range(len(self.shape))) for node in self.grouping)
        return all([dim for dim in each if self.shape[dim] > 1] == self.order for each in orders)


def values_read(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes[-1:] if ir.is_write(node) else value_inputs(node)


def _shape_worked_on(node: fx.Node) -> torch.Size:
    return _shape_served(node.args[0] if node.target in REDUCTIONS else node)


def groups_of(node: Any) -> torch.Size | None:
    """If the node holds scales, the shape of their codes."""
    while node.target in (ir.commit, aten.copy_.default):
        node = node.args[1]
    return (
        ir.val(node.args[0]).shape if node.target is ir.group_scales else ir.notes(node).groups_of
    )


def _shape_served(node: Any) -> torch.Size:
    return groups_of(node) or ir.val(node).shape


def memory_order(value: Tensor) -> list[int] | None:
    """The dimensions longer than 1, outermost first. None unless the tensor is one fixed block."""
    if not all(type(n) is int for n in (*value.shape, *value.stride())):
        return None
    order = sorted((d for d, n in enumerate(value.shape) if n > 1), key=value.stride, reverse=True)
    block = 1
    for dim in reversed(order):
        if value.stride(dim) != block:
            return None
        block *= value.shape[dim]
    return order


def all_dims(order: list[int], count: int) -> list[int]:
    """An order that has the dimensions of length 1 too."""
    if order == sorted(order):
        return list(range(count))
    return [*(dim for dim in range(count) if dim not in order), *order]


def parameter_shapes(program: Program) -> set[torch.Size]:
    held = (node for node in program.inputs if ir.notes(node).role not in _PASSING)
    return {ir.val(node).shape for node in held if _is_plain(node, program.device)}


def is_parameter_shaped(node: Any, shapes: set[torch.Size]) -> bool:
    shape = getattr(ir.val(node), "shape", None)
    return shape is not None and all(type(n) is int for n in shape) and shape in shapes


def _is_plain(node: fx.Node, device: torch.device) -> bool:
    value = ir.val(node)
    if not isinstance(value, Tensor) or value.device != device:
        return False
    return all(type(n) is int for n in value.shape) and 0 < value.numel() <= MAX_ELEMENTS


def convert_parameters_last(program: Program) -> None:
    """So that a task can read a 16-bit gradient that has been transposed."""
    shapes = parameter_shapes(program)
    views = (node for node in program.nodes if ir.is_view(node))
    convert_last(program, [node for node in views if is_parameter_shaped(node, shapes)])


def ordering_constraints(program: Program) -> dict[fx.Node, list[fx.Node]]:
    """What each node must come after. Random draws keep their order, and so do collectives."""
    needs = {node: list(node.all_input_nodes) for node in program.nodes}
    for is_ordered in (ir.is_random, ir.is_collective):
        for earlier, later in itertools.pairwise(filter(is_ordered, needs)):
            needs[later].append(earlier)
    return needs


class Work:
    """The tasks of a graph. `can_do` says which nodes the device's kernels can take."""

    def __init__(self, program: Program, can_do: Callable[[fx.Node], bool]) -> None:
        # The nodes that may belong to a task, and the conversions that tasks may borrow.
        self.batchable: dict[fx.Node, None] = {}
        self._borrowable: set[fx.Node] = set()
        self._classify(program, can_do)
        self.levels = self._levels(program)
        tasks = self._connect()
        for task in tasks:
            self._drop_unsafe_writes(task)
        self.tasks = [task for task in tasks if task.nodes and task.keeps_groups_together]

    def lend_conversions(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            read = [arg for arg in task.operands if arg in self._borrowable]
            sources = ir.ancestors(*read, stop=lambda node: node not in self._borrowable)
            task.borrowed = sorted(sources & self._borrowable)

    def _classify(self, program: Program, can_do: Callable[[fx.Node], bool]) -> None:
        shapes = parameter_shapes(program) | {torch.Size()}
        for node in program.nodes:
            tensors = (node, *node.all_input_nodes)
            is_placed = ir.notes(node).recomputed or ir.notes(node).dequantizes
            if node.op != "call_function" or is_placed:
                continue
            if not all(_is_plain(each, program.device) for each in tensors):
                continue
            shape = _shape_worked_on(node)
            if node.target in REDUCTIONS:
                if shape and (shape in shapes or ir.notes(node).label) and can_do(node):
                    self.batchable[node] = None
                continue
            are_alike = all(_shape_served(each) in (shape, ()) for each in tensors)
            if not (shape in shapes and are_alike and can_do(node)):
                continue
            if self._is_borrowable(node):
                self._borrowable.add(node)
            elif shape or len(node.users) <= MAX_SCALAR_READERS:
                self.batchable[node] = None

    def _is_borrowable(self, node: Any) -> bool:
        if node.target in (aten.full.default, ir.follow):
            return True
        if not ir.val(node).ndim:  # such as the learning rate in fp32
            is_shared = node.target is aten._to_copy.default and len(node.users) > 1
            return is_shared and node.args[0].op == "placeholder"
        source = node.args[1] if node.target is aten.copy.default else node.args[0]
        return (
            node.target in _COPIES and source.op != "placeholder" and source not in self.batchable
        )

    def _can_share_task(self, node: fx.Node, user: fx.Node) -> bool:
        if node not in self.batchable or user not in self.batchable or node.target in REDUCTIONS:
            return False
        return _shape_served(node) == _shape_worked_on(user)

    def _levels(self, program: Program) -> dict[fx.Node, int]:
        """The writes are on level 0. On each level, Inductor's nodes run in front of the tasks."""

        def distance(node: fx.Node, user: fx.Node) -> int:
            return node in self.batchable and not self._can_share_task(node, user)

        needs, levels = ordering_constraints(program), dict.fromkeys(program.writes, 0)
        for user in reversed(needs):
            for node in needs[user] if user in levels else ():
                levels[node] = max(levels.get(node, 0), levels[user] + distance(node, user))
        for user in needs:  # what no write needs runs with the writes, or after them
            if user not in levels:
                levels[user] = min([0, *(levels[n] - distance(n, user) for n in needs[user])])
        return levels

    def _neighbours(self, node: fx.Node) -> list[fx.Node]:
        args = [arg for arg in node.all_input_nodes if self._can_share_task(arg, node)]
        users = [user for user in node.users if self._can_share_task(node, user)]
        # The readers of a gradient go together, and those of an input go with the write to it.
        gradients = [a for a in node.all_input_nodes if a in self._borrowable and ir.val(a).ndim]
        written = [a for a in node.all_input_nodes if _is_written_with(a, node)]
        readers = [u for arg in (*gradients, *written) for u in arg.users if u in self.batchable]
        readers = [user for user in readers if _shape_worked_on(user) == _shape_worked_on(node)]
        return [n for n in (*args, *users, *readers) if self.levels[n] == self.levels[node]]

    def _connect(self) -> list[Task]:
        tasks, seen = [], set[fx.Node]()
        for start in self.batchable:
            if start not in seen:
                tasks.append(Task(sorted(ir.reachable([start], self._neighbours))))
                seen.update(tasks[-1].nodes)
        return tasks

    def _drop_unsafe_writes(self, task: Task) -> None:
        """Inductor then does the write, after the task."""
        own, order = set(task.nodes), task.order

        def is_done_with(node: fx.Node) -> bool:
            is_read_in_place = node.op == "placeholder" or node.target is ir.follow
            return all(
                is_done_with(user)
                if ir.is_view(user) or user in self._borrowable
                else self.levels[user] >= (user in self.batchable)
                for user in node.users
                if user not in own or not is_read_in_place
            )

        for write in task.writes:
            target: Any = write.args[0]
            is_in_order = groups_of(target) or memory_order(ir.val(target)) == order
            if not (is_in_order and is_done_with(target)):
                task.nodes.remove(write)


def _is_written_with(arg: fx.Node, reader: fx.Node) -> bool:
    is_alike = arg.op == "placeholder" and _shape_served(arg) == _shape_worked_on(reader)
    return is_alike and any(ir.is_write(user) and user.args[0] is arg for user in arg.users)


def in_portions(work: Sequence[T], new_bytes: Callable[[T], int]) -> Iterator[list[T]]:
    """A launch holds its operands and its results at once. So large results come in several.

    The gradients that they are made from, such as those for `.grad`, are freed in between.
    """
    work = sorted(work, key=new_bytes, reverse=True)  # the last adds to the most that is held
    sizes = list(map(new_bytes, work))
    most, portion, total = max(MIN_PORTION_BYTES, sum(sizes) / PORTIONS), list[T](), 0
    for each, size in zip(work, sizes, strict=True):
        if portion and size and total + size > most:
            yield portion
            portion, total = [], 0
        portion.append(each)
        total += size
    yield portion


def gather(program: Program, stages: Iterable[list[fx.Node]]) -> None:
    """Reorder the graph, as little as can be, so that the nodes of each stage lie together."""
    needs = ordering_constraints(program)
    position = {node: index for index, node in enumerate(needs)}
    units = {index: [node] for node, index in position.items()}
    for nodes in map(sorted, stages):
        # A stage that writes waits for every reader, and any other runs as soon as it can.
        key = position[nodes[-1] if any(map(ir.is_write, nodes)) else nodes[0]]
        units[key] = nodes
        position |= dict.fromkeys(nodes, key)
    waits: dict[int, set[int]] = collections.defaultdict(set)
    followers = collections.defaultdict(set)
    for node, key in position.items():
        waits[key].update(position[need] for need in needs[node] if position[need] != key)
        for need in waits[key].intersection(map(position.get, needs[node])):
            followers[need].add(key)
    plain_writes = {position[w] for w in program.writes if len(units[position[w]]) == 1}

    def rank(key: int) -> tuple[bool, int]:
        return key in plain_writes or units[key][0] is program.output, key

    ready = sorted(rank(key) for key, earlier in waits.items() if not earlier)
    while ready:
        _, key = heapq.heappop(ready)
        for node in units[key]:
            if node is not program.output:
                program.output.prepend(node)
        for follower in followers[key]:
            waits[follower].remove(key)
            if not waits[follower]:
                heapq.heappush(ready, rank(follower))
    assert not any(waits.values()), "a stage needs its own result"
