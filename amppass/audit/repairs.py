"""Searches for the cheapest change to a precision plan that mends the spoiled gradients.

Each step is taken only if measuring again shows that it helps:
1. The ops with a value that underflows fp16 are scaled, or widened if they cannot be.
2. If an op raises in 16 bits alone, the nearest ops behind it are widened until it does not.
3. The values that amplify rounding are given their fp32 values, by way of a test. If that mends a
   gradient, the nearest ops behind them are widened until it is about as good, and then as many as
   possible are let go again. An error that this test leaves is diffuse, and is left alone.
"""

from __future__ import annotations

import collections
import operator
import statistics
from collections.abc import Callable, Iterable

import torch
from torch import fx

from amppass import ir
from amppass.audit.diagnosis import NarrowValues, amplifiers
from amppass.audit.experiment import Experiment, Measurement
from amppass.ir import PrecisionPlan, Repair
from amppass.ir.flops import flops_of
from amppass.ir.precision_plan import Action
from amppass.passes.analysis.gradient_flow import value_inputs
from amppass.passes.scale_operands import can_be_scaled

# A gradient with a larger relative error is looked into, and a repair aims for the smaller one.
SPOILED, GOAL = 0.05, 0.02
# To widen more than this share of a step's FLOPs, and more than this many, costs real time. That
# takes a larger error in the typical layer. GPT-2's logits give up to 0.1, and it trains well.
COSTLY_SHARE, COSTLY_FLOPS, SEVERE = 0.01, 1e9, 0.2
# A change helps a gradient if it divides its error by this much.
IMPROVEMENT = 3.0
# A gradient that moves this much with the last bit of fp32 is zero but for rounding.
NOISE = 0.4
# A large error hides the amplifiers that follow it, so they are found in rounds.
MAX_ROUNDS = 8
# How many runs may go into making one repair cheaper.
MAX_TRIALS = 24

UNDERFLOW = "a value is too small for float16"
FAILURE = "the step raises an error that it does not raise in float32"
CANCELLATION = "an op amplifies the rounding of its operands"
NOTHING_LESS = ", and nothing short of float32 in all that leads to it helps"


class Search:
    """`scale` is the loss scale, and `lowest` is how far it can back off."""

    def __init__(
        self, experiment: Experiment, plan: PrecisionPlan, scale: float, lowest: float
    ) -> None:
        self._experiment, self._graphs = experiment, experiment.graphs
        self._scale, self._lowest = scale, lowest
        self._nodes = {ir.notes(node).value_id: node for node in self._graphs.base.nodes}
        self.plan, self.made = plan, list[Repair]()
        self.overflows = False
        self.before = self.after = experiment.measure(plan, scale)

    def run(self) -> None:
        """Afterwards `plan` holds the repairs that it has `made`, and measures as `after`."""
        if not self._spoiled():
            return
        self._experiment.look_inside()
        self.before = self.after = self._measure(self.plan, inside=True)
        if self._is_fp16 and not self._narrow(self.plan).overflow(0):
            self._scale_what_underflows()
        # An overflow is seen without an audit, and has remedies of its own.
        self.overflows = self._is_fp16 and self._narrow(self.plan).overflow(
            self._settled(self.plan)
        )
        if not self.overflows:
            self._widen_behind_failure()
            self._widen_behind_amplifiers()

    @property
    def _is_fp16(self) -> bool:
        return self._graphs.dtype == torch.float16

    def _narrow(self, plan: PrecisionPlan) -> NarrowValues:
        scaled = {t for each in plan.repairs if each.action == "scale" for t in each.targets}
        targets = self._graphs.mixed(plan).narrowed - scaled
        return NarrowValues(self._graphs.base, self._experiment.exact, targets)

    def _settled(self, plan: PrecisionPlan) -> float:
        if not self._is_fp16:
            return self._scale
        return self._narrow(plan).settled_scale(self._scale, self._lowest)

    def _measure(self, plan: PrecisionPlan, inside: bool = False) -> Measurement:
        return self._experiment.measure(plan, self._settled(plan), inside)

    def _spoiled(self, limit: float = SPOILED) -> list[str]:
        return [layer for layer in self._experiment.layers if self.after.error_in(layer) > limit]

    def _helped(self, trial: Measurement) -> list[str]:
        """If it helps a spoiled layer, those count too that are on their way to being spoiled."""
        helped = [
            layer
            for layer in self._spoiled(GOAL)
            if IMPROVEMENT * trial.error_in(layer) < min(self.after.error_in(layer), 1)
            and self._experiment.noise_in_fp32.error_in(layer) < NOISE
        ]
        return helped if set(helped) & set(self._spoiled()) else []

    def _behind(self, layers: Iterable[str]) -> set[fx.Node]:
        ids = (each for layer in layers for each in self._experiment.layers[layer])
        return ir.ancestors(*(self._nodes[each] for each in ids))

    def _adopt(self, repairs: list[Repair], layers: list[str]) -> None:
        trial = self._measure(self.plan.adding(*repairs), inside=True)
        before, after = (max(map(each.error_in, layers)) for each in (self.after, trial))
        self.made += [each._replace(before=before, after=after) for each in repairs]
        self.plan, self.after = self.plan.adding(*self.made), trial

    def _scale_what_underflows(self) -> None:
        def repairs_for(layers: list[str]) -> list[Repair]:
            ops: dict[Action, list[fx.Node]] = collections.defaultdict(list)
            for op in sorted(small & self._behind(layers)):
                ops["scale" if can_be_scaled(op) else "widen"].append(op)
            return [
                Repair(
                    action,
                    tuple(sorted({*map(ir.target_of, each)})),
                    UNDERFLOW,
                    ir.line_of(each[0]),
                )
                for action, each in ops.items()
            ]

        small = self._narrow(self.plan).underflows(self._settled(self.plan))
        if candidates := repairs_for(self._spoiled(GOAL)):
            helped = self._helped(self._measure(self.plan.adding(*candidates)))
            if repairs := repairs_for(helped):
                self._adopt(repairs, helped)

    def _widen_behind_failure(self) -> None:
        def runs(found: Measurement) -> bool:
            return found.failed is None

        failed = self.after.failed and self._nodes.get(ir.notes(self.after.failed).value_id)
        if failed and (targets := self._fewest(self._distances([failed]), runs)):
            self._adopt([Repair("widen", targets, FAILURE, ir.line_of(failed))], self._spoiled())

    def _widen_behind_amplifiers(self) -> None:
        gains, patched = self._patch_amplifiers()
        helped = self._helped(patched)
        goals = {layer: max(GOAL, 1.5 * patched.error_in(layer)) for layer in helped}
        behind = self._behind(helped)
        suspects = [node for node in gains if node in behind]
        is_affordable = self._budget_for(helped)
        distances = {t: far for t, far in self._distances(suspects).items() if is_affordable([t])}

        def is_mended(found: Measurement) -> bool:
            return all(found.error_in(layer) <= goal for layer, goal in goals.items())

        if (targets := self._fewest(distances, is_mended)) and is_affordable(targets):
            causes = [n for n in suspects if self._distances([n]).keys() & targets]
            is_whole = len(targets) == len(distances) and max(distances.values()) > 1
            cause = CANCELLATION + NOTHING_LESS * is_whole
            where = ir.line_of(max(causes, key=gains.__getitem__))
            self._adopt([Repair("widen", targets, cause, where)], helped)

    def _budget_for(self, layers: list[str]) -> Callable[[Iterable[str]], bool]:
        """Says whether the error of these layers is worth widening some ops."""
        if not layers or statistics.median(map(self.after.error_in, layers)) > SEVERE:
            return lambda _: True
        flops = collections.Counter[str]()
        for node in self._graphs.exact.program.nodes:
            flops[ir.target_of(node)] += flops_of(node) or 0
        budget = max(COSTLY_SHARE * flops.total(), COSTLY_FLOPS)
        return lambda targets: sum(flops[each] for each in targets) <= budget

    def _patch_amplifiers(self) -> tuple[dict[fx.Node, float], Measurement]:
        """The amplifiers with their gains, and a run in which all of them are exact."""
        experiment, found, gains = self._experiment, self.after, dict[fx.Node, float]()
        behind = self._behind(self._spoiled(GOAL) if self._spoiled() else ())
        for _ in range(MAX_ROUNDS):
            seen = amplifiers(self._graphs.base, found, self._graphs.dtype)
            if not (fresh := {n: seen[n] for n in seen if n in behind and n not in gains}):
                break
            gains |= fresh
            ids = {ir.notes(each).value_id for node in gains for each in _with_indices(node)}
            patches = experiment.exact_values(ids & experiment.exact.keys())
            found = experiment.measure(self.plan, self._settled(self.plan), True, patches)
        return gains, found

    def _distances(self, starts: Iterable[fx.Node]) -> dict[str, int]:
        """The 16-bit ops behind these nodes, each with how many such ops away it is."""
        narrowed, distances = self._graphs.mixed(self.plan).narrowed, dict[str, int]()
        pending, seen = collections.deque((node, 1) for node in starts), set[fx.Node]()
        while pending:
            node, distance = pending.popleft()
            if node in seen:
                continue
            seen.add(node)
            if ir.is_heavy(node) and ir.target_of(node) in narrowed:
                distances.setdefault(ir.target_of(node), distance)
                pending.extend((each, distance + 1) for each in value_inputs(node))
            else:
                pending.extendleft((each, distance) for each in value_inputs(node))
        return distances

    def _fewest(
        self, distances: dict[str, int], is_good: Callable[[Measurement], bool]
    ) -> tuple[str, ...]:
        """Few of these ops whose widening is enough, or none if even all are not."""

        def suffice(targets: list[str]) -> bool:
            trial = Repair("widen", tuple(sorted(targets)), "it is being tried")
            return is_good(self._measure(self.plan.adding(trial)))

        reach, kept = 1, list[str]()
        while distances:
            kept = [each for each in reversed(distances) if distances[each] <= reach]
            if suffice(kept):
                break
            if len(kept) == len(distances):
                return ()
            reach *= 2
        groups = collections.deque([kept])
        for _ in range(MAX_TRIALS if kept else 0):
            group = groups.popleft()
            if (rest := [each for each in kept if each not in group]) and suffice(rest):
                kept = rest
            elif half := len(group) // 2:
                groups += group[:half], group[half:]
            if not groups:
                break
        return tuple(sorted(kept))


def _with_indices(node: fx.Node) -> list[fx.Node]:
    """The integers that an op returns beside a value go with it, as pivots do with a factor."""
    siblings = node.all_input_nodes[0].users if node.target is operator.getitem else ()
    return [node, *(each for each in siblings if ir.dtype_of(each) in (torch.int32, torch.int64))]
