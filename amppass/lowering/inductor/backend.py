"""Hands a graph to Inductor, with the settings that suit it, and makes a callable of the result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from amppass import _torch, ir, progress
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.ir.structure import structure_of
from amppass.lowering.cpu.overflow_checks import watch_settings
from amppass.lowering.cpu.threads import thread_settings
from amppass.lowering.cpu.update_drivers import ForEachParameter
from amppass.lowering.cuda import graphs
from amppass.lowering.cuda.addresses import Addresses
from amppass.lowering.cuda.settings import cuda_settings
from amppass.lowering.inductor.bodies import CompiledBody, Lower, compile_bodies, handing_through
from amppass.lowering.inductor.compiler import Compiler
from amppass.lowering.inductor.generators import thread_generator_states, with_generators
from amppass.lowering.inductor.pieces import calling_pieces, piece_compiler
from amppass.lowering.repeats.outline import outline
from amppass.options import Options
from amppass.pass_manager import PassManager, Stage, Stages
from amppass.verify import Form

_Compiled = tuple[_torch.Boxed, list[CompiledBody]]
_SETTINGS = {
    # Kernels are named after the nodes of `step.graph` in them, so that a profile can be read.
    "cpp.descriptive_names": "torch",
    "triton.descriptive_names": "torch",
}

# Under a budget or with shards, memory must be freed where the graph says. Inductor would move the
# weights' gradients down to the update, and keep a dead buffer for a later one of its size.
_THRIFTY_SETTINGS = {"reorder_for_locality": False, "allow_buffer_reuse": False}


class Inductor:
    """Compiles the graphs of one step. Traces that differ in their guards alone share a compile."""

    fuses = True

    def __init__(self, options: Options, name: str, on_recompile: Callable[[str], None]) -> None:
        self._options, self._name, self._on_recompile = options, name, on_recompile
        self._compiled: dict[tuple[str, bool], _Compiled] = {}

    def _config(self) -> dict[str, Any]:
        return _SETTINGS | _torch.inductor_config(self._options.mode, self._options.options)

    def require_toolchain(self, program: Program) -> None:
        """Asked before the first call runs, though that call may not need Inductor yet."""
        if program.device.type == "cpu" and not _torch.has_cpp_compiler(self._config()):
            raise AmpError(
                "Inductor needs a C++ compiler on the CPU, and found none that works. Install g++ "
                'or clang++, point the CXX variable at one, or pass backend="eager".'
            )

    @progress.stage(progress.REWRITING)
    def compile(self, program: Program, stages: Stages, is_trimmed: bool = False) -> _torch.Boxed:
        # Inductor's graphs can hold no Python object.
        manager = PassManager(program, Form.KERNELS)
        constants = manager.apply(_constants_to_inputs)
        generators = manager.apply(thread_generator_states)
        if (key := (structure_of(program), is_trimmed)) not in self._compiled:
            config = _settings_for(program, is_trimmed) | self._config()
            compiler = Compiler(self._name, config, stages["inductor"], self._on_recompile)
            self._compiled[key] = self._compile(manager, stages["kernels"], compiler)
        run = with_generators(self._compiled[key][0], generators)
        # The graph knows its bodies by their keys alone, so the callable keeps them alive.
        bodies = self._compiled[key][1]
        return (lambda inputs, _=bodies: run(inputs + constants)) if constants or bodies else run  # type: ignore[misc]

    def _compile(self, manager: PassManager, kernels: Stage, compiler: Compiler) -> _Compiled:
        program, static = manager.program, graphs.static_inputs(manager.program)
        is_replayed = program.device.type == "cuda" and compiler.config.get("triton.cudagraphs")
        addresses = Addresses(program, static) if is_replayed else None
        manager.run_stage(kernels)
        lower: Lower = partial(self._compile_body, compiler)
        settings = repr(sorted(compiler.config.items()))
        bodies = manager.apply(partial(compile_bodies, lower=lower, settings=settings))
        if addresses:
            manager.run(graphs.split_at_grouped_loops)
        # A CUDA graph is recorded from one graph of Inductor's, which calls what repeats.
        is_cut = outline(program, graphs.is_worth_a_call if addresses else lambda *_: True)
        lower = piece_compiler(program, compiler)
        if not addresses:
            if not is_cut:
                return compiler.compile(program), bodies
            run, pieces = calling_pieces(program, lower, settings)
            return run, bodies + pieces
        bodies += compile_bodies(program, lower, settings)
        run = graphs.released_with_groups(compiler.compile(program, static), program)
        return addresses.keeping(graphs.with_own_outputs(run, program)), bodies

    def _compile_body(self, compiler: Compiler, body: ir.Body) -> _torch.Boxed:
        if isinstance(body.driver, ForEachParameter):
            return compiler.compile_for_lengths(body.program, body.driver.lengths)
        # Its kernels are recorded in the CUDA graph of the step, if there is one.
        config = cuda_settings(body.program) | self._config() | {"triton.cudagraphs": False}
        return handing_through(body.program, dataclasses.replace(compiler, config=config).compile)


def _settings_for(program: Program, is_trimmed: bool) -> dict[str, Any]:
    config = watch_settings(program) | thread_settings(program) | cuda_settings(program)
    # It would move every all-reduce behind the last matmul, and an opaque call from its place.
    if program.exchanges or program.find(ir.opaque):
        config["reorder_for_peak_memory"] = False
    # It would make the weights' gradients last, long after their operands have left the cache.
    if program.device.type == "cpu":
        config["reorder_for_locality"] = False
    return config | (_THRIFTY_SETTINGS if is_trimmed or program.is_sharded else {})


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
