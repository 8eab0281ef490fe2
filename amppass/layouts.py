"""Keeps a graph right when a rewrite changes how some of its values lie in memory."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from amppass import _torch, ir, symbols
from amppass.ir import Program, aten

# Ops whose meaning depends on the layout of their operand.
_READ_MEMORY = [
    getattr(packet, name)
    for packet in (aten.as_strided, aten.as_strided_scatter, aten.view, aten.view_as_complex)
    for name in packet.overloads()
]


@contextlib.contextmanager
def following_layouts(program: Program) -> Iterator[None]:
    """Afterwards, each node has the fake value that its new operands give it.

    The outputs, and the operands of ops that read memory as it lies, get their old layouts back.
    """
    calls = {node: (node.args, node.kwargs) for node in program.graph.nodes}
    readers = (node for op in _READ_MEMORY for node in program.find(op))
    layouts = {node: fx.map_arg(node.args[:1], ir.val) for node in (*readers, program.output)}
    yield
    stale: set[fx.Node] = set()
    for node in program.nodes:
        args, kwargs = calls.get(node, (None, None))
        if node.args is args and node.kwargs is kwargs and node not in stale:
            continue
        if node in layouts:
            with program.before(node):
                node.update_arg(0, _restored(program, node.args[0], layouts[node][0]))
        if node.op == "call_function" and _refresh(program, node):
            stale.update(node.users)


def _restored(program: Program, given: Any, old: Any) -> Any:
    if isinstance(given, tuple):
        return tuple(_restored(program, *pair) for pair in zip(given, old, strict=True))
    return program.laid_out_like(given, old) if not _is_alike(ir.val(given), old) else given


def _refresh(program: Program, node: fx.Node) -> bool:
    """Whether the node's layout has changed."""
    old = ir.val(node)
    leaves = old if isinstance(old, (tuple, list)) else [old]
    tensors = [x for x in leaves if isinstance(x, Tensor)]
    # Evaluating it again would make up new symbols for the sizes that depend on data.
    if not tensors or any(_torch.depends_on_data(x.shape) for x in tensors):
        return False
    if node.target is operator.getitem:
        node.meta["val"] = ir.val(node.args[0])[node.args[1]]
    else:
        node.meta["val"] = program.evaluate(node.target, node.args, node.kwargs)
    return not isinstance(old, Tensor) or not _is_alike(ir.val(node), old)


def _is_alike(new: Any, old: Any) -> bool:
    is_same = new is old or not isinstance(old, Tensor)
    return is_same or symbols.known_equal(new.stride(), old.stride())
