"""Turns a rewritten graph into a callable."""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.lowering import cuda_graphs
from amppass.lowering.arena import Arena, Plan
from amppass.lowering.attention import unfuse_short_attention
from amppass.lowering.compiler import LONG_COMPILE_NODES, Compiler
from amppass.lowering.convolutions import multiply_small_images
from amppass.lowering.eager import lower_eagerly
from amppass.lowering.embeddings import add_rows_in_place
from amppass.lowering.emulation import emulate_half_ops, keep_roundings
from amppass.lowering.generators import thread_generator_states, with_generators
from amppass.lowering.layouts import layout_settings, transpose_wide_matmuls
from amppass.lowering.recomputation import pin_recomputation, recompute_activations
from amppass.lowering.reductions import share_reductions
from amppass.lowering.rows import leave_out_unused_rows
from amppass.lowering.storage import read_narrow_copies, store_masks_as_bools
from amppass.lowering.sweeps import split_off_sweeps, with_sweeps
from amppass.lowering.threads import SMALL_GRAPH_SETTINGS, is_small, on_one_thread
from amppass.lowering.watching import place_overflow_checks, watch_settings
from amppass.options import Options

__all__ = ["Inductor", "Runner", "lower_eagerly"]

_SETTINGS = {
    # Kernels are named after the nodes of `step.graph` in them, so that a profile can be read.
    "cpp.descriptive_names": "torch",
    "triton.descriptive_names": "torch",
}

# Takes the inputs as a list, which it may empty.
Runner = _torch.Boxed


class Inductor:
    """Compiles the graphs of one step. Traces that differ in their guards alone share a compile."""

    def __init__(self, options: Options, name: str, on_recompile: Callable[[str], None]) -> None:
        self._options, self._name, self._on_recompile = options, name, on_recompile
        self._compiled: dict[bytes, Runner] = {}
        self._arena = Arena()

    def _config(self) -> dict[str, Any]:
        return _SETTINGS | _torch.inductor_config(self._options.mode, self._options.options)

    def require_toolchain(self, program: Program) -> None:
        """Asked before the first call runs, though that call may not need Inductor yet."""
        if program.device.type == "cpu" and not _torch.has_cpp_compiler(self._config()):
            raise AmpError(
                "Inductor needs a C++ compiler on the CPU, and found none that works. Install g++ "
                'or clang++, point the CXX variable at one, or pass backend="eager".'
            )

    def lower(self, rewritten: Program) -> Runner:
        if len(rewritten.graph.nodes) <= LONG_COMPILE_NODES:
            return self._lower_copy(rewritten)
        gc.collect()  # so that the copy takes the place of what capture has left
        run = self._lower_copy(rewritten)
        gc.collect()  # the copy and Inductor leave tens of MB in cycles, and the step runs next
        return run

    def _lower_copy(self, rewritten: Program) -> Runner:
        program = rewritten.copy()
        leave_out_unused_rows(program)
        add_rows_in_place(program)
        share_reductions(program)
        constants = _constants_to_inputs(program)
        generators = thread_generator_states(program)
        structure = _structure(program)
        if structure not in self._compiled:
            self._compiled[structure] = self._compile(program)
        run = with_generators(self._compiled[structure], generators)
        return (lambda inputs: run(inputs + constants)) if constants else run

    def _compile(self, program: Program) -> Runner:
        written = {write.args[0] for write in program.writes}
        positions = [i for i, node in enumerate(program.inputs) if node in written]
        unfuse_short_attention(program)
        emulate_half_ops(program, fused=True)
        keep_roundings(program)
        read_narrow_copies(program)
        recompute_activations(program)
        pin_recomputation(program)
        store_masks_as_bools(program)
        transpose_wide_matmuls(program)
        multiply_small_images(program)
        place_overflow_checks(program)
        alone = is_small(program)
        config = layout_settings(program) | watch_settings(program)
        config |= (SMALL_GRAPH_SETTINGS if alone else {}) | self._config()
        compiler = Compiler(self._name, config, self._arena, self._on_recompile)
        if config.get("triton.cudagraphs") and program.device.type == "cuda":
            run = compiler.compile(program, cuda_graphs.static_inputs(program))
            return _bumping_versions(cuda_graphs.with_own_outputs(run), positions)
        count, kernels = len(program.outputs), split_off_sweeps(program)
        sweeps = [
            (compiler.compile_for_lengths(k.program, {call.length for call in k.calls}), k)
            for k in kernels
        ]
        run = with_sweeps(compiler.compile(program), sweeps, count)
        if program.device.type == "cpu" and not program.shape_env.var_to_range:
            run = Plan(self._arena, run)
        return _bumping_versions(on_one_thread(run) if alone else run, positions)


def _bumping_versions(run: Runner, written: list[int]) -> Runner:
    """So that autograd notices if a graph of the user's has saved one of these tensors."""

    def run_and_bump(inputs: list[Any]) -> Sequence[Any]:
        torch.autograd.graph.increment_version([inputs[position] for position in written])
        return run(inputs)

    return run_and_bump


def _constants_to_inputs(program: Program) -> list[Any]:
    constants = []
    for node in filter(ir.dtype_of, list(program.graph.find_nodes(op="get_attr"))):
        constants.append(program.constants[str(node.target)])
        given = program.add_input(node.name, ir.val(node))
        given.meta["role"] = "constant"
        node.replace_all_uses_with(given)
        program.graph.erase_node(node)
    return constants


def _structure(program: Program) -> bytes:
    """Equal for two graphs that differ in their names alone."""
    index = {node: position for position, node in enumerate(program.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            value = ir.val(node)
            return (value, value.stride()) if isinstance(value, torch.Tensor) else value
        return node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{index[arg]}")

    return hashlib.sha256(repr(list(map(describe, index))).encode()).digest()
