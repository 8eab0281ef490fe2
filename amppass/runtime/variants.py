"""The traces of one step: finding the one that fits a call, and making it if none does."""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amppass import ir, progress
from amppass.audit.graphs import parameter_gradients
from amppass.capture import Miss, Request, Trace, capture
from amppass.errors import AmpError, CaptureError
from amppass.options import Options
from amppass.passes.analysis.state_codes import codes_for
from amppass.report import Retrace
from amppass.runtime.launch import Launcher
from amppass.runtime.recheck import Recheck
from amppass.runtime.state import State
from amppass.runtime.warning import warn

logger = logging.getLogger(__name__)

# This many traces within this many calls are an error, and no more than this many are kept.
TRACE_LIMIT, RECENT_CALLS = 64, 4096
_WARN_AT = (10, 20, 40)


@dataclasses.dataclass(eq=False)
class Variant:
    trace: Trace
    options: Options
    absent: frozenset[tuple[str, int]]
    recheck: Recheck
    _launchers: dict[bool, Launcher] = dataclasses.field(default_factory=dict)
    _plan: ir.PrecisionPlan | None = None

    def __post_init__(self) -> None:
        # A call with no backward pass, such as an evaluation, leaves an open window as it is.
        self.trains = bool(parameter_gradients(self.trace.program))

    @functools.cached_property
    def _codes(self) -> dict[str, str]:
        return codes_for(self.trace.program)

    def launcher(self, accumulates: bool, state: State) -> Launcher:
        """The step's plan takes in what this trace shows of the optimizer's state."""
        if state.plan is not self._plan and self.options.compact_state:
            state.plan = state.plan.with_codes(self._codes)
        if (plan := state.plan) != self._plan:
            self._launchers = {}
        self._plan = plan
        if accumulates not in self._launchers:
            self._launchers[accumulates] = Launcher(self.trace, self.options, accumulates, plan)
        return self._launchers[accumulates]

    def unload(self) -> bool:
        """Free the rewritten graphs, and return whether there were any."""
        launchers, self._launchers = self._launchers, {}
        for launcher in launchers.values():
            launcher.unload()
        return bool(launchers)


class Variants:
    def __init__(
        self, name: str, options: Options, state: State, on_named: Callable[..., None]
    ) -> None:
        """`on_named` is called when a trace has named the tensors that it reaches."""
        self._on_named = on_named
        self._name, self._options, self._owned = name, options, state.owned
        self._history = state.history
        self._variants: list[Variant] = []  # the most recently used first
        self._recent: collections.deque[int] = collections.deque()
        self.retraces: collections.deque[Retrace] = collections.deque(maxlen=TRACE_LIMIT)
        self._stale_lines: set[str] = set()
        self.calls = self.trace_count = self.retrace_count = self._last_recompile = 0

    def find(
        self, function: Any, request: Request, *, is_checked: bool = False
    ) -> tuple[Variant, Sequence[Any]]:
        """A variant that fits, and what its guards have fetched."""
        answers, misses = request.known, []
        for position, variant in enumerate(self._variants):
            if variant.absent != request.absent or (
                answers and variant.trace.assumed[: len(answers)] != answers
            ):
                continue
            fetched = variant.trace.fetch(function, request)
            if not isinstance(fetched, Miss):
                if not is_checked and variant.recheck.is_due():
                    return self._find_after_recheck(variant, function, request)
                if position:
                    self._put_first(self._variants.pop(position))
                return variant, fetched
            misses.append(fetched)
        if self.prepare_optimizers():  # a checkpoint has been loaded into one
            return self.find(function, request)
        cause = self._cause(request, misses) if self._variants else ""
        if cause:
            self.note_retrace(cause)
        return self.trace(function, request, cause)

    def _find_after_recheck(
        self, variant: Variant, function: Any, request: Request
    ) -> tuple[Variant, Sequence[Any]]:
        with progress.stage(progress.TRACING, "once more, to check that it reads no stale value"):
            line = variant.recheck.difference(variant.trace, function, request, self._options)
        if line is None:
            return self.find(function, request, is_checked=True)
        self._variants.clear()  # the others hold the same value
        cause = f"it reads a value that has changed where amppass cannot see it ({line})"
        self.note_retrace(cause)
        if line not in self._stale_lines:
            self._stale_lines.add(line)
            warn(
                f"{self._name} is traced again, because {cause}. Earlier calls have used the old "
                "value, and the next change may go unnoticed too. Pass the value as an argument."
            )
        return self.trace(function, request, cause)

    def _cause(self, request: Request, misses: list[Miss]) -> str:
        if misses:
            return str(max(misses, key=lambda miss: miss.progress))
        *earlier, answer = request.known or [0]
        for trace in (variant.trace for variant in self._variants if request.known):
            guess = trace.assumed[len(earlier) : len(earlier) + 1]
            if trace.assumed[: len(earlier)] == earlier and guess not in ([], [answer]):
                return trace.questions[len(earlier)].change(guess[0], answer)
        if request.absent:
            name, _ = min(request.absent)
            cause = f"the window holds a gradient of {name}, and this call makes none"
        else:
            cause = "no trace has been kept for a call like this"
        return f"{cause} ({ir.line_of(self._variants[0].trace.program.output)})"

    def _put_first(self, variant: Variant) -> None:
        self._variants.insert(0, variant)
        if (self._options.dtype or variant.trace.program.default_dtype) == torch.float16:
            # An overflow may be why a call returns early, which ranks learn only if it trains.
            self._variants.sort(key=lambda each: bool(each.trace.assumed) and not each.trains)

    def _unload_first_traces(self) -> None:
        """One that creates optimizer state may never run again, and the next needs the memory."""
        first = (each for each in self._variants if each.trace.creates_optimizer_state)
        if sum(each.unload() for each in first):
            gc.collect()  # a graph is full of cycles

    def prepare_optimizers(self) -> bool:
        return self._owned.prepare_optimizers()

    def note_recompile(self, cause: str) -> None:
        """Each piece of a graph is compiled again by itself, and that counts once."""
        if self._last_recompile != self.calls:
            self._last_recompile = self.calls
            self.note_retrace(cause)

    def note_retrace(self, cause: str) -> None:
        recent = self._recent
        while recent and recent[0] < self.calls - RECENT_CALLS:
            recent.popleft()
        if len(recent) >= TRACE_LIMIT:
            raise CaptureError(
                f"{self._name} has been traced again {len(recent)} times within {RECENT_CALLS} "
                f"calls, and would be once more, because {cause}.\nPass what changes as a tensor, "
                "or move the code that reads it out of the step or into an amppass.host function. "
                "Each path through many branches is a trace: choose with torch.where instead."
            )
        recent.append(self.calls)
        self.retraces.append(Retrace(self.calls, cause))
        self.retrace_count += 1
        logger.info("amppass: tracing %s again, because %s", self._name, cause)
        if len(recent) in _WARN_AT:
            message = (
                f"{self._name} keeps being traced again ({len(recent)} times of {TRACE_LIMIT} "
                f"allowed), now because {cause}"
            )
            warn(message)

    def _capture(self, function: Any, request: Request) -> tuple[Trace, Sequence[Any], Recheck]:
        for _ in range(2):  # tracing may fill a cache, or make an opaque call that changes a list
            structure, start = self._history.structure(), time.monotonic()
            try:
                trace = capture(function, request, self._options, self._history)
            finally:
                if self._history.structure() != structure:
                    traces = ((variant, variant.trace) for variant in self._variants)
                    self._variants = [v for v, t in traces if not (t.assumed or t.opaque_calls)]
            if not isinstance(fetched := trace.fetch(function, request), Miss):
                return trace, fetched, Recheck(self._history, time.monotonic() - start)
        raise AmpError(f"Something changed while {self._name} was being traced: {fetched}.")

    def trace(
        self, function: Any, request: Request, cause: str = ""
    ) -> tuple[Variant, Sequence[Any]]:
        with progress.stage(progress.TRACING, cause and f"again, because {cause}"):
            self._unload_first_traces()
            trace, fetched, recheck = self._capture(function, request)
        self._on_named(trace, fetched)
        if self.prepare_optimizers():
            return self.trace(function, request, cause)
        variant = Variant(trace, self._options, request.absent, recheck)
        if variant.trains and not trace.creates_optimizer_state:
            # Training is under way. If state is ever created again, that costs one more trace.
            self._variants = [v for v in self._variants if not v.trace.creates_optimizer_state]
        if trace.is_repeatable:
            del self._variants[TRACE_LIMIT - 1 :]
            self._put_first(variant)
        self.trace_count += 1
        return variant, fetched
