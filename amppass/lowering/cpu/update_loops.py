"""Takes the updates that many parameters have in common out of the graph, on any device but CUDA.

An update loop is all the elementwise work that ends in the writes of one parameter: unscale, clip,
update, EMA and gate, with that parameter's own scalars. Loops that differ in their length alone
share one small graph over flat tensors, so the update is compiled once for all parameters.

1. The tail of the graph is what is elementwise and leads to nothing but writes and outputs.
2. It falls into loops. A scalar that several of them use stays in the main graph.
3. The main graph returns what the loops need, and they run after it. A loop gets a copy of
   whatever someone else writes before it runs.
4. A result of a loop, such as a clipped `.grad`, overwrites the gradient that it is made from.
5. The check of a new weight goes with its loop, and fills its own place in the stack of all.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten
from amppass.ir.structure import calls_in
from amppass.lowering.rewrites.conversions import CONVERSIONS, convert_last
from amppass.lowering.rewrites.memory_order import memory_order

# Fewer equal loops than this compile about as fast in the main graph, and launch faster there.
MIN_SHARED = 8

_ELEMENTWISE = {*CONVERSIONS, ir.commit, ir.follow, aten.copy_.default, aten.copy.default}
_ELEMENTWISE |= {aten.clone.default, aten._to_copy.default, aten.zeros_like.default}


@dataclasses.dataclass
class LoopCall:
    """One loop. A place counts through the inputs and then the outputs of the main graph."""

    length: int
    operands: list[int]
    # The outputs of the step that it makes: the index, the place, the sizes and the strides.
    results: list[tuple[int, int, tuple[int, ...], tuple[int, ...]]]
    # For each of its checks: the place of their stack, and the index in that.
    checks: list[tuple[int, int]]


@dataclasses.dataclass
class Kernel:
    program: Program
    calls: list[LoopCall]


@dataclasses.dataclass(eq=False)
class _Loop:
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)
    results: list[fx.Node] = dataclasses.field(default_factory=list)

    @property
    def operands(self) -> list[fx.Node]:
        own = set(self.nodes)
        return list({arg: 0 for n in self.nodes for arg in n.all_input_nodes if arg not in own})

    @property
    def targets(self) -> list[Any]:
        return [node.args[0] for node in self.nodes if ir.is_write(node)]

    @property
    def length(self) -> int:
        return max(ir.val(node).numel() for node in self.nodes)

    @property
    def checks(self) -> list[fx.Node]:
        return [node for node in self.nodes if node.target is ir.update_check]

    def form(self) -> str:
        """Equal for loops that one kernel can serve."""
        operands = self.operands
        kinds = [(x.dtype, x.device, x.ndim > 0) for x in map(ir.val, (*operands, *self.nodes))]
        calls = list(calls_in(operands, self.nodes).values())
        return repr((kinds, calls, list(map(self.nodes.index, self.results))))


def split_off_update_loops(program: Program) -> list[Kernel]:
    """Leaves the main graph in `program`, with more outputs after those that it had."""
    tail = _find_tail(program)
    _move_conversions_into(program, tail)
    by_form = collections.defaultdict(list)
    for loop in _find_loops(program, tail):
        if loop.targets and loop.length > 1:
            by_form[loop.form()].append(loop)
    groups = [loops for loops in by_form.values() if len(loops) >= MIN_SHARED]
    handover = _Handover(program)
    kernels = [Kernel(_flat_program(group), list(map(handover.call, group))) for group in groups]
    handover.finish()
    return kernels


def _layout(value: Any) -> Any:
    """Equal for tensors whose elements lie in the same order. None unless that is a fixed block."""
    order = memory_order(value) if isinstance(value, Tensor) else None
    return None if order is None else (value.shape, order)


def _is_elementwise(node: fx.Node, layouts: dict[fx.Node, Any]) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_constant = node.target is aten.full.default and not node.args[0]
    if not (is_pointwise or is_constant or node.target in _ELEMENTWISE) or ir.is_random(node):
        return False
    for each in (node, *node.all_input_nodes):
        if each not in layouts:
            layouts[each] = _layout(ir.val(each))
        if layouts[each] is None or (ir.val(each).ndim and layouts[each] != layouts[node]):
            return False
    return node.kwargs.get("memory_format") in (None, torch.preserve_format)


def _is_stacked_check(node: fx.Node) -> bool:
    if node.target is not ir.update_check:
        return False
    new, old = (_layout(ir.val(arg)) for arg in node.args)
    is_stacked = all(user.target is aten.stack.default for user in node.users)
    return is_stacked and new is not None and new == old


def _find_tail(program: Program) -> set[fx.Node]:
    tail: set[fx.Node] = set()
    layouts: dict[fx.Node, Any] = {}
    for node in reversed(program.graph.nodes):
        may_be_returned = node.target is ir.commit and ir.val(node).ndim
        allowed = (user in tail or (may_be_returned and user.op == "output") for user in node.users)
        if _is_stacked_check(node) or (all(allowed) and _is_elementwise(node, layouts)):
            tail.add(node)
    return tail


def _move_conversions_into(program: Program, tail: set[fx.Node]) -> None:
    """Have the tail widen and unscale a gradient itself, so that no wide copy is stored."""
    convert_last(program, {arg for node in tail for arg in node.all_input_nodes} - tail)
    twins: dict[fx.Node, fx.Node] = {}

    def twin_of(node: Any) -> fx.Node:
        source = node.all_input_nodes[0] if node.target in CONVERSIONS else None
        if node in tail or not source or _layout(ir.val(source)) != _layout(ir.val(node)):
            return node
        if ir.val(source).element_size() > ir.val(node).element_size():
            return node
        if node not in twins:
            twins[node] = program.emit(node.target, twin_of(source), *node.args[1:])
        return twins[node]

    for node in sorted(tail):
        with program.before(node):
            node.args = fx.map_arg(node.args, twin_of)
    tail.update(twins.values())
    program.remove_dead_code()


def _find_loops(program: Program, tail: set[fx.Node]) -> list[_Loop]:
    leaders: dict[fx.Node, fx.Node] = {}

    def leader(node: fx.Node) -> fx.Node:
        while leaders[node] is not node:
            leaders[node] = node = leaders[leaders[node]]
        return node

    written = {write.args[0] for write in program.writes}
    # A step count, and what is computed from it, belongs to its parameter.
    counts = {node for node in program.inputs if ir.notes(node).role == "optimizer"} & written
    private = ir.descendants(program.graph, counts, stop=lambda node: node not in tail)
    for node in reversed(program.graph.nodes):
        if node not in tail and node not in written:
            continue
        is_check = node.target is ir.update_check
        users = [user for user in node.users if user.op != "output" and not is_check]
        owners = list({leader(user): 0 for user in users if user in leaders})
        is_whole = all(user in leaders for user in users)
        if ir.val(node).ndim or node in private:
            leaders |= {owner: owners[0] for owner in owners}
            owners = owners[:1]
        if node in tail and is_whole and len(owners) <= 1:
            leaders[node] = owners[0] if owners else node

    loops: dict[fx.Node, _Loop] = collections.defaultdict(_Loop)
    for node in filter(leaders.__contains__, program.graph.nodes):
        loops[leader(node)].nodes.append(node)
        loops[leader(node)].results += [node] * (program.output in node.users)
    # A scalar can tie together tensors of different lengths.
    return [s for s in loops.values() if len({ir.val(n).shape for n in s.nodes} - {()}) == 1]


def _flat_program(loops: list[_Loop]) -> Program:
    """Its inputs are the operands of a loop, and then the places for its results and checks."""
    flat, loop = Program(), max(loops, key=lambda loop: loop.length)
    flat.origin["stack_trace"] = flat.output.meta["stack_trace"] = loop.nodes[-1].meta[
        "stack_trace"
    ]
    length = symbols.Symbols(flat.shape_env).new(loop.length)

    def flat_input(like: fx.Node) -> fx.Node:
        value = ir.val(like)
        with flat.fake_mode:
            fake = torch.empty([length][: value.ndim], dtype=value.dtype, device=value.device)
        return flat.add_input(f"operand{len(flat.inputs)}", fake)

    twins = {operand: flat_input(operand) for operand in loop.operands}
    for node in loop.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), twins.__getitem__)
        twins[node] = flat.emit(node.target, *args, **kwargs)
    for result, donor in zip(loop.results, _donors(loop), strict=True):
        flat.write(twins[donor] if donor else flat_input(result), twins[result])
    for check in loop.checks:
        flat.write(flat_input(check), twins[check])
    flat.device = ir.val(loop.nodes[-1]).device
    return flat


def _donors(loop: _Loop) -> list[fx.Node | None]:
    """For each result, an operand that the loop does not write and that it could overwrite."""
    free = [node for node in loop.operands if ir.val(node).ndim and node not in loop.targets]
    donors = []
    for result in loop.results:
        donors.append(next((n for n in free if ir.dtype_of(n) == ir.dtype_of(result)), None))
        free = [node for node in free if node is not donors[-1]]
    return donors


class _Handover:
    """Has the main graph return what the loops need."""

    def __init__(self, program: Program) -> None:
        self._program, self._outputs = program, program.outputs
        self._inputs = {node: i for i, node in enumerate(program.inputs)}
        self._shared: dict[fx.Node, int] = {}
        self._moved: list[fx.Node] = []
        self._stacks: set[fx.Node] = set()
        # The memory that someone overwrites, and the memory that someone else needs.
        self._written = {write.args[0] for write in program.writes}
        self._taken = set(map(ir.base_of, self._outputs)) | set(self._inputs)

    def call(self, loop: _Loop) -> LoopCall:
        donors, targets = _donors(loop), loop.targets
        places = {
            node: self._private(node) if node in donors else self._stable(node, targets)
            for node in loop.operands
        }
        call = LoopCall(loop.length, list(places.values()), [], list(map(self._slot, loop.checks)))
        for result, donor in zip(loop.results, donors, strict=True):
            value = ir.val(result)
            if not donor:
                where = {"dtype": value.dtype, "device": value.device}
                with self._program.before(result):
                    home = self._program.emit(aten.empty.memory_format, [loop.length], **where)
                call.operands.append(self._hand_out(home))
            place = places[donor] if donor else call.operands[-1]
            for index in (i for i, node in enumerate(self._outputs) if node is result):
                call.results.append((index, place, tuple(value.shape), value.stride()))
                self._outputs[index] = self._outputs[place - len(self._inputs)]
        self._moved += loop.nodes
        return call

    def _slot(self, check: fx.Node) -> tuple[int, int]:
        [stack] = check.users
        self._stacks.add(stack)
        return len(self._inputs) + self._outputs.index(stack), stack.all_input_nodes.index(check)

    def _stable(self, node: fx.Node, targets: list[fx.Node]) -> int:
        is_overwritten = ir.base_of(node) in self._written
        if node in targets or (node in self._inputs and not is_overwritten):
            return self._inputs[node]
        if node not in self._shared:
            self._shared[node] = self._hand_out(node, copy=is_overwritten)
            self._taken.add(ir.base_of(node))
        return self._shared[node]

    def _private(self, node: fx.Node) -> int:
        base = ir.base_of(node)
        if base in self._taken:
            return self._hand_out(node, copy=True)
        self._taken.add(base)
        self._written.add(base)
        return self._hand_out(node)

    def _hand_out(self, node: fx.Node, copy: bool = False) -> int:
        """The graph flattens it, since Inductor is free to choose another layout."""
        emit, value = self._program.emit, ir.val(node)
        with self._program.after(node):
            node = emit(aten.clone.default, node) if copy else node
            if value.ndim > 1:
                ordered = emit(aten.permute.default, node, symbols.dim_order(value))
                node = emit(aten.reshape.default, ordered, [-1])
            node = emit(aten.contiguous.default, node)
        self._outputs.append(node)
        return len(self._inputs) + len(self._outputs) - 1

    def _leave_room(self, stack: fx.Node) -> None:
        """The main graph still makes the stack, and puts in the checks that stay with it."""
        program, value, moved = self._program, ir.val(stack), set(self._moved)
        with program.before(stack):
            made = program.emit(
                aten.zeros.default, value.shape, dtype=value.dtype, device=value.device
            )
            for index, check in enumerate(stack.all_input_nodes):
                if check not in moved:
                    made = program.emit(aten.select_scatter.default, made, check, 0, index)
        stack.replace_all_uses_with(made)
        program.graph.erase_node(stack)

    def finish(self) -> None:
        self._program.return_only(self._outputs)
        for stack in self._stacks:
            self._leave_room(stack)
        for node in sorted(self._moved, reverse=True):
            self._program.graph.erase_node(node)


def with_update_loops(
    main: _torch.Boxed, kernels: list[tuple[dict[int, _torch.Boxed], Kernel]], count: int
) -> _torch.Boxed:
    """Run the main graph, and then each kernel as compiled for each length.

    The first `count` outputs are the step's.
    """
    calls, results, view = [], [], _torch.reinterpret
    for runs, kernel in kernels:
        is_flat = [ir.val(node).ndim for node in kernel.program.inputs]
        for call in kernel.calls:
            operands = list(zip(call.operands, is_flat, strict=False))
            calls.append((runs[call.length], (call.length,), operands, call.checks))
            results += call.results

    def run_all(inputs: list[Any]) -> Sequence[Any]:
        outputs = list(main(inputs.copy()))
        values = inputs + outputs
        for run, shape, operands, checks in calls:
            given = [view(values[i], shape, (1,), 0) if flat else values[i] for i, flat in operands]
            run(given + [view(values[place], (), (), index) for place, index in checks])
        for index, place, size, strides in results:
            outputs[index] = view(values[place], size, strides, 0)
        return outputs[:count]

    return run_all if kernels else main
