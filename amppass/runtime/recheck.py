"""Captures a step again now and then, in case it reads a changing value that no guard covers."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch

from amppass import ir
from amppass.capture import History, Request, Trace, capture
from amppass.ir.structure import calls_in
from amppass.options import Options

# A trace is checked on these of its uses. From then on the intervals double, and a check is left
# out if it would take more than this share of the time since the trace was made.
FIRST_CHECKS, SHARE_OF_TIME = (10, 100), 0.005


class Recheck:
    def __init__(self, history: History, seconds: float) -> None:
        """`history` has just made the trace, in so many seconds."""
        self._history, self._seconds = history.frozen(), seconds
        self._start, self._spent = time.monotonic(), 0.0
        self._uses, self._next = 0, FIRST_CHECKS[0]

    def is_due(self) -> bool:
        """Counts one use of the trace."""
        self._uses += 1
        if self._uses < self._next:
            return False
        self._next = next((use for use in FIRST_CHECKS if use > self._uses), 2 * self._uses)
        budget = SHARE_OF_TIME * (time.monotonic() - self._start)
        return self._uses in FIRST_CHECKS or self._spent + self._seconds <= budget

    def difference(
        self, trace: Trace, function: Any, request: Request, options: Options
    ) -> str | None:
        """The line at which a new trace first differs from this one, whose guards hold."""
        # An opaque call is really made, so it must lie on the path that the data takes.
        answers = request.known if trace.program.find(ir.opaque) else trace.assumed
        start = time.monotonic()
        try:
            fresh = capture(function, request.answered(answers), options, self._history.frozen())
        except Exception:  # the answers may be wrong for this batch
            return None
        finally:
            self._seconds = time.monotonic() - start
            self._spent += self._seconds
        if fresh.assumed != trace.assumed or fresh.raises:
            return None
        for old, new in itertools.zip_longest(_contents(trace), _contents(fresh)):
            if old is None or new is None or not _is_same(old[0], new[0]):
                return (new or old)[1]
        # A trace does not see an assignment of what a slot holds already, as it may by now.
        for slot, literals in fresh.assigned_literals.items():
            earlier = [text for text, _ in trace.assigned_literals.get(slot, ())]
            if literals and earlier[-len(literals) :] != [text for text, _ in literals]:
                return literals[0][1]
        return None


def _contents(trace: Trace) -> Iterator[tuple[Any, str]]:
    """All that the trace has taken from Python, each with its line."""
    program = trace.program
    nodes = [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]
    for node, call in calls_in(program.inputs, nodes).items():
        if node.op == "call_function":
            yield call, ir.line_of(node)
        elif ir.dtype_of(node):
            yield program.constants[str(node.target)], ir.line_of(node)
    yield from trace.literals


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        is_alike = (old.shape, old.dtype) == (new.shape, new.dtype)
        return is_alike and torch.allclose(old, new, 0, 0, equal_nan=True)
    return type(old) is type(new) and old == new
