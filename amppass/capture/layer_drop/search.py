"""Finds which values a skipped layer leaves out, and what takes the place of its results.

One trace runs every layer, and two skip every other one. A value that one of those lacks belongs to
a layer. Where a call has another operand there, a layer's result has been replaced. A fourth trace
skips two layers in three, and must be what those findings predict.
"""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Callable, Container

from amppass.capture.base import LayerPlan, OpKey
from amppass.capture.layer_drop.survey import Branch, Survey

# Fewer branches on one line have few enough paths to trace each, which also skips the work.
MIN_LAYERS = 3
_Skips = Callable[[int], bool]
_PATTERNS: list[_Skips] = [lambda n: n % 2 == 0, lambda n: n % 2 == 1, lambda n: n % 3 > 0]


def lines_to_merge(survey: Survey, varying: Container[str]) -> dict[str, bool]:
    """Each with the answer that runs its layer. The lines in `varying` have led to retraces."""
    by_line = collections.defaultdict(list)
    for branch in survey.branches if survey.is_sound else ():
        by_line[branch.line].append(branch)
    return {
        line: _answer_that_runs(branches[:-1])
        for line, branches in by_line.items()
        if len(branches) >= MIN_LAYERS and any(each.work for each in branches[:-1])
        if line in varying or all(each.is_drawn for each in branches)
        if not any(each.is_fixed for each in branches)
    }


def _answer_that_runs(branches: list[Branch]) -> bool:
    answers = {each.answer for each in branches}
    return max(answers, key=lambda a: statistics.mean(b.work for b in branches if b.answer == a))


def plan_for(
    runs_on: dict[str, bool], survey_of: Callable[[LayerPlan], Survey]
) -> LayerPlan | None:
    """None if the branches do more than to skip layers."""
    whole = survey_of(LayerPlan(runs_on, skips=lambda _: False))
    inside, stand_ins = set[OpKey](), dict[OpKey, OpKey]()
    for skips in _PATTERNS:
        part = survey_of(LayerPlan(runs_on, skips))
        lacking = whole.calls.keys() - part.calls.keys()
        if skips is not _PATTERNS[-1]:
            inside |= lacking
            stand_ins |= _replaced(whole, part, lacking)
        is_as_predicted = lacking == {key for key in inside if key.branch > 0 and skips(key.branch)}
        if not (is_as_predicted and _agree(whole, part, lacking, stand_ins)):
            return None
    values = frozenset(key for key, call in whole.calls.items() if not call.is_view)
    return LayerPlan(runs_on, None, values, frozenset(inside), stand_ins)


def _replaced(whole: Survey, part: Survey, lacking: set[OpKey]) -> dict[OpKey, OpKey]:
    return {
        result: other
        for key in whole.calls.keys() & part.calls.keys()
        for result, other in zip(whole.calls[key].operands, part.calls[key].operands, strict=False)
        if result and other and result in lacking
    }


def _agree(whole: Survey, part: Survey, lacking: set[OpKey], stand_ins: dict[OpKey, OpKey]) -> bool:
    """Whether the one trace is the other, without these values."""

    def in_its_place(key: OpKey | None) -> OpKey | None:
        while key in lacking and key in stand_ins:
            key = stand_ins[key]
        return key

    def without(survey: Survey) -> Survey:
        return dataclasses.replace(survey, branches=[], calls={}, parameters={})

    for key, call in part.calls.items():
        if key not in whole.calls or call.constants != whole.calls[key].constants:
            return False
        expected = list(map(in_its_place, whole.calls[key].operands))
        # A parameter that has been updated has no key.
        if len(expected) != len(call.operands) or any(
            a and a != b for a, b in zip(expected, call.operands, strict=True)
        ):
            return False
    for path, each in whole.parameters.items():
        is_updated = path in part.parameters and part.parameters[path].is_updated
        is_idle = bool(each.readers) and each.readers <= lacking
        if is_updated != (each.is_updated and not (is_idle and each.starts_empty)):
            return False
    lines = [[branch.line for branch in survey.branches] for survey in (whole, part)]
    return whole.is_sound and without(whole) == without(part) and lines[0] == lines[1]
