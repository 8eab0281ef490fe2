"""Makes a copy of a graph that holds less memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from amppass.ir import Program
from amppass.lowering.memory.choice import Chooser
from amppass.lowering.memory.recompute import apply_masks_separately, recompute
from amppass.lowering.memory.timeline import Footprint, peak_of
from amppass.pass_manager import PassManager
from amppass.symbols import SymbolValues
from amppass.verify import Form

_ROUNDS = 3


def trimmed(
    program: Program,
    fused: bool,
    goal: float,
    sizes: SymbolValues,
    created: Sequence[int] = (),
    is_hasty: bool = False,
) -> Footprint:
    """Of the fastest copy that peaks at `goal` or less, or else of the one that peaks lowest.

    A hasty search takes the first copy that does, which is quicker to find and slower to run.
    """
    base = PassManager(program.copy(), Form.OPTIMIZED)
    base.run(apply_masks_separately)
    chooser = Chooser(Footprint(base.program, fused, created), sizes)
    choose = chooser.first_within if is_hasty else chooser.within
    places, aim = {node: place for place, node in enumerate(base.program.nodes)}, goal
    for attempt in range(_ROUNDS + 1):
        choice = choose(aim if attempt < _ROUNDS else 0)
        manager = PassManager(base.program.copy(), Form.OPTIMIZED)
        dropped = [places[node] for node in choice.dropped]
        manager.run(functools.partial(recompute, fused=fused, dropped=dropped))
        footprint = Footprint(manager.program, fused, created)
        excess = peak_of(footprint.timeline(sizes)) - goal
        if excess <= 0 or choice.peak > aim:
            break
        aim = choice.peak - excess  # the rewritten graph has the last word
    return footprint
