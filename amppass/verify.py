"""The invariants of a `Program`, which every pass must keep.

1. The graph is in order, and every node has a fake value and a source line.
2. Each node's value is what its op gives for its inputs, and a matmul's operands share one dtype.
3. Nothing is mutated, except inputs by the `copy_` nodes at the end, once each and without a cast.
4. Each write to a tensor of the user's, or to its master, is behind the gate.
5. No scaled value reaches an op that is not homogeneous in it, an output or a write.

The body of a `call` keeps them too. `Form` says which of them the later stages give up.
"""

from __future__ import annotations

import enum
import operator
from typing import Any, NoReturn

import sympy
import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.passes.analysis.scale_degrees import Degrees


class Form(enum.Enum):
    # Every invariant holds.
    MIXED = enum.auto()
    # All but the last do, since there are ops of no known degree.
    OPTIMIZED = enum.auto()
    # The first two do, since there are kernels that write in place.
    KERNELS = enum.auto()


def _type(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_type, value))
    if not isinstance(value, torch.Tensor):
        return None
    sizes = (n if type(n) is int else symbols.expression(n) for n in value.shape)
    return value.dtype, tuple(sizes)


def _agree(a: Any, b: Any, program: Program) -> bool:
    """Two sizes may be spelled with different symbols that the trace has assumed to be equal."""
    if a == b:
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(_agree(*pair, program) for pair in zip(a, b, strict=True))
    are_sizes = all(isinstance(each, (int, sympy.Expr)) for each in (a, b))
    return are_sizes and symbols.equal_in_trace(program.shape_env, a, b)


def _parts(node: fx.Node) -> tuple[Any, ...]:
    """A pass that changes a call gives it new arguments, or its inputs new values."""
    values = [each.meta["val"] for each in node.all_input_nodes]
    return node.target, node.args, node.kwargs, node.meta["val"], *values


def _has_own_sizes(node: fx.Node) -> bool:
    """Whether the op makes up a size from the data. A custom op, such as `nms`, need not say so.

    Nor does a slice, for which torch 2.11 makes one up if it cannot tell where the tensor ends.
    """
    if torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
        return True
    if getattr(node.target, "namespace", "aten") == "aten" and ir.packet(node) is not ir.aten.slice:
        return False
    results = _torch.pytree.tree_leaves(ir.val(node))
    return any(_torch.depends_on_data(x) for x in results if isinstance(x, torch.Tensor))


class Verifier:
    """Remembers the calls that it has found well typed, since most survive a pass."""

    def __init__(self) -> None:
        self._well_typed: dict[fx.Node, tuple[Any, ...]] = {}
        self._types: dict[int, tuple[Any, Any]] = {}
        self._stage, self._form, self._is_ours = "", Form.MIXED, True

    def trust(self, program: Program) -> None:
        """Take the calls as they are now to be well typed."""
        self._well_typed = {node: _parts(node) for node in program.graph.nodes}

    def check(
        self, program: Program, stage: str, form: Form = Form.MIXED, is_ours: bool = True
    ) -> None:
        self._stage, self._form, self._is_ours = stage, form, is_ours
        degrees, written = Degrees(), set[Any]()
        types: dict[fx.Node, Any] = {}
        has_scale = form is Form.MIXED and (program.find(ir.scale) or program.find(ir.unscale))
        for node in program.graph.nodes:
            if "val" not in node.meta or "stack_trace" not in node.meta:
                self._fail(node, "has no value or no source line")
            if not all(map(types.__contains__, node.all_input_nodes)):
                self._fail(node, "uses a node that comes after it")
            types[node] = self._type_of(ir.val(node))
            if ir.is_write(node):
                self._check_write(program, node, types, written)
            elif node.op == "call_function":
                if written and form is not Form.KERNELS:
                    self._fail(node, "comes after a write")
                self._check_call(program, node, types)
            degree = degrees.derive(node) if has_scale else 0
            if degree is None or degree < 0:
                self._fail(node, "is given a scaled value, or unscales a true one")
            degrees[node] = degree
        for write in program.writes if program.has_gate and form is not Form.KERNELS else ():
            target = write.all_input_nodes[0]
            is_ours = ir.notes(target).role in ("control", "sum")  # these change on a skip too
            if not (is_ours or ir.is_gated(write.args[1], target)):
                name = ir.notes(target).source or target.name
                self._fail(
                    write,
                    f"writes around the gate, so a skipped call would change {name}. "
                    "Change the `new` operand of its propose or commit instead",
                )

    def _type_of(self, value: Any) -> Any:
        if id(value) not in self._types:
            self._types[id(value)] = value, _type(value)
        return self._types[id(value)][1]

    def _check_write(
        self, program: Program, node: fx.Node, types: dict[Any, Any], written: set[Any]
    ) -> None:
        target: Any = node.args[0]
        if target.op != "placeholder" or target in written:
            self._fail(node, "writes to something other than an input that is not yet written")
        if not _agree(types[target], types[node.args[1]], program):
            self._fail(node, f"writes {types[node.args[1]]} to {types[target]}")
        written.add(target)

    def _check_call(self, program: Program, node: fx.Node, types: dict[Any, Any]) -> None:
        parts, known = _parts(node), self._well_typed.get(node, ())
        if len(known) == len(parts) and all(map(operator.is_, known, parts)):
            return
        mutates = (
            isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable
        )
        if mutates and self._form is not Form.KERNELS:
            self._fail(node, "mutates its arguments")
        dtypes = set(map(ir.dtype_of, node.all_input_nodes)) - {None}
        if ir.packet(node) in ir.MATMULS | ir.CONVOLUTIONS and len(dtypes) > 1:
            self._fail(node, f"mixes {dtypes}")
        if body := ir.body_of(node):
            self._check_body(node, body)
        if node.target is operator.getitem:
            expected = types[node.args[0]][node.args[1]]
        elif _has_own_sizes(node):
            expected = types[node]  # evaluating it again would give new symbols
        else:
            expected = self._type_of(program.evaluate(node.target, node.args, node.kwargs))
        if not _agree(expected, types[node], program):
            self._fail(node, f"claims to be {types[node]}, but is {expected}")
        self._well_typed[node] = parts

    def _check_body(self, node: fx.Node, body: ir.Body) -> None:
        sources = body.driver.sources(node.args[1:])
        given = [body.driver.dtype_for(ir.dtype_of(each)) for each in sources]
        taken = list(map(ir.dtype_of, body.program.inputs))
        if given != taken:
            self._fail(node, f"gives {given} to a body that takes {taken}")
        self.check(body.program, self._stage, self._form, self._is_ours)

    def _fail(self, node: fx.Node, problem: str) -> NoReturn:
        blame = " This is a bug in amppass." if self._is_ours else ""
        raise AmpError(
            f"After {self._stage}, node {node.name} {problem}.{blame}\n"
            f"    {node.format_node()}\n{node.meta.get('stack_trace', '')}"
        )
