"""Compiles one graph with Inductor, and again when its sizes leave the range compiled for."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from amppass import _torch, ir, progress, symbols
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.lowering.cuda.launch import compile_kernels
from amppass.lowering.inductor.failures import NOTHING_RUNS, RUNS_BY_OPS, describe_failure
from amppass.lowering.inductor.outputs import Outputs
from amppass.lowering.inductor.sizes import has_sizes_from_data
from amppass.pass_manager import PassManager, Stage

logger = logging.getLogger(__name__)

# Inductor takes about ten seconds for a graph of this many nodes on two cores.
LONG_COMPILE_NODES = 300


@dataclasses.dataclass
class _Version:
    run: _torch.Boxed
    # Inductor may assume more of the sizes than the trace does.
    assumed: symbols.Symbols
    places: list[symbols.SymbolSource]

    def sizes(self, inputs: Sequence[Any]) -> list[int]:
        return [place.read(inputs) for place in self.places]


@dataclasses.dataclass
class Compiler:
    name: str
    config: dict[str, Any]
    # What each graph goes through last.
    stage: Stage
    on_recompile: Callable[[str], None]
    # How a message says which of several graphs this is.
    part: str = ""
    has_dense_outputs: bool = False

    def compile(self, program: Program, static: Sequence[int] = ()) -> _torch.Boxed:
        versions = [self._version(program, static, None)]

        def run_any_size(inputs: list[Any]) -> Sequence[Any]:
            for version in versions:
                sizes = version.sizes(inputs)
                if version.assumed.violated(sizes) is None:
                    return version.run(inputs + sizes)
            self.on_recompile(_new_sizes(program, versions[-1], inputs))
            versions.append(version := self._version(program, static, inputs))
            return version.run(inputs + version.sizes(inputs))

        return run_any_size if versions[0].places else versions[0].run

    def compile_for_lengths(self, program: Program, lengths: set[int]) -> _torch.Boxed:
        """For a graph over flat tensors of one length. Nothing is left to check or to compile."""
        versions: list[_Version] = []
        runs = {}
        for length in sorted(lengths, reverse=True):
            like = [torch.empty(length, device="meta")] * len(program.inputs)
            fitting = (v for v in versions if v.assumed.violated(v.sizes(like)) is None)
            if not (version := next(fitting, None)):
                versions.append(version := self._version(program, (), like))
            runs[length] = version.run
        [place] = versions[0].places
        return lambda inputs: runs[length := place.read(inputs)]([*inputs, length])

    def _version(
        self, given: Program, static: Sequence[int], real: Sequence[Any] | None
    ) -> _Version:
        # Compiling uses a graph up, and one with fixed sizes is compiled once.
        program = given.copy() if given.shape_env.var_to_range else given
        size = len(given.graph.nodes)
        outputs = Outputs(given, self.has_dense_outputs)
        how_far = f"{self.part}{size:,} nodes"
        announce = partial(progress.announce, how_far, is_long=size > LONG_COMPILE_NODES)
        PassManager(program, self.stage.form).run_stage(self.stage)
        inputs, assumed, places = _example_inputs(program, real)
        try:
            with progress.stage(progress.COMPILING), torch.no_grad(), _torch.DisableAutocast():
                compile_kernels(program)
                module = _labelled_module(program)
                run = _torch.inductor_compile(module, inputs, self.config, static, announce)
        except Exception as error:
            # Many of Inductor's lowerings ask for the value of a size.
            if program is given or not has_sizes_from_data(given):
                raise AmpError(describe_failure(self.name, error, NOTHING_RUNS)) from None
            logger.warning("amppass: %s", describe_failure(self.name, error, RUNS_BY_OPS))
            # This version serves any sizes.
            run, assumed, places = given.copy().by_ops(), symbols.Symbols(Program().shape_env), []
        return _Version(outputs.mending(run), assumed, places)


def _new_sizes(program: Program, version: _Version, inputs: Sequence[Any]) -> str:
    nodes, shown = program.inputs, []
    for place in version.places:
        i, dim = place.position, place.dim
        name = (ir.notes(nodes[i]).source or "a size") + ("" if dim is None else f".shape[{dim}]")
        shown.append(f"{name} is now {place.length_in(inputs[i])}")
    line = ir.line_of(nodes[version.places[0].position])
    return f"{' and '.join(shown)}, outside the range that Inductor compiled for ({line})"


def _example_inputs(
    program: Program, real: Sequence[Any] | None
) -> tuple[list[Any], symbols.Symbols, list[symbols.SymbolSource]]:
    """Fake inputs with symbols of their own: what Inductor assumes stays with its result.

    The symbols become the last inputs, or its cache would not keep those assumptions.
    """
    fresh = Program()
    values = list(map(ir.val, program.inputs))
    assumed, places = symbols.Symbols(fresh.shape_env), symbols.places_of(values)
    made = {
        symbol: assumed.new(
            symbols.hint(place.length_in((real or values)[place.position])) // place.factor
        )
        for symbol, place in places.items()
    }

    def example(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return symbols.substituted(value, made)
        if not any(isinstance(n, torch.SymInt) for n in value.shape):
            return fresh.fake_like(value)
        with fresh.fake_mode:
            return symbols.dense_like(value, made)

    inputs = list(map(example, values))
    for symbol in made.values():
        program.add_input("size", symbol)
    return [*inputs, *made.values()], assumed, list(places.values())


def _labelled_module(program: Program) -> fx.GraphModule:
    for node in program.graph.nodes:
        del node.meta["val"]  # it belongs to the trace's symbols
        label = "cast" if node.target is _torch.rounded else _torch.op_name(node.target).strip("_")
        label = ir.notes(node).label or label
        if label and node.target is not _torch.materialized and not ir.is_view(node):
            node.meta["source_fn_stack"] = [(node.name, label)]
    return program.module()
