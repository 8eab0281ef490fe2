"""The passes, in their order. They are grouped in stages, whose names are the keys of `traces`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import fx

from amppass.ir import HALF_DTYPES, PrecisionPlan, Program
from amppass.ir.graph_module import StepGraph
from amppass.options import DynamicScale, Options, require
from amppass.pass_manager import Pass, PassManager
from amppass.passes.add_masters import add_masters
from amppass.passes.apply_precision_plan import apply_precision_plan
from amppass.passes.bucket_shards import bucket_gathers, bucket_scatters
from amppass.passes.check_branches import check_branches
from amppass.passes.check_forward_overflow import check_forward_overflow, check_results
from amppass.passes.check_gradients import check_gradients
from amppass.passes.check_operands import check_operands_of_gradients, check_other_operands
from amppass.passes.check_updates import check_updates
from amppass.passes.choose_attention_kernels import choose_attention_kernels
from amppass.passes.choose_fp8 import choose_fp8
from amppass.passes.clean_up import clean_up
from amppass.passes.compare_exchanges import compare_exchanges
from amppass.passes.decide_skip import decide_skip
from amppass.passes.find_skip_cause import find_skip_cause
from amppass.passes.gate_writes import gate_writes, stop_on_offense
from amppass.passes.gather_again import gather_again
from amppass.passes.insert_all_reduces import insert_all_reduces
from amppass.passes.insert_casts import insert_casts
from amppass.passes.keep_out_of_range_ops import keep_out_of_range_ops
from amppass.passes.keep_sensitive_ops import keep_sensitive_ops
from amppass.passes.keep_state_exact import keep_state_exact
from amppass.passes.mark_averages import mark_averages
from amppass.passes.merge_small_sums import merge_small_sums
from amppass.passes.multiply_in_fp8 import multiply_in_fp8
from amppass.passes.name_values import name_values
from amppass.passes.narrow_gathers import narrow_gathers
from amppass.passes.pin_foreign_layouts import pin_foreign_layouts
from amppass.passes.replace_fixed_masks import replace_fixed_masks
from amppass.passes.scale_operands import scale_operands
from amppass.passes.scale_seeds import scale_seeds
from amppass.passes.sink_unscales import sink_unscales
from amppass.passes.split_for_accumulation import (
    keep_unused_gradients,
    keep_update_alone,
    split_for_accumulation,
)
from amppass.passes.transpose_widened_convolutions import transpose_widened_convolutions
from amppass.passes.update_loss_scale import update_loss_scale
from amppass.user_passes import UserPass, name_for

Stages = dict[str, list[Pass]]
_NO_REPAIRS = PrecisionPlan()
_SHARDING: list[Pass] = [
    narrow_gathers,
    gather_again,
    bucket_gathers,
    bucket_scatters,
    merge_small_sums,
]


def stages_for(
    program: Program,
    options: Options,
    accumulates: bool = False,
    plan: PrecisionPlan = _NO_REPAIRS,
    flushed: frozenset[int] | None = None,
) -> Stages:
    """The passes of each stage. A stage that these options leave out has none.

    `accumulates` asks for the graph of a call that is not the last of its window. `plan` holds the
    repairs so far. `flushed` asks for the graph of a flush, with these outputs.
    """
    dtype, steps = options.dtype or program.default_dtype, options.accumulation_steps
    scale, checks, group = options.scale_for(dtype), options.skip_nonfinite, options.process_group
    is_half, is_fp16 = dtype in HALF_DTYPES or options.fp8, dtype == torch.float16
    # An fp8 matmul gives bf16, so what bf16 would spoil stays out of it even in an fp32 step.
    narrow = dtype if dtype in HALF_DTYPES else torch.bfloat16
    choose = [partial(choose_fp8, plan=plan)] if options.fp8 else []
    split = partial(split_for_accumulation, steps=steps, accumulates=accumulates)
    if flushed is not None:
        split = partial(keep_update_alone, outputs=flushed)
    # A call that is retried settles its own overflow.
    in_grad = program.accumulates_in_grad and not options.retries
    verdict = partial(decide_skip, in_window=steps > 1, watches=is_fp16, in_grad=in_grad)
    keep_state = partial(keep_state_exact, is_fp16=is_fp16, has_checks=checks)
    stages: Stages = {
        "capture": [*[keep_unused_gradients] * (steps > 1), Program.remove_dead_code],
        "masters": [add_masters, pin_foreign_layouts, name_values],
        "widen": [partial(apply_precision_plan, plan=plan, dtype=dtype)] if is_half else [],
        "ranges": [partial(keep_out_of_range_ops, dtype=narrow)] if is_half else [],
        "dataflow": [keep_sensitive_ops, keep_state] if is_half else [],
        "cast": [scale_operands, *choose, partial(insert_casts, dtype=dtype)],
        "scale": [scale_seeds] if scale else [],
        "unscale": [sink_unscales] if scale or checks else [],
        "average": [partial(mark_averages, group=group.group_name, ranks=group.size())]
        if group
        else [],
        "finite_check": [check_gradients] if checks else [],
        "watch": [check_forward_overflow] if checks and is_fp16 else [],
        "blame": [find_skip_cause] if checks else [],
        "window": [split] if steps > 1 else [],
        "verdict": [check_operands_of_gradients, verdict, compare_exchanges],
        "check_update": [check_updates] if checks else [],
        "gate": [check_other_operands, partial(gate_writes, has_retries=options.retries > 0)],
        "update_scale": [update_loss_scale] if isinstance(scale, DynamicScale) else [],
        "assumptions": [
            *[partial(check_results, has_retries=options.retries > 0)] * (checks and is_fp16),
            partial(stop_on_offense, has_retries=options.retries > 0),
            *[check_branches] * bool(program.assumptions),
        ],
        "all_reduce": [*_SHARDING * program.is_sharded, insert_all_reduces]
        if group or program.groups
        else [],
        "attention": [replace_fixed_masks, choose_attention_kernels],
        "cleanup": [
            *[multiply_in_fp8] * options.fp8,
            partial(transpose_widened_convolutions, plan=plan),
            clean_up,
        ],
    }
    return _with_user_passes(stages, options.passes or {})


def _with_user_passes(ours: Stages, theirs: Mapping[str, tuple[object, ...]]) -> Stages:
    """Each of the user's passes is a stage of its own."""
    stages: Stages = {}
    for stage, passes in ours.items():
        stages[stage] = passes
        for function in theirs.get(stage, ()):
            name = name_for(function, taken={*ours, *stages})
            stages[name] = [UserPass(name, function)]
    return stages


def require_known_stages(options: Options) -> None:
    for stage in options.passes or ():
        known = stages_for(Program(), Options())
        require(stage in known, "each key of passes", stage, f"one of {', '.join(known)}")


def up_to(stages: Stages, end: str) -> Stages:
    """The stages in front of the one named."""
    return dict(itertools.takewhile(lambda stage: stage[0] != end, stages.items()))


def rewrite(captured: Program, stages: Stages) -> Program:
    """A copy that has been through the stages."""
    manager = PassManager(captured.copy())
    manager.run(*itertools.chain(*stages.values()))
    return manager.program


class Traces(Mapping[str, fx.GraphModule]):
    """The graph as captured and after each stage. Few look, so the passes are run again for it."""

    def __init__(self, captured: Program, stages: Stages) -> None:
        self._captured, self._stages = captured, stages

    @functools.cached_property
    def _modules(self) -> dict[str, fx.GraphModule]:
        manager, modules = PassManager(self._captured.copy()), dict[str, fx.GraphModule]()
        for name, passes in self._stages.items():
            manager.run(*passes)
            modules[name] = StepGraph.of(manager.program)
        return modules

    def __getitem__(self, name: str) -> fx.GraphModule:
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"Traces({', '.join(self)})"
