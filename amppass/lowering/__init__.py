"""Turns a rewritten graph into a callable."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, symbols
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.lowering.aliases import with_separate_outputs
from amppass.lowering.emulation import emulate_half_ops, keep_roundings
from amppass.lowering.generators import thread_generator_states, with_generators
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


@dataclasses.dataclass
class _Compiled:
    run: Runner
    # Inductor may assume more of the sizes than the trace does.
    assumed: symbols.Symbols
    # For each of those symbols: an input, and a dimension unless the input is an int.
    places: list[tuple[int, int | None]]

    def fits(self, inputs: Sequence[Any]) -> bool:
        sizes = [inputs[i] if dim is None else inputs[i].shape[dim] for i, dim in self.places]
        return self.assumed.violated(sizes) is None


class Inductor:
    """Compiles the graphs of one step. Traces that differ in their guards alone share a compile."""

    def __init__(self, options: Options, name: str, on_recompile: Callable[[str], None]) -> None:
        self._options, self._name, self._on_recompile = options, name, on_recompile
        self._compiled: dict[str, list[_Compiled]] = {}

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
        generators = thread_generator_states(program)
        versions = self._compiled.setdefault(_structure(program), [])
        if not versions:
            versions.append(self._compile(program, None))

        def run_any_size(*inputs: Any) -> Sequence[Any]:
            version = next((version for version in versions if version.fits(inputs)), None)
            if version is None:
                self._on_recompile("the sizes have left the range that Inductor compiled for")
                versions.append(version := self._compile(program, inputs))
            return version.run(*inputs)

        run = with_generators(run_any_size if versions[0].places else versions[0].run, generators)
        return (lambda *inputs: run(*inputs, *constants)) if constants else run

    def _compile(self, rewritten: Program, real: Sequence[Any] | None) -> _Compiled:
        program, start = rewritten.copy(), time.perf_counter()
        size = len(program.graph.nodes)
        level = logging.WARNING if size > LONG_COMPILE_NODES else logging.INFO
        logger.log(level, "amppass: compiling %s (%d nodes) with Inductor ...", self._name, size)
        emulate_half_ops(program, fused=True)
        keep_roundings(program)
        compute_scalars_once(program)
        inputs, assumed, places = _example_inputs(program, real)
        try:
            with torch.no_grad(), _torch.DisableAutocast():
                run = _torch.inductor_compile(_labelled_module(program), inputs, self._config())
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise AmpError(
                f"Inductor could not compile {self._name}: {type(error).__name__}: {cause}\n"
                'This call has changed nothing. backend="eager" runs the same graph without it.'
            ) from error
        logger.log(level, "amppass: compiled %s in %.0f s", self._name, time.perf_counter() - start)
        return _Compiled(with_separate_outputs(run, rewritten.outputs), assumed, places)


def _example_inputs(
    program: Program, real: Sequence[Any] | None
) -> tuple[list[Any], symbols.Symbols, Any]:
    """Fake inputs with symbols of their own: what Inductor assumes stays with its result."""
    fresh = Program()
    assumed, places = symbols.Symbols(fresh.shape_env), []
    made: dict[Any, torch.SymInt] = {}

    def size(old: Any, position: int, dim: int | None) -> Any:
        if not isinstance(old, torch.SymInt) or symbols.expression(old).is_number:
            return int(old)
        if symbols.expression(old) not in made:
            now = (
                old.node.hint
                if real is None
                else real[position]
                if dim is None
                else real[position].shape[dim]
            )
            made[symbols.expression(old)] = assumed.new(now)
            places.append((position, dim))
        return made[symbols.expression(old)]

    def example(position: int, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return size(value, position, None)
        if not any(isinstance(n, torch.SymInt) for n in value.shape):
            return fresh.fake_like(value)
        shape = [size(n, position, dim) for dim, n in enumerate(value.shape)]
        with fresh.fake_mode:
            return torch.empty_permuted(
                shape, symbols.dim_order(value), dtype=value.dtype, device=value.device
            )

    return [example(i, ir.val(node)) for i, node in enumerate(program.inputs)], assumed, places


def _labelled_module(program: Program) -> fx.GraphModule:
    for node in program.graph.nodes:
        del node.meta["val"]  # it belongs to the trace's symbols
        label = "cast" if node.target is _torch.rounded else _torch.op_name(node.target).strip("_")
        if label and node.target is not _torch.materialized and not ir.is_view(node):
            node.meta["source_fn_stack"] = [(node.name, label)]
    return program.module()


def _constants_to_inputs(program: Program) -> list[Any]:
    constants = []
    for node in filter(ir.dtype_of, list(program.graph.find_nodes(op="get_attr"))):
        constants.append(program.constants[str(node.target)])
        node.replace_all_uses_with(program.add_input(node.name, ir.val(node)))
        program.graph.erase_node(node)
    return constants


def _structure(program: Program) -> str:
    """Equal for two graphs that differ in their names alone."""
    index = {node: position for position, node in enumerate(program.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op == "placeholder":
            value = ir.val(node)
            return (value, value.stride()) if isinstance(value, torch.Tensor) else value
        return node.target, fx.map_arg((node.args, node.kwargs), lambda arg: f"%{index[arg]}")

    return repr(list(map(describe, index)))
