"""Takes a trace through the first part of the pipeline, once for each way to pack its rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from amppass import pipeline, progress
from amppass.drafts import Draft
from amppass.ir import Program
from amppass.options import Options
from amppass.pass_manager import Stages, between, up_to
from amppass.passes.recompute.hints import has_checkpoints
from amppass.passes.rows.demands import Packing
from amppass.runtime.row_planner import RowPlanner
from amppass.runtime.versions import Source


class Start:
    """A graph for padded rows, and what decides on packing them."""

    def __init__(
        self, written: Draft, stages_for: Callable[..., Stages], options: Options, drops: bool
    ) -> None:
        self._stages_for, self._drops = partial(stages_for, drops_checkpoints=drops), drops
        hints = between(self._stages_for(), pipeline.HINTS, pipeline.ROWS)
        self._before_rows = written.after(hints).checked()
        self.planner = RowPlanner(self._before_rows.program, options)
        if self.planner.needs_every_layer:
            self._before_rows = self._before_rows.unabridged()
            self.planner = RowPlanner(self._before_rows.program, options)
        self.padded = self.packed(None)

    @progress.stage(progress.REWRITING)
    def packed(self, packing: Packing | None) -> Source:
        stages_for = partial(self._stages_for, packing=packing)
        stages = between(stages_for(), pipeline.ROWS, pipeline.OPTIMIZING)
        # To pack the rows again later would make other symbols for their numbers.
        return Source(self._before_rows.after(stages).checked(), stages_for, self._drops)


@progress.stage(progress.REWRITING)
def starts_of(
    captured: Program, stages_for: Callable[..., Stages], options: Options
) -> list[Start]:
    """As the step is written and, if a budget may undo its checkpoints, without them."""
    written = Draft(captured).after(up_to(stages_for(), pipeline.HINTS))
    may_drop = options.memory_budget and has_checkpoints(written.program)
    choices = (False, True) if may_drop else (False,)
    return [Start(written, stages_for, options, drops) for drops in choices]
