"""Turns a rewritten graph into a callable."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.lowering.emulation import emulate_half_ops
from amppass.lowering.scalars import compute_scalars_once
from amppass.options import Options

logger = logging.getLogger(__name__)

# Inductor takes about ten seconds for a graph of this many nodes on two cores.
LONG_COMPILE_NODES = 300

# Kernels are named after the nodes of `step.graph` in them, so that a profile can be read.
_KERNEL_NAMES = {"cpp.descriptive_names": "torch", "triton.descriptive_names": "torch"}

Runner = Callable[..., Sequence[Any]]


def lower_eagerly(rewritten: Program) -> Runner:
    program = rewritten.copy()
    emulate_half_ops(program, fused=False)
    return program.module().forward


class Inductor:
    """Compiles the graphs of one step. Traces that differ in their guards alone share a compile."""

    def __init__(self, options: Options, name: str) -> None:
        self._options, self._name = options, name
        self._compiled: dict[str, Runner] = {}

    def _config(self) -> dict[str, Any]:
        return _KERNEL_NAMES | _torch.inductor_config(self._options.mode, self._options.options)

    def require_toolchain(self, program: Program) -> None:
        """Asked before the first call runs, though that call may not need Inductor yet."""
        if program.device.type == "cpu" and not _torch.has_cpp_compiler(self._config()):
            raise AmpError(
                "Inductor needs a C++ compiler on the CPU, and found none that works. Install g++ "
                'or clang++, point the CXX variable at one, or pass backend="eager".'
            )

    def lower(self, rewritten: Program) -> Runner:
        program = rewritten.copy()
        constants = _constants_to_inputs(program)
        key = _structure(program)
        if key not in self._compiled:
            self._compiled[key] = self._compile(program)
        compiled = self._compiled[key]
        return (lambda *inputs: compiled(*inputs, *constants)) if constants else compiled

    def _compile(self, program: Program) -> Runner:
        size = len(program.graph.nodes)
        level = logging.WARNING if size > LONG_COMPILE_NODES else logging.INFO
        logger.log(level, "amppass: compiling %s (%d nodes) with Inductor ...", self._name, size)
        start = time.perf_counter()
        emulate_half_ops(program, fused=True)
        compute_scalars_once(program)
        _label_nodes(program)
        try:
            with torch.no_grad(), _torch.DisableAutocast():
                inputs = [ir.val(node) for node in program.inputs]
                compiled = _torch.inductor_compile(program.module(), inputs, self._config())
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise AmpError(
                f"Inductor could not compile {self._name}: {type(error).__name__}: {cause}\n"
                'This call has changed nothing. backend="eager" runs the same graph without it.'
            ) from error
        logger.log(level, "amppass: compiled %s in %.0f s", self._name, time.perf_counter() - start)
        return compiled


def _label_nodes(program: Program) -> None:
    for node in program.graph.nodes:
        label = "cast" if node.target is _torch.rounded else _torch.op_name(node.target).strip("_")
        if label and node.target is not _torch.materialized and not ir.is_view(node):
            node.meta["source_fn_stack"] = [(node.name, label)]


def _constants_to_inputs(program: Program) -> list[Any]:
    constants = []
    for node in list(program.graph.find_nodes(op="get_attr")):
        constants.append(program.constants[node.target])
        node.replace_all_uses_with(program.add_input(node.name, ir.val(node)))
        program.graph.erase_node(node)
    return constants


def _structure(program: Program) -> str:
    """Equal for two graphs that differ in their names alone."""
    index = {node: position for position, node in enumerate(program.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            value = ir.val(node)
            return (value, value.stride()) if isinstance(value, torch.Tensor) else type(value)
        return node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{index[arg]}")

    return repr(list(map(describe, index)))
