"""The graph of a training step.

A `Program` is a pure FX graph that ends in `copy_` writes to its inputs. Every node has a fake
value in `meta["val"]`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from amppass import _torch, symbols
from amppass.ir.nodes import (
    ancestors,
    dtype_of,
    is_collective,
    is_random,
    is_write,
    val,
)
from amppass.ir.ops import aten, average
from amppass.ir.suspects import Suspect

# The bytes that a GPU loads at a time, if their address is a multiple of this.
ALIGNMENT = 16
# What a node says of the user's code. An inserted node takes it over from the node it serves.
ORIGIN_KEYS = ("stack_trace", "nn_module_stack", "recomputed")
# The attributes of a program that hold a node, and those that hold none.
_HELD = ("finite", "loss", "overflowed", "fits", "culprit")
_PLAIN = "device constants reports groups only_accumulates left_out defers_verdict".split()
_PLAIN += ["new_masters", "suspects", "checked_weights"]


class Program:
    """A graph, and what its inputs and outputs are for."""

    def __init__(self, fake_mode: _torch.FakeTensorMode | None = None) -> None:
        self.graph = fx.Graph()
        self.fake_mode = fake_mode or _torch.FakeTensorMode(
            allow_fallback_kernels=False, shape_env=ShapeEnv()
        )
        self.device = torch.device("cpu")
        self.constants: dict[str, Any] = {}
        # Inputs that the runtime owns, such as the loss scale. They follow the user's inputs.
        # A master or a window's sum has its kind and the name of its tensor as its key.
        self.state: dict[Any, fx.Node] = {}
        # Outputs that the runtime reads, such as "skipped", by their place among all outputs.
        self.reports: dict[str, int] = {}
        # Integers that the step branched on, each with the value that the trace assumed.
        self.assumptions: list[tuple[fx.Node, int]] = []
        # The 0-d bool node that says every gradient is finite, once a pass has made it.
        self.finite: fx.Node | None = None
        # In fp16: for each value that is watched, whether it is the one that overflowed. Then the
        # 0-d node that says that none did: after the verdict, in any call of the window or rank.
        self.overflowed: fx.Node | None = None
        self.fits: fx.Node | None = None
        # The place among the suspects of the first that is not finite in this call, or -1.
        self.culprit: fx.Node | None = None
        self.suspects: list[Suspect] = []
        # The names of the parameters in the report "spoiled".
        self.checked_weights: list[str] = []
        # The mean of the first backward pass's root.
        self.loss: fx.Node | None = None
        # The process groups that gradients are averaged over, by name, with their sizes.
        self.groups: dict[str, int] = {}
        # The call is not the last of its window. These outputs belong to the update.
        self.only_accumulates = False
        self.left_out: set[int] = set()
        # The call leaves it to a later one to skip the update and to back off the scale.
        self.defers_verdict = False
        # By output: the output that is its master, and the name of the tensor that it replaces.
        self.new_masters: dict[int, tuple[int, str | None]] = {}
        self._results: dict[Any, Any] = {}
        self._sizes: dict[Any, fx.Node] = {}
        # The meta that the next nodes get.
        self.origin: dict[str, Any] = {}
        self._last_input: fx.Node | None = None
        self.output = self.graph.output(())
        self.output.meta["val"] = None
        self._cursor = self.output

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.graph.nodes)

    @property
    def inputs(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def outputs(self) -> list[fx.Node]:
        return list(self.output.args[0])

    @property
    def shape_env(self) -> ShapeEnv:
        assert self.fake_mode.shape_env
        return self.fake_mode.shape_env

    @property
    def writes(self) -> list[fx.Node]:
        return self.find(aten.copy_.default)

    @property
    def exchanges(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.target is average or is_collective(node)]

    def keep_own_buffers(self) -> None:
        """Drop the broadcast of buffers, for a graph that one rank runs alone."""
        for node in self.exchanges:
            if "syncs_buffers" in node.meta:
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
        symbols_known = self.shape_env.var_to_range
        key = (
            None
            if symbols_known
            else (op, torch.get_default_dtype(), _kind((args, *kwargs.items())))
        )
        if key in self._results:
            return self._results[key]
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), val)
        with self.faking(), torch.no_grad(), self.shape_env.ignore_fresh_unbacked_symbols():
            result = op(*fake_args, **fake_kwargs)
        if not symbols_known:
            self._results[key] = result
        return result

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.add(op, args, kwargs, self.evaluate(op, args, kwargs))

    def add(self, op: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        """Add a call whose fake result is known already."""
        name = _torch.op_name(op).lstrip("_") or None
        if self.shape_env.var_to_range:
            args, kwargs = fx.node.map_aggregate((args, kwargs), self._size_or_constant)
        with self.graph.inserting_before(self._cursor):
            node = self.graph.create_node("call_function", op, tuple(args), kwargs, name)
        node.meta.update(self.origin, val=value)
        return node

    def _size_or_constant(self, arg: Any) -> Any:
        return self._size(symbols.expression(arg)) if isinstance(arg, symbols.SYMBOLIC) else arg

    def _size(self, expr: Any) -> Any:
        """The node that computes a symbolic size. It stands as early as it can."""
        if not expr.free_symbols:
            return bool(expr) if expr.is_Boolean else int(expr) if expr.is_integer else float(expr)
        if expr not in self._sizes or _torch.is_erased(self._sizes[expr]):
            self._sizes[expr] = (
                self._read_size(expr) if expr.is_Symbol else self._compute_size(expr)
            )
        return self._sizes[expr]

    def _read_size(self, symbol: Any) -> fx.Node:
        for node in self.graph.nodes:
            value = val(node)
            sizes = value.shape if isinstance(value, Tensor) else [value]
            for dim, size in enumerate(sizes):
                if isinstance(size, torch.SymInt) and symbols.expression(size) == symbol:
                    if size is value:
                        return node
                    with self.after(node):
                        return self.add(aten.sym_size.int, (node, dim), {}, size)
        raise NotImplementedError(f"no tensor has the size {symbol}")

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

    def convert(self, node: fx.Node, **where: Any) -> fx.Node:
        """The node with another dtype or device, or the node itself if it has them."""
        changes = {key: new for key, new in where.items() if getattr(val(node), key) != new}
        return self.emit(aten._to_copy.default, node, **changes) if changes else node

    def laid_out_like(self, node: fx.Node, like: Tensor) -> fx.Node:
        """For a node that takes another's place: some ops rely on the order in memory."""
        emit, order = self.emit, symbols.dim_order(like)
        if val(node).stride() == like.stride():
            return node
        packed = emit(aten.contiguous.default, emit(aten.permute.default, node, order))
        return emit(aten.permute.default, packed, [order.index(dim) for dim in range(like.ndim)])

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

    def rename(self, node: fx.Node, name: str) -> None:
        _torch.rename(node, "self_" if name == "self" else name)
        if node.op == "placeholder":
            node.target = node.name

    def state_input(self, name: str, dtype: torch.dtype, *shape: int) -> fx.Node:
        if name not in self.state:
            with self.fake_mode:
                value = torch.empty(shape, dtype=dtype, device=self.device)
            with self.before(self.output):
                self.state[name] = self.add_input(name, value)
        return self.state[name]

    def companion(self, kind: str, name: str, like: Tensor, dtype: torch.dtype) -> fx.Node:
        """An input that the runtime keeps for one of the user's tensors."""
        with self.fake_mode:
            value = torch.empty_like(like, dtype=dtype)
        with self.before(self.output):
            node = self.state[kind, name] = self.add_input(f"{name}_{kind}", value)
        node.meta["role"] = kind
        return node

    def add_constant(self, constant: Any) -> fx.Node:
        name = f"constant{len(self.constants)}"
        self.constants[name] = constant
        with self.graph.inserting_before(self._cursor):
            node = self.graph.get_attr(name)
        value = self.fake_like(constant) if isinstance(constant, Tensor) else constant
        node.meta.update(self.origin, val=value)
        return node

    def add_output(self, node: fx.Node) -> int:
        outputs = self.outputs
        self.output.args = ((*outputs, node),)
        return len(outputs)

    def set_output(self, index: int, node: fx.Node) -> None:
        outputs = self.outputs
        self.output.args = ((*outputs[:index], node, *outputs[index + 1 :]),)

    def report(self, name: str, node: fx.Node) -> None:
        self.reports[name] = self.add_output(node)

    def write(self, target: fx.Node, value: fx.Node) -> None:
        with self.before(self.output, like=value):
            self.add(aten.copy_.default, (target, value), {}, val(target))

    def epilogue(self, like: fx.Node | None = None) -> contextlib.AbstractContextManager[None]:
        """Insert after all that the step computes, and before its writes."""
        return self.before(next(iter(self.writes), self.output), like=like or self.output)

    def remove_dead_code(self) -> None:
        def is_needed(node: fx.Node) -> bool:
            checks_something = val(node) is None  # asserts, and the output itself
            kept = node in held or node.op == "placeholder"
            acts = (
                is_write(node) or is_random(node) or is_collective(node) or node.target is average
            )
            return kept or checks_something or acts

        held = {node for node, _ in self.assumptions} | {getattr(self, name) for name in _HELD}
        for node in reversed(self.graph.nodes):
            if not node.users and (node.target is operator.getitem or not is_needed(node)):
                self.graph.erase_node(node)

    def reduce_to(self, outputs: list[fx.Node], also: Sequence[fx.Node] = ()) -> None:
        """Make this a graph with the same inputs that returns these, and runs nothing else."""
        self.output.args = (tuple(outputs),)
        needed = ancestors(self.output, *also)
        for node in reversed(self.graph.nodes):
            if node not in needed and node.op != "placeholder":
                self.graph.erase_node(node)
        self.assumptions, self.reports = [], {}
        vars(self).update(dict.fromkeys(_HELD))

    def copy(self) -> Program:
        twin = Program(self.fake_mode)
        twin._results = self._results
        twins: dict[fx.Node, fx.Node] = {}
        with twin.graph.inserting_before(twin.output):
            twin.output.args = (twin.graph.graph_copy(self.graph, twins),)
        twin.output.meta.update(self.output.meta)
        for name in _PLAIN:
            setattr(twin, name, copy.copy(getattr(self, name)))
        twin.state = {name: twins[node] for name, node in self.state.items()}
        twin.assumptions = [(twins[node], assumed) for node, assumed in self.assumptions]
        for name in (*_HELD, "_last_input"):
            setattr(twin, name, twins.get(getattr(self, name)))
        return twin

    def module(self) -> fx.GraphModule:
        """A `GraphModule` around this very graph."""
        return fx.GraphModule(self.constants, self.graph, "TrainStep")


def _kind(arg: Any) -> Any:
    """All of an argument that a fake result can depend on."""
    if isinstance(arg, fx.Node):
        arg = val(arg)
    if isinstance(arg, (list, tuple)):
        return tuple(map(_kind, arg))
    if isinstance(arg, Tensor):
        place = (arg.stride(), arg.storage_offset()) if arg.layout == torch.strided else id(arg)
        return arg.dtype, arg.fake_device, arg.shape, place, arg.is_conj(), arg.is_neg()  # type: ignore[attr-defined]
    return type(arg), arg
