"""`amppass.compare` and `step.audit`, which measure a batch outside any call of the step.

The step is captured afresh, with a history of its own, so that later calls trace as before.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from amppass import ir
from amppass.audit.graphs import GradientGraph, GradientGraphs, parameter_gradients
from amppass.audit.interpreter import OpFailed, WrongGuess
from amppass.capture import History, Miss, Request, Trace, capture
from amppass.errors import AmpError
from amppass.lowering.one_run import a_third
from amppass.report import Audit, Comparison, Row
from amppass.runtime.inputs import Inputs
from amppass.runtime.ranks import shared_plan
from amppass.runtime.runner import Runner
from amppass.runtime.state import State

T = TypeVar("T")
# By parameter: its gradient in each backward pass that reaches it.
Gradients = dict[str, list[Tensor]]


class _DryRun:
    def __init__(self, runner: Runner, function: Any, request: Request) -> None:
        self._runner, self._function, self._request = runner, function, request
        self._history = History()
        self._first = self._capture([])
        self.program, self.dtype = self._first[1].program, self._first[0].dtype

    def _capture(self, answers: list[int]) -> tuple[GradientGraphs, Trace, Sequence[Any]]:
        request = self._request.answered(answers)
        options = dataclasses.replace(
            self._runner.options, accumulation_steps=1, process_group=None
        )
        trace = capture(self._function, request, options, self._history)
        fetched = trace.fetch(self._function, request)
        if isinstance(fetched, Miss):
            name = self._runner.name
            raise AmpError(f"Something changed while {name} was being traced: {fetched}.")
        budget, last = self._runner.budget, self._runner.last
        goal = last.launcher.goal if last else a_third
        if budget and budget.limit:
            goal = lambda *_: budget.limit  # noqa: E731
        return GradientGraphs(trace.program, options, goal), trace, fetched

    def following_branches(
        self, run: Callable[[GradientGraphs, Trace, Sequence[Any], int], T]
    ) -> T:
        """`run` is also given how many of the trace's branches are known to be right."""
        captured, trusted = self._first, 0
        while True:
            try:
                result = run(*captured, trusted)
            except WrongGuess as wrong:
                captured, trusted = self._capture(wrong.answers), len(wrong.answers)
                continue
            except OpFailed as failure:
                raise failure.error from None
            if error := captured[1].raises:
                raise error
            return result


def audit_now(runner: Runner, function: Any, request: Request) -> Audit:
    run, state, group = (
        _DryRun(runner, function, request),
        runner.state,
        runner.options.process_group,
    )
    report = Audit(run.dtype, state.audits.calls + 1, left_out="nothing runs in 16 bits")
    is_narrow = run.dtype in ir.HALF_DTYPES or runner.options.fp8
    if not (is_narrow or runner.options.compact_state):
        return report
    runner.choose_scale(run.program.default_dtype)
    try:
        report = run.following_branches(runner.auditor.audit) if is_narrow else report
        if runner.options.compact_state:
            made = run.following_branches(lambda _, *call: runner.auditor.audit_state(*call[:2]))
            report = dataclasses.replace(report, repairs=(*report.repairs, *made))
    finally:  # the other ranks wait for this one
        groups = dict.fromkeys([*run.program.groups, *([group.group_name] if group else [])])
        state.plan = shared_plan(state.plan, groups, run.program.device)
    runner.auditor.warn()
    return report


def compare_gradients(runner: Runner, function: Any, request: Request) -> Comparison:
    run, state = _DryRun(runner, function, request), runner.state
    # Before the first call, the step has only guessed its device, and so its kind of scale.
    initial = State()
    initial.use_scale(runner.options.scale_for(run.dtype))
    holder = state if state.scaling == initial.scaling else initial
    scale = holder.on(holder.device)["loss_scale"].item()

    def gradients(pick: Callable[[GradientGraphs], GradientGraph]) -> Gradients:
        """Each precision takes the branches that its own values lead to."""

        def collect(graphs: GradientGraphs, trace: Trace, fetched: Any, trusted: int) -> Gradients:
            graph = pick(graphs)
            inputs = Inputs(trace, graph.program).for_dry_run(fetched, state, scale)
            return _gradients(graph, inputs, trusted)

        return run.following_branches(collect)

    exact = gradients(lambda graphs: graphs.exact)
    mixed = gradients(lambda graphs: graphs.as_trained(state.plan))
    if not (exact or mixed):
        raise AmpError(
            f"There is nothing to compare: for these arguments, {runner.name} uses no gradient of "
            "a parameter."
        )
    rows = [_row(name, exact.get(name, []), mixed.get(name, [])) for name in exact | mixed]
    return Comparison.worst_first(rows, run.dtype, None if initial.scaling == "none" else scale)


def _gradients(graph: GradientGraph, inputs: list[Any], trusted: int) -> Gradients:
    """They wait on the host, where there is more room."""
    wanted, found = set(parameter_gradients(graph.program)), collections.defaultdict(list)

    def keep(node: fx.Node, value: Any) -> Any:
        if node in wanted:
            found[ir.notes(node).parameter].append(value.to("cpu", copy=True))
        return value

    graph.run(inputs, keep, trusted)
    return found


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
