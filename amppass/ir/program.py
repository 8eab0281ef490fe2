"""The graph of a training step.

A `Program` is a pure FX graph that ends in `copy_` writes to its inputs. Every node has a fake
value in `meta["val"]`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from amppass import _torch, symbols
from amppass.ir.default_dtype import suited_dtype
from amppass.ir.fake_results import FakeResults
from amppass.ir.nodes import (
    acts,
    ancestors,
    copy_node,
    descendants_before,
    dtype_of,
    is_exchange,
    new_node,
    val,
)
from amppass.ir.notes import Role, notes
from amppass.ir.omission import Omission
from amppass.ir.ops import aten
from amppass.ir.signature import Input, Output, Signature, Summed

# The bytes that a GPU loads at a time, if their address is a multiple of this.
ALIGNMENT = 16
# What a node says of the user's code. An inserted node takes it over from the node it serves.
ORIGIN_KEYS = ("stack_trace", "nn_module_stack", "phase", "recomputed", "layer")
_RESULT = Output("result")


class _Held:
    """A node that one pass leaves for another. It is an output, so it is never dead code."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._role = Output("held", name)

    def __get__(self, program: Program, owner: type) -> fx.Node | None:
        return next((node for node, role in program.all_outputs if role == self._role), None)

    def __set__(self, program: Program, node: fx.Node | None) -> None:
        others = [(each, role) for each, role in program.all_outputs if role != self._role]
        program.all_outputs = [*others, (node, self._role)] if node else others


class Program:
    """A graph, and what its inputs and outputs are for."""

    # The mean of the first backward pass's root.
    loss = _Held()
    # The 0-d bool node that says every gradient is finite, once a pass has made it.
    finite = _Held()
    # In fp16: for each value that is watched, whether it is the one that overflowed. Then the 0-d
    # node that says that none did: after `decide_skip`, in any call of the window or on any rank.
    overflowed = _Held()
    fits = _Held()
    # The place among its `suspects` of the first that is not finite in this call, or -1.
    first_cause = _Held()
    # The 0-d bool node that says that no operand has failed its check.
    accepted = _Held()

    def __init__(self, fake_mode: _torch.FakeTensorMode | None = None) -> None:
        self.fake_mode = fake_mode or _torch.FakeTensorMode(
            allow_fallback_kernels=False, shape_env=ShapeEnv()
        )
        self.device = torch.device("cpu")
        self.constants: dict[str, Any] = {}
        # If an operand fails its check, the graph writes nothing, and the host looks at once.
        self.stops_on_offense = False
        # The same holds after an overflow that spoils only results.
        self.stops_on_overflow = False
        # The process groups that gradients are averaged over, by name, with their sizes.
        self.groups: dict[str, int] = {}
        # The names of the parameters whose gradients it averages for `process_group`.
        self.averaged: Sequence[str] = ()
        # Some of its tensors are the local parts of DTensors.
        self.is_sharded = False
        # By name, the sums of a window that it adds to.
        self.sums: Mapping[str, Summed] = {}
        # The call is not the last of its window.
        self.only_accumulates = False
        # The call leaves it to a later one to skip the update and to back off the scale.
        self.defers_skip = False
        # A training library sums gradients in `.grad`, until a call updates the weights.
        self.accumulates_in_grad = False
        # The parameters that an optimizer updates after the graph, each with its gradient's output.
        self.updated_outside: Mapping[str, int] = {}
        # The dtype that such a library's own mixed precision is set to.
        self.library_dtype: torch.dtype | None = None
        # Its writes are proposed, or wait for a flag. A graph that checks nothing gets no flag.
        self.has_gate = False
        # The stages that have added nodes to it.
        self.changed_by: tuple[str, ...] = ()
        # It has some if it is abridged. Then it is for the passes alone, and cannot run.
        self.omissions: tuple[Omission, ...] = ()
        self._roles: tuple[Output, ...] = ()
        self._results = FakeResults()
        graph = fx.Graph()
        graph.output(()).meta["val"] = None
        self.use_graph(graph)

    def use_graph(self, graph: fx.Graph) -> None:
        """It must have the inputs and the outputs of the graph that it replaces."""
        self.graph, self.output = graph, graph.output_node()
        self._cursor, self._last_input = self.output, max(self.inputs, default=None)
        self._sizes: dict[Any, fx.Node] = {}
        # The meta that the next nodes get.
        self.origin: dict[str, Any] = {}

    @property
    def default_dtype(self) -> torch.dtype:
        """What the matmuls run in unless the options say."""
        usual = self.library_dtype or torch.get_autocast_dtype(self.device.type)
        return suited_dtype(usual, self.device)

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def all_outputs(self) -> list[tuple[fx.Node, Output]]:
        nodes: Any = self.output.args[0]
        return list(zip(nodes, self._roles, strict=True))

    @all_outputs.setter
    def all_outputs(self, outputs: list[tuple[fx.Node, Output]]) -> None:
        outputs = sorted(outputs, key=lambda each: each[1].is_for_passes)
        self._roles = tuple(role for _, role in outputs)
        self.output.args = (tuple(node for node, _ in outputs),)

    @property
    def outputs(self) -> list[fx.Node]:
        """Without those that are there for the passes alone."""
        return [node for node, role in self.all_outputs if not role.is_for_passes]

    @property
    def signature(self) -> Signature:
        inputs = (Input(each.role or "number", each.source) for each in map(notes, self.inputs))
        placed = {
            each.source: each.placements for each in map(notes, self.inputs) if each.placements
        }
        return Signature(tuple(inputs), self._roles, tuple(placed.items()))

    @property
    def assumptions(self) -> tuple[tuple[fx.Node, int], ...]:
        """Integers that the step branched on, each with the value that the trace assumed."""
        return tuple((n, role.number) for n, role in self.all_outputs if role.role == "branch")

    def assume(self, node: fx.Node, value: int) -> None:
        self.all_outputs = [*self.all_outputs, (node, Output("branch", number=value))]

    @property
    def shape_env(self) -> ShapeEnv:
        assert self.fake_mode.shape_env
        return self.fake_mode.shape_env

    @property
    def has_changing_sizes(self) -> bool:
        """The `shape_env` cannot tell, since all graphs of a trace share it."""
        values = map(val, self.graph.nodes) if self.shape_env.var_to_range else ()
        shapes = (each.shape if isinstance(each, Tensor) else [each] for each in values)
        return any(isinstance(size, torch.SymInt) for shape in shapes for size in shape)

    @property
    def writes(self) -> list[fx.Node]:
        return self.find(aten.copy_.default)

    @property
    def stored_values(self) -> list[fx.Node]:
        """The new values of the user's state, whether it is written or assigned."""
        return [node for node in self.graph.nodes if notes(node).state]

    @property
    def exchanges(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if is_exchange(node)]

    def host_waits(self, has_retries: bool) -> bool:
        """Whether the host waits for each call anyway, and so can look at its findings at once."""
        return self.device.type == "cpu" or bool(self.assumptions) or has_retries

    def keep_own_buffers(self) -> None:
        """Drop the broadcast of buffers, for a graph that one rank runs alone."""
        for node in self.exchanges:
            if notes(node).syncs_buffers:
                self.bypass(node)

    def find(self, op: Any) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="call_function", target=op))

    @contextlib.contextmanager
    def before(self, node: fx.Node, like: fx.Node | None = None) -> Iterator[None]:
        """Insert in front of `node`, with the source line of `like`, by default its own."""
        saved = self._cursor, self.origin
        meta = (like or node).meta
        self._cursor, self.origin = node, {key: meta[key] for key in ORIGIN_KEYS if key in meta}
        try:
            yield
        finally:
            self._cursor, self.origin = saved

    def after(self, node: fx.Node) -> contextlib.AbstractContextManager[None]:
        last = self._last_input if node.op == "placeholder" and self._last_input else node
        return self.before(last.next, like=node)

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Ops compute shapes only. Many need their Python versions for symbolic ones."""
        is_symbolic = bool(self.shape_env.var_to_range)
        with (
            self.fake_mode,
            _torch.enable_python_dispatcher() if is_symbolic else contextlib.nullcontext(),
        ):
            yield

    def evaluate(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The fake result of an op on nodes. Equal calls share one, so it must not be changed."""

        def compute(fake_args: Any, fake_kwargs: Any) -> Any:
            with self.faking(), torch.no_grad(), self.shape_env.ignore_fresh_unbacked_symbols():
                return op(*fake_args, **fake_kwargs)

        return self._results.of(op, args, kwargs, compute)

    def kind_of_call(self, node: fx.Node) -> Any:
        """A key under which an analysis can keep what it has found for one layer."""
        return self._results.kind_of_call(node)

    def kind_of_value(self, node: fx.Node) -> Any:
        """Equal for values that any op takes alike."""
        return self._results.kind_of_value(node)

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.add(op, args, kwargs, self.evaluate(op, args, kwargs))

    def add(self, op: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        """Add a call whose fake result is known already."""
        name = _torch.op_name(op).lstrip("_") or None
        if self.shape_env.var_to_range:
            args, kwargs = fx.node.map_aggregate((args, kwargs), self.size_node)
        with self.graph.inserting_before(self._cursor):
            node = new_node(self.graph, "call_function", op, name, args, kwargs)
        node.meta.update(self.origin, val=value)
        return node

    def size_node(self, arg: Any) -> Any:
        """The node that computes a symbolic size. Anything else stays as it is."""
        return self._size(symbols.expression(arg)) if isinstance(arg, symbols.SYMBOLIC) else arg

    def _size(self, expr: Any) -> Any:
        """The node stands as early as it can."""
        if not expr.free_symbols:
            return bool(expr) if expr.is_Boolean else int(expr) if expr.is_integer else float(expr)
        if expr not in self._sizes or _torch.is_erased(self._sizes[expr]):
            self._sizes[expr] = (
                self._read_size(expr) if expr.is_Symbol else self._compute_size(expr)
            )
        return self._sizes[expr]

    def _read_size(self, symbol: Any) -> fx.Node:
        """From the first value with a size that is the symbol, or a multiple of it."""
        found: list[tuple[int, fx.Node, int, torch.SymInt]] = []
        for node in self.graph.nodes:
            value = val(node)
            for dim, size in enumerate(value.shape if isinstance(value, Tensor) else [value]):
                if isinstance(size, torch.SymInt):
                    factor, rest = symbols.expression(size).as_coeff_Mul()
                    found += [(int(factor), node, dim, size)] * (rest == symbol)
            if found:
                break
        else:
            raise NotImplementedError(f"no tensor has the size {symbol}")
        factor, node, dim, size = min(found, key=operator.itemgetter(0))
        with self.after(node):
            read = node if size is value else self.add(aten.sym_size.int, (node, dim), {}, size)
            return read if factor == 1 else self.emit(operator.floordiv, read, factor)

    def _compute_size(self, expr: Any) -> fx.Node:
        function, operands = (
            symbols.PYTHON_FORMS[type(expr).__name__],
            list(map(self._size, expr.args)),
        )
        with self.after(max(operand for operand in operands if isinstance(operand, fx.Node))):
            if len(operands) == 1:
                return self.emit(function, *operands)
            return functools.reduce(functools.partial(self.emit, function), operands)

    def replace_uses(self, node: fx.Node, op: Any, *args: Any) -> fx.Node:
        """Emit a call, and have all that used `node` use it instead."""
        users, new = set(node.users), self.emit(op, *args)
        node.replace_all_uses_with(new, users.__contains__)
        return new

    def use_constant(self, node: fx.Node, value: Any) -> None:
        """Have all that used the node use this Python value instead."""
        for user in list(node.users):
            given = user.args, user.kwargs
            user.args, user.kwargs = fx.map_arg(given, lambda arg: value if arg is node else arg)

    def hand_over(self, old: fx.Node, new: fx.Node) -> None:
        """Another node computes the same value, and takes over its users and its id."""
        old.replace_all_uses_with(new)
        notes(new).value_id = notes(old).value_id

    def put_off(self, nodes: Sequence[fx.Node], until: fx.Node) -> None:
        """Move the nodes right in front of another, and what depends on them right behind it."""
        for node in sorted(descendants_before(nodes, until).difference(nodes), reverse=True):
            until.append(node)
        for node in sorted(nodes):
            until.prepend(node)

    def bypass(self, node: fx.Node) -> None:
        """Remove a node whose users can do with its first argument."""
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)

    def retype(self, node: fx.Node) -> list[tuple[fx.Node, torch.dtype]]:
        """Follow a change of a node's operands. Returns the results that had another dtype."""
        is_single = isinstance(val(node), Tensor)
        before = {result: dtype_of(result) for result in ([node] if is_single else node.users)}
        node.meta["val"] = self.evaluate(node.target, node.args, node.kwargs)
        for result in () if is_single else before:
            result.meta["val"] = val(node)[result.args[1]]
        return [(result, old) for result, old in before.items() if old and old != dtype_of(result)]

    def item(self, node: fx.Node, index: int) -> fx.Node:
        return self.add(operator.getitem, (node, index), {}, val(node)[index])

    def scalar(self, number: Any, dtype: torch.dtype, device: torch.device) -> fx.Node:
        return self.emit(aten.full.default, [], number, dtype=dtype, device=device)

    def make(self, op: Any, like: fx.Node, *args: Any) -> fx.Node:
        """Emit a factory such as `zeros`, with the dtype and the device of a node."""
        return self.emit(op, *args, dtype=val(like).dtype, device=val(like).device)

    def convert(self, node: fx.Node, **where: Any) -> fx.Node:
        """The node with another dtype or device, or the node itself if it has them."""
        changes = {key: new for key, new in where.items() if getattr(val(node), key) != new}
        return self.emit(aten._to_copy.default, node, **changes) if changes else node

    def laid_out_like(self, node: fx.Node, like: Tensor) -> fx.Node:
        """For a node that takes another's place: some ops rely on the order in memory."""
        is_alike = val(node).stride() == like.stride()
        return node if is_alike else self.in_order(node, symbols.dim_order(like))

    def permuted(self, node: fx.Node, dims: list[int]) -> fx.Node:
        return node if dims == sorted(dims) else self.emit(aten.permute.default, node, dims)

    def in_order(self, node: fx.Node, order: list[int]) -> fx.Node:
        """Without gaps, and with its dimensions in memory from the outermost to the innermost."""
        packed = self.emit(aten.contiguous.default, self.emit(aten.permute.default, node, order))
        return self.emit(aten.permute.default, packed, [*map(order.index, range(len(order)))])

    def fake_like(self, tensor: Tensor) -> Tensor:
        """On a GPU it keeps the alignment too, since Inductor's kernels rely on that."""
        with self.fake_mode:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
            is_fixed = tensor.is_cuda and type(tensor.storage_offset()) is int
            if is_fixed and (offset := tensor.storage_offset() % (ALIGNMENT // tensor.itemsize)):
                memory = fake.new_empty(offset + fake.untyped_storage().nbytes() // fake.itemsize)
                return memory.as_strided(fake.shape, fake.stride(), offset).detach()
            return fake

    def add_input(self, name: str, value: Any) -> fx.Node:
        graph, last = self.graph, self._last_input
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            node = self._last_input = graph.placeholder(name)
        node.target = node.name
        node.meta.update(self.origin, val=value)
        return node

    def add_empty_input(self, name: str, shape: Any, dtype: Any, device: Any) -> fx.Node:
        with self.faking():
            value = torch.empty(shape, dtype=dtype, device=device)
        return self.add_input(name, value)

    def repeat(self, nodes: Sequence[fx.Node], twins: dict[fx.Node, fx.Node]) -> None:
        """Emit the calls of another graph on the `twins` of their operands, and add to those."""
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), twins.__getitem__)
            twins[node] = self.emit(node.target, *args, **kwargs)

    def rename(self, node: fx.Node, name: str) -> None:
        _torch.rename(node, "self_" if name == "self" else name)
        if node.op == "placeholder":
            node.target = node.name

    def control(self, name: str) -> fx.Node | None:
        """The input for one of the step's own small tensors, such as the loss scale, if any."""
        found = (n for n in self.inputs if notes(n).role == "control" and notes(n).source == name)
        return next(found, None)

    def state_input(self, name: str, dtype: torch.dtype, *shape: int) -> fx.Node:
        """The same, which is added if there is none."""
        with self.fake_mode:
            value = torch.empty(shape, dtype=dtype, device=self.device)
        return self.control(name) or self._owned_input(name, Input("control", name), value)

    def input_beside(self, role: Role, name: str, like: Tensor, dtype: torch.dtype) -> fx.Node:
        """An input that the step keeps for one of the user's tensors: a master, or a sum."""
        with self.fake_mode:
            value = torch.empty_like(like, dtype=dtype)
        return self._owned_input(f"{name}_{role}", Input(role, name), value)

    def _owned_input(self, name: str, described: Input, value: Tensor) -> fx.Node:
        with self.before(self.output):
            node = self.add_input(name, value)
        notes(node).role, notes(node).source = described
        return node

    def add_constant(self, constant: Any, name: str = "constant") -> fx.Node:
        name += str(len(self.constants))
        self.constants[name] = constant
        with self.graph.inserting_before(self._cursor):
            node = self.graph.get_attr(name)
        value = self.fake_like(constant) if isinstance(constant, Tensor) else constant
        node.meta.update(self.origin, val=value)
        return node

    def add_output(self, node: fx.Node, role: Output = _RESULT) -> int:
        index = len(self.outputs)
        self.all_outputs = [*self.all_outputs, (node, role)]
        return index

    def set_output(self, index: int, node: fx.Node) -> None:
        outputs = self.all_outputs
        outputs[index] = node, self._roles[index]
        self.all_outputs = outputs

    def leave_out(self, index: int) -> None:
        self._roles = tuple(
            role._replace(is_left_out=True) if i == index else role
            for i, role in enumerate(self._roles)
        )

    def return_only(self, outputs: Sequence[fx.Node]) -> None:
        self.all_outputs = [(node, _RESULT) for node in outputs]

    def drop_held_outputs(self) -> None:
        self.all_outputs = [each for each in self.all_outputs if not each[1].is_for_passes]

    def report(self, name: str, node: fx.Node) -> None:
        self.add_output(node, Output("report", name))

    def write(self, target: fx.Node, value: fx.Node) -> None:
        with self.before(self.output, like=value):
            self.add(aten.copy_.default, (target, value), {}, val(target))

    def epilogue(self, like: fx.Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Insert after all that the step computes, and before its writes."""
        return self.before(next(iter(self.writes), self.output), like=like or self.output)

    def remove_dead_code(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.users or node.op == "placeholder":
                continue
            if node.target is operator.getitem or not acts(node):
                self.graph.erase_node(node)

    def reduce_to(self, outputs: list[fx.Node], also: Sequence[fx.Node] = ()) -> None:
        """Make this a graph with the same inputs that returns these, and runs nothing else."""
        self.return_only(outputs)
        needed = ancestors(self.output, *also)
        for node in reversed(self.graph.nodes):
            if node not in needed and node.op != "placeholder":
                self.graph.erase_node(node)

    def copy(self) -> Program:
        graph, twins = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), twins.__getitem__)
            twins[node] = copy_node(node, graph, args, kwargs)
        return self.with_graph(graph)

    def with_graph(self, graph: fx.Graph) -> Program:
        """A program that is like this one in all else."""
        twin = copy.copy(self)
        twin.use_graph(graph)
        twin.constants, twin.groups = dict(self.constants), dict(self.groups)
        return twin

    def module(self) -> fx.GraphModule:
        """A `GraphModule` around this very graph."""
        assert not self.omissions
        return fx.GraphModule(self.constants, self.graph, "TrainStep")

    def by_ops(self) -> _torch.Boxed:
        """Runs the graph op by op. It keeps the generated code, and none of the nodes."""
        forward, constants = type(self.module()).forward, types.SimpleNamespace(**self.constants)
        return lambda inputs: forward(constants, *inputs)
