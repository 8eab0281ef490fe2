"""Fits a graph that runs only once into the memory of the compiled step.

The call that creates an optimizer's state, an audit and a look at a branch are not worth a compile.
Op by op, each would hold two or three times the activations that the compiled step does. So its
logits come in chunks, and its backward pass computes the forward again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from amppass.ir import Program
from amppass.pass_manager import PassManager
from amppass.passes.analysis.timeline import Footprint, peak_of, resident_in
from amppass.passes.chunks.logits import chunk_logits
from amppass.passes.clean_up import drop_copies
from amppass.passes.recompute.to_fit import apply_masks_separately, recompute_hastily
from amppass.verify import Form

# Is given the bytes of a graph's inputs and its peak as it is, and returns the peak to keep to.
Goal = Callable[[int, int], float]
# A graph that adds less than this to its inputs is left alone.
NEGLIGIBLE_BYTES = 2**22
# Of what a graph adds to its inputs, this share is left for what ATen and an audit hold besides.
MARGIN = 0.2
# A graph that cannot do with less may miss its goal by this factor.
NEAR_ENOUGH = 1.05


def a_third(resident: int, peak: int) -> float:
    """For a graph in fp32 whose compiled step is not known."""
    return resident + (peak - resident) / 3


def fitted(program: Program, goal: Goal) -> tuple[Program, bool]:
    """The graph to run op by op, and whether it meets the goal. Its sizes are the trace's."""
    timeline = Footprint(program, fused=False).timeline({})
    resident, peak = resident_in(timeline), peak_of(timeline)
    if peak - resident < NEGLIGIBLE_BYTES:
        return program, True
    limit = goal(resident, peak)
    aim = resident + (1 - MARGIN) * (limit - resident)
    if peak <= aim:
        return program, True
    trimmed, predicted, peak = _trimmed(program, aim)
    if predicted <= aim < peak:
        trimmed, _, peak = _trimmed(program, 0)
    return trimmed, peak <= NEAR_ENOUGH * limit


def _trimmed(program: Program, aim: float) -> tuple[Program, int, int]:
    """A copy, with the peak that it was meant to have and the one that it has."""
    manager = PassManager(program.copy(), Form.OPTIMIZED)
    # If the backward pass reads a copy of each layer's input, nothing can be computed from those.
    manager.run(drop_copies, partial(chunk_logits, at_any_cost=True), apply_masks_separately)
    predicted = manager.apply(partial(recompute_hastily, peak=aim))
    timeline = Footprint(manager.program, fused=False).timeline({})
    return manager.program, predicted, peak_of(timeline)
