"""One batch in fp32 and in mixed precision, for its gradients alone.

The step is captured afresh, with a history of its own, so that later calls trace as they would
have. The graph then loses its writes and its collectives, which leaves a pure function.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from amppass import _torch, ir, pipeline
from amppass.capture import History, Miss, Request, Trace, capture
from amppass.errors import AmpError
from amppass.lowering.eager import lower_eagerly
from amppass.lowering.inductor.backend import ROUNDING_REWRITES
from amppass.options import Options
from amppass.pass_manager import PassManager
from amppass.randomness import RandomState
from amppass.report import Comparison, Row
from amppass.runtime.inputs import Inputs
from amppass.runtime.runner import Runner
from amppass.runtime.state import State

# By parameter: its gradient in each backward pass that reaches it.
Gradients = dict[str, list[Tensor]]


class _WrongGuess(Exception):
    """A branch has gone another way. The argument is the true answers, up to that one."""


def compare_gradients(runner: Runner, function: Any, request: Request) -> Comparison:
    options = dataclasses.replace(runner.options, accumulation_steps=1, process_group=None)
    run = _DryRun(runner, function, request, options)
    dtype = options.dtype_on(run.device)
    in_fp32 = dataclasses.replace(options, dtype=torch.float32, loss_scale=None, retries=0)
    exact, mixed = run.gradients(in_fp32), run.gradients(options)
    if not (exact or mixed):
        raise AmpError(
            f"There is nothing to compare: for these arguments, {runner.name} uses no gradient of "
            "a parameter."
        )
    rows = [_row(name, exact.get(name, []), mixed.get(name, [])) for name in exact | mixed]
    scale = run.state["loss_scale"].item() if options.scale_for(dtype) else None
    return Comparison.worst_first(rows, dtype, scale)


class _DryRun:
    def __init__(self, runner: Runner, function: Any, request: Request, options: Options) -> None:
        self._runner, self._function, self._request = runner, function, request
        self._options = options
        self._trace = self._capture([])
        self.device = self._trace.program.device
        # Before the first call, the step has only guessed its device, and so its kind of scale.
        initial = State()
        initial.use_scale(options.scale_for(options.dtype_on(self.device)))
        state = runner.state if runner.state.scaling == initial.scaling else initial
        self.state = {key: x.to(self.device) for key, x in state.on(state.device).items()}

    def _capture(self, answers: list[int]) -> Trace:
        request = dataclasses.replace(self._request, answers=answers)
        return capture(self._function, request, self._options, History())

    def gradients(self, options: Options) -> Gradients:
        """Each precision takes the branches that its own values lead to."""
        trace, trusted = self._trace, 0
        while True:
            program = _rewritten(trace.program, options, self._runner.state.widened)
            names = _return_gradients(program, trusted)
            inputs = self._inputs(trace, program)
            try:
                with RandomState(program).preserved(), torch.no_grad(), _torch.DisableAutocast():
                    outputs = lower_eagerly(program)(inputs)
            except _WrongGuess as wrong:
                trace, trusted = self._capture(wrong.args[0]), len(wrong.args[0])
                continue
            if trace.raises:
                raise trace.raises
            gradients = collections.defaultdict(list)
            for name, gradient in zip(names, outputs, strict=True):
                gradients[name].append(gradient)
            return gradients

    def _inputs(self, trace: Trace, program: ir.Program) -> list[Any]:
        fetched = trace.check(self._function, self._request.args, self._request.kwargs)
        if isinstance(fetched, Miss):
            name = self._runner.name
            raise AmpError(f"Something changed while {name} was being traced: {fetched}.")
        return Inputs(trace, program).for_dry_run(fetched, self._runner.state, self.state)


def _rewritten(captured: ir.Program, options: Options, widened: frozenset[str]) -> ir.Program:
    """After the passes that shape a gradient, and with kernels for attention."""
    program = captured.copy()
    _keep_to_this_rank(program)
    for node in filter(ir.is_random, program.find(ir.attention)):
        # Each dtype would get another fused kernel, and each of those draws its own way.
        ir.notes(node).attention_backends = [SDPBackend.MATH]
    stages = pipeline.stages_for(program, options, widened=widened)
    shaping = pipeline.up_to(stages, "average") | {"attention": stages["attention"]}
    program = pipeline.rewrite(program, shaping)
    if options.backend == "inductor":
        PassManager(program, is_lowering=True).run(*ROUNDING_REWRITES)
    return program


def _keep_to_this_rank(program: ir.Program) -> None:
    """An exchange gives back what this rank would have sent, as it does during capture."""
    for node in program.nodes:
        if node.target is ir.collectives.all_gather_into_tensor.default:
            with program.before(node):
                program.replace_uses(node, ir.aten.repeat.default, node.args[0], [node.args[1]])
            program.graph.erase_node(node)
        elif node.target is ir.average or ir.is_collective(node):
            program.bypass(node)


def _return_gradients(program: ir.Program, trusted: int) -> list[str]:
    """Cut the graph down to its parameters' gradients. Returns the parameter of each output."""
    gradients = sorted(node for node in program.find(ir.gradient) if ir.notes(node).parameter)
    end = max(gradients, default=program.output)
    # A draw that no gradient needs still moves the generator for those that follow it.
    needed = [node for node in program.nodes if ir.is_random(node) and node < end]
    answers = [answer for _, answer in program.assumptions]
    for index, (node, _) in enumerate(program.assumptions):
        if index >= trusted and node < end:
            with program.after(node):
                needed.append(program.add(_check_branch, (node, answers[: index + 1]), {}, None))
    program.reduce_to(gradients, needed)
    return [ir.notes(node).parameter for node in gradients]


def _check_branch(seen: Tensor, answers: list[int]) -> None:
    if int(seen) != answers[-1]:
        raise _WrongGuess([*answers[:-1], int(seen)])


def _row(parameter: str, exact: list[Tensor], mixed: list[Tensor]) -> Row:
    want, got = _joined(exact), _joined(mixed)
    if want.shape != got.shape:  # the two runs took different branches
        size, device = max(len(want), len(got)), (want if len(want) else got).device
        want, got = (F.pad(x.to(device), (0, size - len(x))) for x in (want, got))
    norm, distance = (torch.linalg.vector_norm(x).item() for x in (want, got - want))
    if not math.isfinite(norm):
        error = math.nan
    elif not math.isfinite(distance) or (distance and not norm):
        error = math.inf
    else:
        error = distance / norm if distance else 0.0
    lost = int(((want != 0) & (got == 0)).sum())
    return Row(parameter, error, lost / max(int(want.count_nonzero()), 1), norm)


def _joined(gradients: list[Tensor]) -> Tensor:
    """In 64 bits, where the square of a tiny gradient is not lost."""
    flat = torch.cat([x.flatten() for x in gradients]) if gradients else torch.empty(0)
    return flat.to(torch.promote_types(flat.dtype, torch.float64))
