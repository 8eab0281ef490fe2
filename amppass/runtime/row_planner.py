"""Decides, call by call, whether the graph runs on packed rows.

The decision follows from the batch and from one count in the state dict, so a resume is exact.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from amppass import _torch, ir
from amppass.errors import AmpError
from amppass.ir import Program
from amppass.options import Options
from amppass.passes.analysis.costs import total_seconds
from amppass.passes.rows.demands import Demands, Packing, differs_by_layer
from amppass.passes.rows.known import Known
from amppass.passes.rows.liveness import Liveness
from amppass.passes.rows.pack import FP8_MULTIPLE
from amppass.passes.rows.probe import Probe
from amppass.passes.rows.readers import reader_of_padding
from amppass.runtime.row_lists import LiveRows, Rounding
from amppass.runtime.state import PATIENCE

# A batch has dead rows if packing saves this share of the FLOPs.
MIN_SKIPPED = 0.05
# Counting rows waits for the device. After so many calls in vain, only one in `INTERVAL` counts.
WATCHED, INTERVAL = 40, 64
# On a GPU, the matmuls that might shrink must take this long to be worth that wait.
MIN_GPU_SECONDS = 1e-3


class RowPlan(NamedTuple):
    """For one call. With no packing, the graph takes no lists."""

    packing: Packing | None
    inputs: list[Any]
    share_skipped: float
    has_dead_rows: bool = False


class RowPlanner:
    def __init__(self, program: Program, options: Options) -> None:
        """The program has been through the stages in front of "rows"."""
        known = Known(program)
        liveness = Liveness(program, known)
        demands = Demands(program, liveness)
        self.needs_every_layer = differs_by_layer(liveness)
        reader = reader_of_padding(program, liveness)
        # The line that reads the padding, if the step has to compute that.
        self.reader = ir.line_of(reader) if reader else None
        sliced = Demands(program, Liveness(program, None)) if liveness.work else demands
        as_traced = program.shape_env.backed_var_to_val
        self.unpacked = RowPlan(None, [], sliced.share_skipped({}, as_traced))
        self.counts_rows = _is_worth_counting(liveness, demands, program)
        if self.counts_rows:
            self._demands = demands
            self._probe = Probe(program, known, list(demands.lists))
        config = _torch.inductor_config(options.mode, options.options)
        is_replayed = program.device.type == "cuda" and config.get("triton.cudagraphs")
        has_buckets = bool(is_replayed or options.memory_budget)
        self._rounding = Rounding(FP8_MULTIPLE if options.fp8 else 1, has_buckets)

    def is_due(self, calls_in_vain: int) -> bool:
        return self.counts_rows and (calls_in_vain < WATCHED or calls_in_vain % INTERVAL == 0)

    def plan(self, inputs: list[Any], calls_in_vain: int) -> RowPlan:
        """`calls_in_vain` have trained since the last batch with dead rows."""
        with torch.no_grad(), _torch.DisableAutocast():
            live = LiveRows(self._demands, self._probe(inputs), self._rounding)
            anyway = self.unpacked.share_skipped
            has_dead_rows = live.share_skipped - anyway >= MIN_SKIPPED * (1 - anyway)
            if has_dead_rows or calls_in_vain < PATIENCE:
                return RowPlan(live.packing, live.inputs(), live.share_skipped, has_dead_rows)
        return self.unpacked

    def inputs_for(self, inputs: list[Any], packing: Packing) -> list[Any]:
        """For a user who calls a packed graph."""
        plan = self.plan(inputs, 0)
        if plan.packing != packing:
            raise AmpError(
                "This graph does not fit these arguments: it was made for another kind of "
                "attention mask. Call the step with them first."
            )
        return plan.inputs


def _is_worth_counting(liveness: Liveness, demands: Demands, program: Program) -> bool:
    at_stake = sum(share for key, share in demands.shares.items() if key[0] in demands.lists)
    seconds = total_seconds(program, filter(ir.is_heavy, liveness.work))
    return at_stake >= MIN_SKIPPED and (program.device.type == "cpu" or seconds >= MIN_GPU_SECONDS)
