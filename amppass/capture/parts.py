"""The parts of one trace, from the bottom layer up to the one below the rules."""

from __future__ import annotations

from collections.abc import Sequence

from amppass.capture import opaque, replay
from amppass.capture.base import Journal
from amppass.capture.recording import Draws, RealTensors, Recorder, TraceContext, Values
from amppass.capture.state import Containers, Reader, Visitor, Walker
from amppass.capture.symbolic import Branches, Numbers, SymbolicSizes


class Parts:
    """Each is given the parts that it uses. `known` are the answers to the first branches."""

    def __init__(self, context: TraceContext, journal: Journal, known: Sequence[int]) -> None:
        self.context = context
        tensors = self.tensors = RealTensors(context)
        values = self.values = Values(context, tensors)
        self.draws = Draws(context.program)
        self.recorder = Recorder(context, values, self.draws)

        branches = self.branches = Branches(context, values, known)
        sizes = self.sizes = SymbolicSizes(context, values, branches)
        numbers = self.numbers = Numbers(context, values, branches, sizes)

        walker = self.walker = Walker(context)
        self.reader = Reader(context, numbers)
        self.containers = Containers(context, numbers, walker, self.reader)
        self.visitor = Visitor(context, tensors, sizes, numbers, walker, self.containers)

        templates = self.templates = replay.Templates(context, values, numbers, walker)
        self.strings = replay.Strings(context, numbers, templates)
        self.effects = replay.Effects(context, tensors, values, walker, templates, self.strings)

        self.real_state = opaque.RealState(context, tensors, values, walker)
        escalation = self.escalation = opaque.Escalation(context, journal)
        self.calls = opaque.OpaqueCalls(
            *(context, journal, values, branches, sizes, numbers, templates, self.effects),
            opaque.Operands(context, walker, templates, self.effects),
            *(self.real_state, escalation),
            opaque.WatchPlanner(context, walker, tensors, values, templates),
        )
        kernels = opaque.RealKernels(context, self.calls)
        self.c_functions = opaque.CFunctions(context.reachable, escalation)
        self.stand_ins = opaque.StandIns(context, self.calls, escalation, kernels, self.c_functions)
        context.rules.escalation = escalation
        for part in (
            self.draws,
            self.recorder,
            sizes,
            numbers,
            self.strings,
            kernels,
            self.stand_ins,
        ):
            part.register(context.rules)


class Rule:
    """The base of a rule that needs parts of the trace."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._context, self._walker = parts, parts.context, parts.walker
        self._tensors, self._values, self._recorder = parts.tensors, parts.values, parts.recorder
        self._numbers, self._templates, self._effects = (
            parts.numbers,
            parts.templates,
            parts.effects,
        )
