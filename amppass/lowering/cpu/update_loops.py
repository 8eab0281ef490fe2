"""Has parameters whose updates are alike share one compiled loop, on any device but CUDA.

A loop is a task that writes a parameter: unscale, clip, update, EMA and gate. Loops that differ in
their length alone become one call of a body over flat tensors, which Inductor compiles once.

1. A loop also takes the scalars that serve it alone, such as its step count and bias correction.
2. A result of a loop, such as a clipped `.grad`, overwrites the gradient that it is made from.
3. The check of a new weight goes with its loop, and fills its own place in the stack of all.
4. A loop over compact state or a short master always becomes a call, which takes it in slices.

    copy_(p, p - lr * g), copy_(q, q - lr * h)      ->      call(update, p, lr, g, q, h)
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.structure import calls_in
from amppass.lowering.cpu.update_drivers import CODE_DTYPES, ForEachParameter, InSlices, Run
from amppass.lowering.rewrites.conversions import CONVERSIONS
from amppass.lowering.rewrites.tasks import (
    Task,
    Work,
    all_dims,
    gather,
    groups_of,
    in_portions,
    memory_order,
)
from amppass.passes.analysis.costs import bytes_of

# Fewer equal loops than this compile about as fast in the main graph, and launch faster there.
MIN_SHARED = 8

_ELEMENTWISE = {*CONVERSIONS, ir.commit, ir.follow, aten.copy_.default, aten.copy.default}
_ELEMENTWISE |= {aten.clone.default, aten._to_copy.default, aten.zeros_like.default}
_ELEMENTWISE |= {ir.spread, ir.decode, ir.group_scales, ir.encode, ir.remainder, ir.dither}
_PASS_CODES_ON = (ir.encode, ir.remainder, ir.commit, aten.copy_.default)


class _Loop:
    def __init__(self, task: Task, scalars: list[fx.Node]) -> None:
        self.length, self.order = task.shape.numel(), task.order
        self.results, self.checks = task.stored, task.reductions
        self.replaced = [*task.nodes, *scalars]
        self.nodes = sorted([*task.borrowed, *self.replaced])
        read = dict.fromkeys(arg for node in self.nodes for arg in node.all_input_nodes)
        self.operands = [arg for arg in read if arg not in self.nodes]
        self.is_sliced = any(map(_code_dtype, self.nodes))
        # By result, the operand that it overwrites, if there is one to spare.
        self.donors: dict[fx.Node, fx.Node] = {}
        spare = [node for node in self.operands if _can_be_overwritten(node)]
        for result in self.results:
            if donor := next((n for n in spare if _kind(n) == _kind(result)), None):
                self.donors[result] = spare.pop(spare.index(donor))
        self.new_bytes = bytes_of([ir.val(n) for n in task.kept_gradients if n not in self.donors])

    def form(self) -> str:
        """Equal for loops that one body can serve."""
        every = [*self.operands, *self.nodes]
        kinds = list(map(_kind, every))
        homes = [(every.index(n), every.index(self.donors.get(n, n))) for n in self.results]
        return repr((kinds, list(calls_in(self.operands, self.nodes).values()), homes))


def _code_dtype(node: Any) -> torch.dtype | None:
    """If the op takes or gives codes, or a short master."""
    holder = {ir.decode: node.args[0], ir.follow: node.args[0], ir.encode: node, ir.remainder: node}
    dtype = ir.dtype_of(holder.get(node.target))
    return dtype if dtype in CODE_DTYPES else None


def _kind(node: fx.Node) -> tuple[object, ...]:
    value = ir.val(node)
    return value.dtype, value.device, value.ndim > 0, groups_of(node) is None


def _can_be_overwritten(node: fx.Node) -> bool:
    """Not if it may be a later part of some buffer, once Inductor has dropped the copies of that.

    Inductor would then fill the operand from the start of the buffer.
    """

    def is_alike(other: fx.Node) -> bool:
        is_same_dtype = ir.dtype_of(other) == ir.dtype_of(node)
        return is_same_dtype and symbols.known_equal(ir.val(other).numel(), ir.val(node).numel())

    if node.op == "placeholder" or not ir.val(node).ndim:
        return False
    sources = ir.ancestors(node, stop=lambda each: ir.is_heavy(each) or not is_alike(each))
    offsets = (ir.val(each).storage_offset() for each in filter(is_alike, sources))
    return all(symbols.known_equal(offset, 0) for offset in offsets)


def share_update_loops(program: Program) -> None:
    work = Work(program, lambda node: _is_stacked_check(node) or _is_elementwise(node, flat=True))
    tasks = [task for task in work.tasks if task.writes and task.shape.numel() > 1]
    work.lend_conversions(tasks)
    scalars, by_form = _own_scalars(program, tasks), collections.defaultdict(list)
    for loop in (_Loop(task, scalars[task]) for task in tasks):
        by_form[loop.form()].append(loop)
    groups = [x for x in by_form.values() if len(x) >= MIN_SHARED or x[0].is_sliced]
    if replaced := sorted(node for loops in groups for loop in loops for node in loop.replaced):
        gather(program, [replaced])
        with program.before(replaced[0], like=replaced[-1]):
            _Calls(program, groups).emit()
        for node in reversed(replaced):
            program.graph.erase_node(node)
        program.remove_dead_code()


def _is_elementwise(node: fx.Node, flat: bool) -> bool:
    """Whether a body can compute it: as a flat tensor, or else as a scalar."""
    if ir.dtype_of(node) in CODE_DTYPES and node.target not in _PASS_CODES_ON:
        return False
    is_constant = node.target is aten.full.default and not flat
    is_known = (
        ir.is_pointwise(node) or is_constant or node.target in _ELEMENTWISE
    ) and ir.dtype_of(node)
    if not is_known or ir.is_random(node) or bool(ir.val(node).ndim) != flat:
        return False
    return node.kwargs.get("memory_format") in (None, torch.preserve_format)


def _is_stacked_check(node: fx.Node) -> bool:
    return node.target is ir.update_check and [u.target for u in node.users] == [aten.stack.default]


def _is_scalar_work(node: fx.Node) -> bool:
    """Not on a view, which may show what an earlier loop has overwritten."""
    is_plain = all(ir.dtype_of(arg) and not ir.is_view(arg) for arg in node.all_input_nodes)
    return is_plain and _is_elementwise(node, flat=False)


def _own_scalars(program: Program, tasks: list[Task]) -> dict[Task, list[fx.Node]]:
    owners = {node: task for task in tasks for node in task.nodes}
    scalars: dict[Task, list[fx.Node]] = collections.defaultdict(list)

    def claim(nodes: set[fx.Node]) -> None:
        found = {owners.get(user) for node in nodes for user in node.users if user not in nodes}
        if len(found) == 1 and (task := found.pop()):
            fresh = [node for node in nodes if node.op != "placeholder" and node not in owners]
            owners.update(dict.fromkeys(fresh, task))
            scalars[task] += fresh

    def made_from(node: fx.Node) -> list[fx.Node]:
        target = node.all_input_nodes[:1] if ir.is_write(node) else []
        return [*target, *filter(_is_scalar_work, node.users)]

    # A step count goes with all that is computed from it, and with the write of its next value.
    for count in (write.all_input_nodes[0] for write in program.writes):
        if ir.notes(count).role == "optimizer" and not ir.val(count).ndim:
            claim(ir.reachable([count], made_from))
    for node in filter(_is_scalar_work, reversed(program.graph.nodes)):
        claim({node})
    return scalars


def _body_for(loop: _Loop) -> Program:
    """Its inputs are the operands of the loop, and then the places for its results and checks."""
    body, last = Program(), loop.nodes[-1]
    body.device = ir.val(last).device
    body.origin["stack_trace"] = body.output.meta["stack_trace"] = last.meta["stack_trace"]
    length = symbols.Symbols(body.shape_env).new(loop.length // (ir.GROUP if loop.is_sliced else 1))

    def flat_input(like: fx.Node) -> fx.Node:
        value = ir.val(like)
        shape = [length, ir.GROUP] if loop.is_sliced and not groups_of(like) else [length]
        dtype = InSlices.dtype_for(value.dtype) if loop.is_sliced else value.dtype
        return body.add_empty_input("operand", shape if value.ndim else [], dtype, value.device)

    inputs = {operand: flat_input(operand) for operand in loop.operands}
    twins, writes = dict(inputs), list(filter(ir.is_write, loop.nodes))
    for node in (node for node in loop.nodes if node not in writes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), twins.__getitem__)
        kwargs = {key: each for key, each in kwargs.items() if key != "order"}  # they are flat now
        kwargs |= {"in_fp32": dtype} if (dtype := _code_dtype(node)) else {}
        twins[node] = body.emit(node.target, *args, **kwargs)
        if any(user.target is ir.group_scales for user in node.users):  # two loops read it
            twins[node] = body.emit(_torch.materialized, twins[node])
    targets = [(inputs[w.all_input_nodes[0]], twins[w.all_input_nodes[-1]]) for w in writes]
    for node in (*loop.results, *loop.checks):
        home = inputs[loop.donors[node]] if node in loop.donors else flat_input(node)
        if loop.is_sliced and node in loop.checks:  # an earlier slice may have failed it
            twins[node] = body.emit(aten.maximum.default, twins[node], home)
        targets.append((home, twins[node]))
    for home, value in targets:
        body.write(home, value)
    for check in body.find(ir.update_check):
        _read_old_weight_apart(body, check)
    return body


def _read_old_weight_apart(body: Program, check: fx.Node) -> None:
    """Inductor would send the new weight through a buffer, if a reduction read the old one."""
    new, old = check.args
    with body.before(check):
        size = body.emit(_torch.materialized, body.emit(aten.abs.default, old))
    check.args = new, size


class _Calls:
    """Puts a call in the place of each group of equal loops."""

    def __init__(self, program: Program, groups: list[list[_Loop]]) -> None:
        self._program, self._groups = program, groups
        # By stack of checks: the zeros that the loops fill in.
        self._stacks: dict[fx.Node, fx.Node] = {}

    def emit(self) -> None:
        program = self._program
        for loops in self._groups:
            for portion in in_portions(loops, lambda loop: loop.new_bytes):
                self._call(portion)
        moved = {check for loops in self._groups for loop in loops for check in loop.checks}
        for stack, filled in self._stacks.items():
            with program.before(stack):
                for index, check in enumerate(stack.all_input_nodes):
                    if check not in moved:
                        filled = program.emit(aten.select_scatter.default, filled, check, 0, index)
            stack.replace_all_uses_with(filled)
            program.graph.erase_node(stack)

    def _call(self, loops: list[_Loop]) -> None:
        program, body = self._program, _body_for(max(loops, key=lambda loop: loop.length))
        targets = [body.inputs.index(write.all_input_nodes[0]) for write in body.writes]
        places: dict[fx.Node, int] = collections.defaultdict(lambda: len(places))
        runs, written, homes = [], set[int](), dict[tuple[fx.Node, _Loop], fx.Node]()
        for loop in loops:
            given = {node: self._flat(node, loop) for node in loop.operands}
            for node in (node for node in loop.results if node not in loop.donors):
                given[node] = program.make(aten.empty.memory_format, node, [ir.val(node).numel()])
            homes |= {(node, loop): given[loop.donors.get(node, node)] for node in loop.results}
            checks = [(places[stack], index) for stack, index in map(self._slot, loop.checks)]
            runs.append(Run(loop.length, [places[node] for node in given.values()], checks))
            inputs = [*runs[-1].places, *(place for place, _ in checks)]
            written.update(inputs[index] for index in targets)
        tensors = tuple(index for index in targets if index < len(runs[0].places))
        driver = InSlices(runs, tensors) if loops[0].is_sliced else ForEachParameter(runs)
        called = ir.Body(body, driver, written=frozenset(written))
        ir.add_call(program, "update", called, list(places))
        scales = {result for result, _ in homes if groups_of(result)}
        for (result, loop), home in homes.items():
            shaped = home if result in scales else self._unflattened(home, loop, ir.val(result))
            result.replace_all_uses_with(shaped)

    def _flat(self, node: fx.Node, loop: _Loop) -> fx.Node:
        """The graph spells the order out, since Inductor is free to choose another layout."""
        emit, value = self._program.emit, ir.val(node)
        order = [0] if groups_of(node) else loop.order
        if not value.ndim or (node.op == "placeholder" and memory_order(value) == order):
            return node
        ordered = self._program.permuted(node, all_dims(order, value.ndim))
        flat = emit(aten.reshape.default, ordered, [-1]) if value.ndim > 1 else ordered
        # Inductor leaves the copy out unless something else needs the old value.
        is_overwritten = node in loop.donors.values()
        return emit(aten.clone.default if is_overwritten else aten.contiguous.default, flat)

    def _unflattened(self, flat: fx.Node, loop: _Loop, like: Tensor) -> fx.Node:
        program, is_alike = self._program, memory_order(like) == loop.order
        dims = symbols.dim_order(like) if is_alike else all_dims(loop.order, like.ndim)
        if like.ndim > 1:
            flat = program.emit(aten.reshape.default, flat, [like.shape[dim] for dim in dims])
        shaped = program.permuted(flat, [*map(dims.index, range(like.ndim))])
        return program.laid_out_like(shaped, like)

    def _slot(self, check: fx.Node) -> tuple[fx.Node, int]:
        [stack] = check.users
        if stack not in self._stacks:
            self._stacks[stack] = self._program.make(aten.zeros.default, stack, ir.val(stack).shape)
        return self._stacks[stack], stack.all_input_nodes.index(check)
