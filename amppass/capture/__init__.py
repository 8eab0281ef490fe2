"""Turns a Python function into a functional graph, with guards before it and effects after it.

The layers are `base`, `guards`, `recording`, `symbolic`, `state`, `replay`, `opaque` and `rules`,
and each imports only those before it. `parts` builds the objects of the layers below `rules`, and
`tracer` runs the step under them. `layer_drop` has one trace serve whichever layers a step skips.
"""

from __future__ import annotations

from typing import Any

from amppass.capture.base import History, LayerPlan, Restart, active_rules, is_capturing, refuse
from amppass.capture.guards import Miss
from amppass.capture.layer_drop import Survey, lines_to_merge, plan_for
from amppass.capture.opaque import Host
from amppass.capture.replay import CallValues, Effect, When
from amppass.capture.symbolic import AS_A_FORMAT
from amppass.capture.tracer import Request, Trace, Tracer
from amppass.options import Options


def note_window() -> None:
    """Called in a step whose gradients are summed in `.grad`: an overflow drops the whole sum."""
    if rules := active_rules():
        rules.accumulates_in_grad = True


def capture(function: Any, request: Request, options: Options, history: History) -> Trace:
    """Trace one call, changing nothing."""
    trace = _capture(function, request, options, history)
    if plan := history.layer_plan:
        if trace.survey.is_sound:
            return trace
        runs_on = dict(plan.runs_on)
    else:
        varying = {line for line, paths in history.wrong_guesses.items() if len(paths) > 1}
        found = lines_to_merge(trace.survey, varying)
        runs_on = {line: found[line] for line in found.keys() - history.unmergeable}
        if not runs_on or trace.raises or history.is_frozen:
            return trace
    common = min(branch.assumed for branch in trace.survey.branches if branch.line in runs_on)

    def afresh(given: History) -> Trace:
        request.journal.keep_answers(common)
        return _capture(function, request, options, given)

    def survey_of(probe: LayerPlan) -> Survey:
        twin, known = history.frozen(), set(request.journal.entries)
        twin.layer_plan = probe
        try:
            return afresh(twin).survey
        except Exception:  # it has been sent along a path that it may never take
            return Survey([], is_sound=False)
        finally:
            request.journal.forget([key for key in request.journal.entries if key not in known])

    history.layer_plan = plan_for(runs_on, survey_of)
    if history.layer_plan and (merged := afresh(history)).survey.is_sound:
        return merged
    history.layer_plan = None
    history.unmergeable |= runs_on.keys()
    return afresh(history)


def _capture(function: Any, request: Request, options: Options, history: History) -> Trace:
    concrete, history.tried, history.on_trial = set(history.concrete), [], None
    while True:
        structure = history.structure()
        try:
            trace = Tracer(function, request, options, history).trace()
        except Restart as restart:  # each rules out a stand-in or clears one, so this ends
            history.concrete.update(restart.args)
            if history.structure() != structure:
                request.journal.void_answers()
            continue
        except BaseException:
            history.concrete = concrete
            raise
        if trace.raises:  # so the stand-ins were not to blame
            history.concrete = concrete
        elif trace.lengths:
            _require_no_width(trace, function, request, options, history.frozen())
        return trace


def _require_no_width(
    trace: Trace, function: Any, request: Request, options: Options, history: History
) -> None:
    history.has_short_tokens = True
    try:
        short = Tracer(function, request.answered(trace.assumed), options, history).trace().lengths
    except (Exception, Restart):  # it has done something else with a token, which is not a width
        return
    for (length, line), (other, _) in zip(trace.lengths, short, strict=False):
        if length != other and len(short) == len(trace.lengths):
            refuse(
                "The step gives a width to a string that holds a value from the graph.",
                AS_A_FORMAT,
                line,
            )
