"""The rewrites that prepare a graph for Inductor, in their order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.ir.structure import structure_of
from amppass.lowering.backend import Prepared
from amppass.lowering.chunks.logits import chunk_logits
from amppass.lowering.cpu.emulation import emulate_fp8, emulate_half_ops, keep_roundings
from amppass.lowering.cpu.overflow_checks import place_overflow_checks, watch_settings
from amppass.lowering.cpu.short_attention import unfuse_short_attention
from amppass.lowering.cpu.threads import thread_settings
from amppass.lowering.cpu.update_loops import split_off_update_loops, with_update_loops
from amppass.lowering.cuda import graphs
from amppass.lowering.cuda.addresses import Addresses
from amppass.lowering.cuda.multi_tensor import convert_parameters_last, launch_together
from amppass.lowering.cuda.padding import pad_matmuls
from amppass.lowering.cuda.reductions import spell_out_reductions
from amppass.lowering.cuda.settings import cuda_settings
from amppass.lowering.cuda.stacks import select_instead_of_stacking
from amppass.lowering.inductor.compiler import Compiler
from amppass.lowering.inductor.generators import thread_generator_states, with_generators
from amppass.lowering.rewrites.channels_last import convolve_channels_last
from amppass.lowering.rewrites.feature_maps import store_feature_maps_narrow
from amppass.lowering.rewrites.layouts import following_layouts
from amppass.lowering.rewrites.narrow_storage import read_narrow_copies, store_masks_as_bools
from amppass.lowering.rewrites.pooling import spell_out_pooling
from amppass.lowering.rewrites.recomputation import pin_recomputation, recompute_activations
from amppass.lowering.rewrites.shared_reductions import share_reductions
from amppass.lowering.rewrites.tied_embeddings import add_rows_in_place
from amppass.lowering.rewrites.unused_rows import leave_out_unused_rows
from amppass.options import Options
from amppass.pass_manager import PassManager

_SETTINGS = {
    # Kernels are named after the nodes of `step.graph` in them, so that a profile can be read.
    "cpp.descriptive_names": "torch",
    "triton.descriptive_names": "torch",
}

# Under a budget or with shards, memory must be freed where the graph says. Inductor would move the
# weights' gradients down to the update, and keep a dead buffer for a later one of its size.
_THRIFTY_SETTINGS = {"reorder_for_locality": False, "allow_buffer_reuse": False}

# These change where a value is rounded, so `compare` runs them too.
ROUNDING_REWRITES = (store_feature_maps_narrow, read_narrow_copies)


class Inductor:
    """Compiles the graphs of one step. Traces that differ in their guards alone share a compile."""

    fuses = True

    def __init__(self, options: Options, name: str, on_recompile: Callable[[str], None]) -> None:
        self._options, self._name, self._on_recompile = options, name, on_recompile
        self._compiled: dict[tuple[str, bool], _torch.Boxed] = {}

    def _config(self) -> dict[str, Any]:
        return _SETTINGS | _torch.inductor_config(self._options.mode, self._options.options)

    def require_toolchain(self, program: Program) -> None:
        """Asked before the first call runs, though that call may not need Inductor yet."""
        if program.device.type == "cpu" and not _torch.has_cpp_compiler(self._config()):
            raise AmpError(
                "Inductor needs a C++ compiler on the CPU, and found none that works. Install g++ "
                'or clang++, point the CXX variable at one, or pass backend="eager".'
            )

    def prepare(self, rewritten: Program, smallest_chunks: bool = False) -> Prepared:
        manager = PassManager(rewritten.copy(), is_lowering=True)
        manager.run(leave_out_unused_rows, add_rows_in_place, share_reductions)
        constants = manager.apply(_constants_to_inputs)
        generators = manager.apply(thread_generator_states)
        manager.run(unfuse_short_attention)
        chunk = partial(
            chunk_logits,
            lower=self._compile_body,
            backend=repr(sorted(self._config().items())),
            at_any_cost=smallest_chunks,
        )
        with following_layouts(manager.program):
            manager.run(
                convolve_channels_last,
                emulate_fp8,
                partial(emulate_half_ops, fused=True),
                keep_roundings,
                *ROUNDING_REWRITES,
                pad_matmuls,
            )
            has_logits = manager.apply(chunk)
            manager.run(recompute_activations, pin_recomputation)
        manager.run(spell_out_pooling, store_masks_as_bools, place_overflow_checks)

        def finish(program: Program, is_trimmed: bool) -> _torch.Boxed:
            key = structure_of(program), is_trimmed
            if key not in self._compiled:
                self._compiled[key] = self._compile(program, is_trimmed)
            run = with_generators(self._compiled[key], generators)
            return (lambda inputs: run(inputs + constants)) if constants else run

        return Prepared(manager.program, finish, has_logits)

    def _compiler(self, config: dict[str, Any]) -> Compiler:
        return Compiler(self._name, config | self._config(), self._on_recompile)

    def _compile_body(self, body: Program) -> _torch.Boxed:
        """Its kernels are recorded in the CUDA graph of the step, if there is one."""
        compiler = self._compiler(cuda_settings(body))
        compiler.config["triton.cudagraphs"] = False
        return compiler.compile(body)

    def _compile(self, program: Program, is_trimmed: bool) -> _torch.Boxed:
        config = watch_settings(program) | thread_settings(program) | cuda_settings(program)
        # It would move every all-reduce behind the last matmul, and an opaque call from its place.
        if program.exchanges or program.find(ir.opaque):
            config["reorder_for_peak_memory"] = False
        config |= _THRIFTY_SETTINGS if is_trimmed or program.is_sharded else {}
        finish = _compile_for_cuda if program.device.type == "cuda" else _compile_with_loops
        return finish(PassManager(program, is_lowering=True), self._compiler(config))


def _compile_with_loops(manager: PassManager, compiler: Compiler) -> _torch.Boxed:
    count, kernels = len(manager.program.outputs), manager.apply(split_off_update_loops)
    loops = [
        (compiler.compile_for_lengths(k.program, {call.length for call in k.calls}), k)
        for k in kernels
    ]
    return with_update_loops(compiler.compile(manager.program), loops, count)


def _compile_for_cuda(manager: PassManager, compiler: Compiler) -> _torch.Boxed:
    program, static = manager.program, graphs.static_inputs(manager.program)
    addresses = Addresses(program, static)
    manager.run(
        spell_out_reductions, convert_parameters_last, launch_together, select_instead_of_stacking
    )
    if not compiler.config.get("triton.cudagraphs"):
        return compiler.compile(program)
    manager.run(graphs.split_at_grouped_loops)
    run = graphs.released_with_groups(compiler.compile(program, static), program)
    return addresses.keeping(graphs.with_own_outputs(run, program))


def _constants_to_inputs(program: Program) -> list[Any]:
    constants = []
    for node in filter(ir.dtype_of, list(program.graph.find_nodes(op="get_attr"))):
        constants.append(program.constants[str(node.target)])
        with program.before(node):
            given = program.add_input(node.name, ir.val(node))
        ir.notes(given).role = "constant"
        node.replace_all_uses_with(given)
        program.graph.erase_node(node)
    return constants
