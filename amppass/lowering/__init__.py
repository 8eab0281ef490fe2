"""Turns a rewritten graph into a callable."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.lowering.attention import unfuse_short_attention
from amppass.lowering.channels_last import convolve_channels_last
from amppass.lowering.compiler import Compiler
from amppass.lowering.cuda import CUDA_SETTINGS, graphs, use_multi_tensor_kernels
from amppass.lowering.cuda.padding import pad_matmuls
from amppass.lowering.eager import lower_eagerly
from amppass.lowering.embeddings import add_rows_in_place
from amppass.lowering.emulation import emulate_half_ops, keep_roundings
from amppass.lowering.feature_maps import store_feature_maps_narrow
from amppass.lowering.generators import thread_generator_states, with_generators
from amppass.lowering.layouts import following_layouts
from amppass.lowering.pooling import spell_out_pooling
from amppass.lowering.recomputation import pin_recomputation, recompute_activations
from amppass.lowering.reductions import share_reductions
from amppass.lowering.rows import leave_out_unused_rows
from amppass.lowering.storage import read_narrow_copies, store_masks_as_bools
from amppass.lowering.sweeps import split_off_sweeps, with_sweeps
from amppass.lowering.threads import thread_settings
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
        unfuse_short_attention(program)
        with following_layouts(program):
            convolve_channels_last(program)
            emulate_half_ops(program, fused=True)
            keep_roundings(program)
            store_feature_maps_narrow(program)
            read_narrow_copies(program)
            recompute_activations(program)
            pin_recomputation(program)
            pad_matmuls(program)
        spell_out_pooling(program)
        store_masks_as_bools(program)
        place_overflow_checks(program)
        config = watch_settings(program) | thread_settings(program)
        config |= CUDA_SETTINGS if program.device.type == "cuda" else {}
        if program.exchanges:  # it would move every all-reduce behind the last matmul
            config["reorder_for_peak_memory"] = False
        compiler = Compiler(self._name, config | self._config(), self._on_recompile)
        if program.device.type == "cuda":
            return _compile_for_cuda(program, compiler)
        count, kernels = len(program.outputs), split_off_sweeps(program)
        sweeps = [
            (compiler.compile_for_lengths(k.program, {call.length for call in k.calls}), k)
            for k in kernels
        ]
        return with_sweeps(compiler.compile(program), sweeps, count)


def _compile_for_cuda(program: Program, compiler: Compiler) -> Runner:
    static = graphs.static_inputs(program)
    use_multi_tensor_kernels(program)
    if not compiler.config.get("triton.cudagraphs"):
        return compiler.compile(program)
    run = graphs.released_with_groups(compiler.compile(program, static), program)
    return graphs.with_own_outputs(run, program)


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
            is_tensor = isinstance(value, torch.Tensor)
            return (value, value.stride(), value.storage_offset()) if is_tensor else value
        return node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{index[arg]}")

    return hashlib.sha256(repr(list(map(describe, index))).encode()).digest()
