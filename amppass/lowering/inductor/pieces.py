"""Compiles the pieces of a graph that has been cut, and calls them from Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir, progress
from amppass.ir import Program
from amppass.lowering.cuda.launch import compile_kernels, launch_from_python
from amppass.lowering.inductor.bodies import CompiledBody, Lower, compiled
from amppass.lowering.inductor.compiler import Compiler
from amppass.lowering.repeats.pieces import written_by


def piece_compiler(program: Program, compiler: Compiler) -> Lower:
    """For the bodies that `outline` has made."""
    bodies = list(dict.fromkeys(map(ir.body_of, program.find(ir.call))))
    # Their kernels are recorded in the CUDA graph of the step, if there is one.
    config = compiler.config | {"triton.cudagraphs": False}

    def lower(body: ir.Body) -> _torch.Boxed:
        part = f"part {bodies.index(body) + 1} of {len(bodies)}, "
        # The next piece is compiled for dense operands.
        own = dataclasses.replace(compiler, config=config, part=part, has_dense_outputs=True)
        return own.compile(body.program.copy())

    return lower


def calling_pieces(
    program: Program, lower: Lower, settings: str
) -> tuple[_torch.Boxed, list[CompiledBody]]:
    """The graph holds only calls, launches and views, which leave Inductor nothing to fuse."""
    pieces = []
    for holder in program.graph.find_nodes(op="get_attr"):
        pieces.append(compiled(ir.val(holder), lower, settings))
        program.constants[str(holder.target)] = lambda *xs, run=pieces[-1].run: run(list(xs))
    written = {base for node in program.nodes for base in written_by(node)}
    places = [place for place, node in enumerate(program.inputs) if node in written]
    with progress.stage(progress.COMPILING):
        compile_kernels(program)
    launch_from_python(program)
    run = program.by_ops()

    def run_and_count_writes(inputs: list[Any]) -> Sequence[Tensor]:
        results = run(inputs)
        torch.autograd.graph.increment_version([inputs[place] for place in places])
        return results

    return run_and_count_writes, pieces
