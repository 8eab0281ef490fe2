"""Cuts a step down to its parameters' gradients, which leaves a graph that changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from amppass import ir, pipeline
from amppass.audit.interpreter import OpFailed, Visitor, WrongGuess, interpret
from amppass.audit.lockstep import anyone_runs, finishing_exchanges
from amppass.drafts import Draft
from amppass.ir import PrecisionPlan, Program
from amppass.ir.shards import shard_bounds
from amppass.lowering.cpu.emulation import convert_when_run
from amppass.lowering.one_run import Goal, a_third, fitted
from amppass.options import Options
from amppass.pass_manager import PassManager, Stage, between, up_to
from amppass.passes.analysis.scale_degrees import ZEROS, Degrees
from amppass.passes.gather_again import gather_again
from amppass.passes.multiply_in_fp8 import multiply_in_fp8
from amppass.randomness import RandomState
from amppass.verify import Form

# The later stages that change where a value is rounded, and leave each value in the graph. The
# chunks do not, so only `compare` runs them.
_ROUNDING_STAGES = ("attention", "short_attention", "narrow_storage")


@dataclasses.dataclass
class GradientGraph:
    program: Program
    # By value id: how many times a value carries the loss scale, if it does.
    degrees: dict[str, float]
    # The ops that run in 16 bits, as a plan names them.
    narrowed: set[str]
    # It is the reference, for which TF32 would not do.
    is_exact: bool = False

    def run(self, inputs: Sequence[Any], visit: Visitor, trusted: int | None = None) -> None:
        """The generators are left as they were. The branches from `trusted` on are checked."""
        assumptions = self.program.assumptions
        guesses = list(enumerate(assumptions))[trusted:] if trusted is not None else []
        branches = {node: index for index, (node, _) in reversed(guesses)}

        def check(node: fx.Node, value: Any) -> Any:
            if node in branches and int(value) != assumptions[branches[node]][1]:
                earlier = [answer for _, answer in assumptions[: branches[node]]]
                raise WrongGuess(node, [*earlier, int(value)])
            return visit(node, value)

        if self.program.is_sharded:
            anyone_runs(self.program, wants_to=True)
        self.run_along(inputs, check)

    def run_along(self, inputs: Sequence[Any], visit: Visitor = lambda _, value: value) -> None:
        def note(node: fx.Node, value: Any) -> Any:
            made.add(node)
            return visit(node, value)

        with (
            _true_fp32() if self.is_exact else contextlib.nullcontext(),
            RandomState(self.program).preserved(),
            finishing_exchanges(self.program, inputs) as made,
        ):
            interpret(self.program, inputs, note)


class GradientGraphs:
    """The graphs of one trace. All draw the same random numbers, and share their values' ids."""

    def __init__(self, captured: Program, options: Options, goal: Goal = a_third) -> None:
        """Each graph keeps to the `goal` for its memory, as far as it can."""
        self._goal = goal
        self.options = dataclasses.replace(options, accumulation_steps=1, process_group=None)
        self.dtype = options.dtype or captured.default_dtype
        program = captured.copy()
        _keep_to_this_rank(program)
        # Each dtype gets another fused kernel, and each of those draws its own way. Plain matmuls
        # would draw alike, but hold every score. So both graphs attend without dropout.
        for op, mask in ir.MASK_POSITIONS.items():
            for node in program.find(op):
                node.update_arg(mask + 1, 0.0)
        stages = pipeline.stages_for(program, self.options)
        # In fp32, with all that is known before the casts are made.
        before = up_to(stages, "cast")
        if not options.passes:  # a user's pass may count on seeing the whole step
            before["gradients"] = Stage([_cut_to_gradients], Form.MIXED, needs_every_layer=False)
        self._base = Draft(program).after(before)
        self.base = self._base.in_full()
        self._last: tuple[PrecisionPlan, GradientGraph] | None = None

    @functools.cached_property
    def exact(self) -> GradientGraph:
        """A user's pass that follows the casts counts as a part of the rounding."""
        in_fp32 = dataclasses.replace(
            self.options, dtype=torch.float32, loss_scale=None, retries=0, passes=None, fp8=False
        )
        return dataclasses.replace(self._build(in_fp32, PrecisionPlan()), is_exact=True)

    def mixed(self, plan: PrecisionPlan) -> GradientGraph:
        """With every rounding of the graph that trains, short of fp8's."""
        if self._last is None or self._last[0] != plan:
            self._last = plan, self._build(self.options, plan)
        return self._last[1]

    @contextlib.contextmanager
    def with_other_ranks(self, bind: Callable[[Program], Sequence[Any]]) -> Iterator[None]:
        """Around all runs of one audit. `bind` gives the inputs of a graph."""
        try:
            yield
        finally:
            while self.base.is_sharded and anyone_runs(self.base, wants_to=False):
                # The other ranks wait for the next vote, however this run ends.
                with contextlib.suppress(OpFailed, WrongGuess, MemoryError, RuntimeError):
                    self.exact.run_along(bind(self.exact.program))

    def as_trained(self, plan: PrecisionPlan) -> GradientGraph:
        return self._build(self.options, plan, whole=True)

    def _build(self, options: Options, plan: PrecisionPlan, whole: bool = False) -> GradientGraph:
        stages = pipeline.stages_for(self.base, options, plan=plan)
        shaping = between(stages, "cast", "average")
        program = self._base.after({"widen": stages["widen"]} | shaping).in_full()
        narrowed = {ir.target_of(node) for node in program.nodes if ir.notes(node).narrowed}
        degrees = Degrees()
        for node in program.nodes if program.control("loss_scale") else ():
            degrees[node] = degrees.derive(node) or 0
        by_id = {ir.notes(n).value_id: k for n, k in degrees.items() if k not in (0, ZEROS)}
        _cut_to_gradients(program)
        by_ops = pipeline.stages_for(program, options, target=pipeline.Target(fuses=False))
        passes = [
            gather_again,
            *(each for name in _ROUNDING_STAGES for each in stages[name].passes),
        ]
        if whole:
            passes += [*[multiply_in_fp8] * options.fp8, *stages["chunks"].passes]
        passes += [*by_ops["recompute"].passes, *by_ops["emulation"].passes]
        PassManager(program, Form.OPTIMIZED).run_stage(Stage(passes, Form.OPTIMIZED))
        _let_go_of_gradients(program)
        program = fitted(program, self._goal)[0]
        convert_when_run(program)
        return GradientGraph(program, by_id, narrowed)


@contextlib.contextmanager
def _true_fp32() -> Iterator[None]:
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.mkldnn.matmul]
    settings += [x for each in (backends.cudnn, backends.mkldnn) for x in (each.conv, each.rnn)]
    with contextlib.ExitStack() as undo:
        for each in settings:
            if each.fp32_precision not in ("ieee", "none"):
                undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
                each.fp32_precision = "ieee"
        yield


def parameter_gradients(program: Program) -> list[fx.Node]:
    return sorted(node for node in program.find(ir.gradient) if ir.notes(node).parameter)


def _keep_to_this_rank(program: Program) -> None:
    """An exchange gives back what this rank would have sent, as it does during capture.

    With shards, the weights and tensor parallelism's activations have to travel all the same.
    """
    for node in program.nodes:
        if node.target is ir.scatter_sum:
            given: Any = node.args
            whole, _, ranks, dim, rank, *_ = given
            bounds = shard_bounds(ir.val(whole).shape[dim], ranks, rank)
            with program.before(node):
                program.replace_uses(node, ir.aten.slice.Tensor, whole, dim, *bounds)
            program.graph.erase_node(node)
        elif program.is_sharded and node.target is not ir.average:
            continue
        elif node.target is ir.collectives.all_gather_into_tensor.default:
            with program.before(node):
                program.replace_uses(node, ir.aten.repeat.default, node.args[0], [node.args[1]])
            program.graph.erase_node(node)
        elif node.target is ir.average or ir.is_collective(node):
            program.bypass(node)


def _cut_to_gradients(program: Program) -> None:
    gradients = parameter_gradients(program)
    end = max(gradients, default=program.output)
    branches = [(node, answer) for node, answer in program.assumptions if node < end]
    # A draw that no gradient needs still moves the generator, and an op that only checks may raise.
    acting = [
        n
        for n in program.nodes
        if n < end and (ir.is_random(n) or ir.is_exchange(n) or _only_checks(n))
    ]
    program.reduce_to(gradients, [*acting, *(node for node, _ in branches)])
    for branch in branches:
        program.assume(*branch)


def _let_go_of_gradients(program: Program) -> None:
    """A visitor takes what it needs of each, so none is held until the end."""
    for index, gradient in enumerate(program.outputs):
        with program.after(gradient):
            program.set_output(index, program.emit(ir.aten.sum.default, gradient))


def _only_checks(node: fx.Node) -> bool:
    return ir.val(node) is None and getattr(node.target, "namespace", None) == "aten"
