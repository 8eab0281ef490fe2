"""Compiles the pieces of a graph that has been cut, and calls them from Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir, symbols
from amppass.ir import Program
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
        run = dataclasses.replace(compiler, config=config, part=part).compile(body.program.copy())
        return _with_dense_outputs(
            run, [symbols.dim_order(ir.val(n)) for n in body.program.outputs]
        )

    return lower


def _with_dense_outputs(run: _torch.Boxed, orders: list[list[int]]) -> _torch.Boxed:
    """The next piece is compiled for these orders in memory, and Inductor may choose others.

    It chooses the same in every call, so the first one shows what to copy.
    """
    wrong: list[int] | None = None

    def run_and_lay_out(inputs: list[Any]) -> Sequence[Any]:
        nonlocal wrong
        results = list(run(inputs))
        if wrong is None:
            wrong = [i for i, x in enumerate(results) if not x.permute(orders[i]).is_contiguous()]
        for i in wrong:
            x = results[i]
            dense = torch.empty_permuted(x.shape, orders[i], dtype=x.dtype, device=x.device)
            results[i] = dense.copy_(x)
        return results

    return run_and_lay_out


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
    run = program.by_ops()

    def run_and_count_writes(inputs: list[Any]) -> Sequence[Tensor]:
        results = run(inputs)
        torch.autograd.graph.increment_version([inputs[place] for place in places])
        return results

    return run_and_count_writes, pieces
