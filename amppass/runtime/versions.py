"""The forms in which one rewritten graph runs. Under a budget, larger sizes may need another."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from amppass import _torch, ir, pipeline, progress, symbols
from amppass.drafts import Draft
from amppass.lowering.backend import Backend
from amppass.lowering.budget import Budget
from amppass.lowering.eager import Eager
from amppass.lowering.one_run import fitted
from amppass.lowering.repeats.cuts import has_cuts
from amppass.pass_manager import Stages, between
from amppass.passes.analysis.costs import seconds_of
from amppass.passes.analysis.logits import logits_in
from amppass.passes.analysis.timeline import STATE, Footprint, Timeline, peak_of, resident_in
from amppass.passes.recompute.choice import Chooser
from amppass.passes.recompute.to_fit import Fit
from amppass.pipeline import Target
from amppass.symbols import SymbolValues

# Of what a call adds to its inputs, this share is kept free for what the prediction misses. With
# sizes that change, more is if it can be, so that a slightly larger batch needs no new compile.
MARGIN, ROOM_TO_GROW = 0.04, 0.15
# The peak of a graph in pieces is predicted less closely.
MARGIN_OF_PIECES = 0.12


class Source(NamedTuple):
    """A graph as the first part of the pipeline has left it."""

    rewritten: Draft
    stages_for: Callable[[Target], Stages]
    drops_checkpoints: bool


@dataclasses.dataclass(eq=False)
class Version:
    source: Source
    target: Target
    stages: Stages
    # What `step.graph` shows, and how to get from that to the graph for the backend.
    shown: Draft
    lower: Callable[[], Footprint]
    run: _torch.Boxed | None = None

    @functools.cached_property
    @progress.stage(progress.REWRITING)
    def footprint(self) -> Footprint:
        return self.lower()

    @property
    def is_trimmed(self) -> bool:
        """It holds less than the graph does without a budget."""
        return self.target.fit is not None

    @property
    def margin(self) -> float:
        return MARGIN_OF_PIECES if has_cuts(self.footprint.program) else MARGIN

    def needs(self, sizes: SymbolValues) -> int:
        timeline = self.footprint.timeline(sizes)
        peak = peak_of(timeline)
        return peak + int(self.is_trimmed * self.margin * (peak - resident_in(timeline)))


class Versions:
    """A second source is the first without the user's checkpoints.

    `created` has the bytes of the outputs that are new optimizer state, by their places.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        backend: Backend,
        budget: Budget | None,
        created: Mapping[int, int],
        runs_once: bool,
    ) -> None:
        # A graph that runs once is not worth a compile, unless that is to save memory.
        self._runs_once = runs_once and (not budget or (budget.is_auto and backend.fuses))
        self.backend = Eager() if self._runs_once else backend
        self._sources, self._steady, self._budget = sources, backend, budget
        self._created, self._created_bytes = list(created), sum(created.values())
        self._places = symbols.places_of(map(ir.val, sources[0].rewritten.program.inputs))
        # Of the sizes that change, in the last call.
        self.lengths: tuple[int, ...] | None = None
        self._versions: list[Version] = []
        self._chosen: dict[Any, Version] = {}
        self._current: Version | None = None

    def choose(self, given: Callable[[int], Any]) -> None:
        """For the sizes of the inputs, which `given` finds by place. Raises if they cannot fit."""
        places = self._places.values()
        self.lengths = tuple(place.length_in(given(place.position)) for place in places)
        if budget := self._budget:
            key = budget.state_bytes, *self.lengths
            self._current = self._chosen.get(key) or self._first_if_smaller(key)
            if not self._current:
                self._current = self._chosen[key] = self._fitting(budget, self._sizes)

    def _first_if_smaller(self, key: tuple[int, ...]) -> Version | None:
        """The version that is preferred needs no new prediction for less than it has fitted."""
        larger = (other for other, each in self._chosen.items() if each is self._versions[0])
        is_smaller = any(all(map(operator.le, key, other)) for other in larger)
        return self._versions[0] if is_smaller else None

    def goal(self, resident: int, _: int) -> float:
        """The peak for another graph of the same call, whose inputs take `resident` bytes."""
        budget = self._budget
        if budget and not budget.is_auto:
            return budget.limit
        usual = resident + self._created_bytes + self._added_bytes
        return min(usual, budget.limit) if budget else usual

    @functools.cached_property
    def _added_bytes(self) -> int:
        """To its inputs, by a steady call. Its graph is kept only for a compile to come."""
        plain = self._plain
        timeline = (plain.lower() if plain.run or self._runs_once else plain.footprint).timeline({})
        return peak_of(timeline) - resident_in(timeline)

    def ready(self) -> Version:
        """The version for the last call's sizes, with its callable."""
        version = (self._once if self._runs_once else None) or self._current or self._plain
        if not version.run:
            backend = self.backend = self._steady if version.target.fuses else Eager()
            program = version.footprint.program
            if self._budget:  # it asks for the footprint again when the sizes change
                program = program.copy()
            else:
                del version.footprint
            version.run = backend.compile(program, version.stages, version.is_trimmed)
        return version

    def timeline(self) -> Timeline:
        """For the last call's sizes, on the step's own backend."""
        return (self._current or self._plain).footprint.timeline(self._sizes)

    def least_peak(self) -> int:
        """About the lowest that a budget could bring it to, for the last call's sizes."""
        return Chooser((self._current or self._plain).footprint, self._sizes).first_within(0).peak

    @property
    def changed_by(self) -> tuple[str, ...]:
        return (self._current or self._plain).shown.program.changed_by

    @property
    def drops_checkpoints(self) -> bool:
        return (self._current or self._plain).source.drops_checkpoints

    @progress.stage(progress.REWRITING)
    def _version(self, source: Source, target: Target) -> Version:
        stages, created = source.stages_for(target), self._created
        shown = pipeline.shown(source.rewritten, stages)
        rest = between(stages, pipeline.first_hidden(stages), pipeline.KERNELS)

        def lower() -> Footprint:
            return Footprint(shown.after(rest).in_full(), target.fuses, created)

        return Version(source, target, stages, shown, lower)

    @functools.cached_property
    def _plain(self) -> Version:
        return self._version(self._sources[0], Target(self._steady.fuses))

    @functools.cached_property
    @progress.stage(progress.REWRITING)
    def _once(self) -> Version | None:
        """Op by op, unless that takes too much memory."""
        once = self._version(self._sources[0], Target(fuses=False, runs_once=True))
        if not self._steady.fuses:
            return once
        program, fits = fitted(once.footprint.program, self.goal)
        # A CPU has memory to spare more often than time, and a GPU the other way round.
        # But a budget and compact state say that memory is short.
        is_tight = self._budget or program.find(ir.encode) or program.device.type != "cpu"
        if not fits and is_tight:
            return None
        return dataclasses.replace(once, lower=lambda: Footprint(program, fused=False))

    @property
    def _sizes(self) -> SymbolValues:
        pairs = zip(self._places.items(), self.lengths or (), strict=False)
        return {symbol: length // place.factor for (symbol, place), length in pairs}

    @progress.stage(progress.REWRITING)
    def _fitting(self, budget: Budget, sizes: SymbolValues) -> Version:
        timeline = self._plain.footprint.timeline(sizes)
        budget.state_bytes = max(budget.state_bytes, timeline[STATE][0])
        unseen, resident = budget.state_bytes - timeline[STATE][0], resident_in(timeline)
        if not self._sources[0].drops_checkpoints:  # a fraction is of the step as it is written
            budget.largest_peak = max(budget.largest_peak, peak_of(timeline) + unseen)
        limit = budget.limit - unseen
        # One that has been compiled is worth more than one that would be a little faster.
        for version in (*self._versions, self._untrimmed[0]):
            if version.needs(sizes) <= limit:
                break
        else:
            found = (self._within(limit, resident, sizes, each) for each in self._untrimmed)
            version = _best(found, limit, sizes)
            if not budget.admits((least := version.needs(sizes)) + unseen):
                raise budget.refusal(min(least, peak_of(timeline)) + unseen, resident + unseen)
        if version not in self._versions:
            self._versions.append(version)
        return version

    @functools.cached_property
    def _untrimmed(self) -> list[Version]:
        """The fastest first. Under a budget, the user's checkpoints stay only if they do better."""
        undone = [self._version(each, self._plain.target) for each in self._sources[1:]]
        return [*undone, self._plain]

    def _within(self, limit: int, resident: int, sizes: SymbolValues, start: Version) -> Version:
        if start.needs(sizes) <= limit:
            return start
        room = (1 - bool(sizes) * ROOM_TO_GROW) * (limit - resident)
        chunkings = (False, True) if any(logits_in(start.source.rewritten.program)) else (False,)

        def trimmed(margin: float, is_whole: bool) -> Version:
            fit = Fit(resident + room / (1 + margin), sizes, self._created)
            target = start.target._replace(fit=fit, is_whole=is_whole)
            found = (
                self._version(start.source, target._replace(smallest_chunks=each))
                for each in chunkings
            )
            return _best(found, limit, sizes)

        version = trimmed(start.margin, is_whole=False)
        if version.needs(sizes) > limit and has_cuts(version.footprint.program):
            return min(version, trimmed(MARGIN, is_whole=True), key=lambda each: each.needs(sizes))
        return version


def _best(versions: Iterable[Version], limit: int, sizes: SymbolValues) -> Version:
    """The fastest within the limit, or else the smallest."""
    return min(versions, key=lambda each: (max(each.needs(sizes), limit), _seconds(each)))


def _seconds(version: Version) -> float:
    """Up to what all versions of a graph have in common."""
    program, kernels = version.footprint.program, version.footprint.kernels
    total = sum(seconds_of(node, program.device) for node in kernels if node.op == "call_function")
    return total + sum(body.seconds for body in map(ir.body_of, kernels) if body)
