"""Every pass from capture to the backend, in one table of stages.

Both backends, the audit and `compare` take their passes from it. It has four parts.

1. Mixed precision. The runtime reads the graph that these stages leave.
2. Rewrites that save work or memory. Their result is `step.graph`. The stages up to here are the
   keys of `step.traces`, and a user's pass can follow any of them.
3. What a device or a backend needs. The stage of the memory budget comes last, since what a graph
   holds is known only then. A user's pass can follow that stage too. If the budget has work to do
   or such a pass exists, the traces and `step.graph` go on to there.
4. Kernels that write in place. The backend runs these stages.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import fx

from amppass import _torch
from amppass.drafts import Draft, rewrite
from amppass.ir import HALF_DTYPES, PrecisionPlan, Program
from amppass.ir.graph_module import StepGraph
from amppass.lowering.backend import Backend
from amppass.lowering.cpu.batch_norm import spell_out_batch_norms
from amppass.lowering.cpu.cross_entropy import spell_out_cross_entropy
from amppass.lowering.cpu.emulation import (
    convert_when_run,
    emulate_fp8,
    emulate_half_ops,
    keep_roundings,
)
from amppass.lowering.cpu.overflow_checks import place_overflow_checks
from amppass.lowering.cpu.padded_labels import store_padded_labels
from amppass.lowering.cpu.short_attention import unfuse_short_attention
from amppass.lowering.cpu.update_loops import share_update_loops
from amppass.lowering.cuda.multi_tensor import launch_together
from amppass.lowering.cuda.padding import pad_matmuls
from amppass.lowering.cuda.reductions import spell_out_reductions
from amppass.lowering.cuda.stacks import select_instead_of_stacking
from amppass.lowering.cuda.user_kernels import lower_launches
from amppass.lowering.eager import commit_in_place, make_zeros_late, return_without_cloning
from amppass.lowering.inductor.sizes import divide_means_by_count, state_known_sizes
from amppass.lowering.repeats.cuts import mark_repeats
from amppass.lowering.rewrites.channels_last import convolve_channels_last
from amppass.lowering.rewrites.checkpoints import pin_recomputation
from amppass.lowering.rewrites.feature_maps import store_feature_maps_narrow
from amppass.lowering.rewrites.narrow_storage import read_narrow_copies, store_masks_as_bools
from amppass.lowering.rewrites.permutations import store_permutations
from amppass.lowering.rewrites.pooled_signs import mask_before_unpooling
from amppass.lowering.rewrites.pooling import spell_out_pooling
from amppass.lowering.rewrites.scalars import compute_scalars_once
from amppass.lowering.rewrites.shared_reductions import share_reductions
from amppass.lowering.rewrites.summed_products import hold_sums_of_products
from amppass.lowering.rewrites.tasks import convert_parameters_last
from amppass.options import DynamicScale, Options, require
from amppass.pass_manager import Pass, PassManager, Stage, Stages, between, up_to
from amppass.passes.add_masters import add_masters
from amppass.passes.add_rows_in_place import add_rows_in_place
from amppass.passes.apply_precision_plan import apply_precision_plan
from amppass.passes.bucket_shards import bucket_gathers, bucket_scatters
from amppass.passes.check_branches import check_branches
from amppass.passes.check_forward_overflow import (
    check_forward_overflow,
    check_results,
    keep_results_in_range,
)
from amppass.passes.check_gradients import check_gradients
from amppass.passes.check_launches import check_launches
from amppass.passes.check_operands import check_operands_of_gradients, check_other_operands
from amppass.passes.check_updates import check_updates
from amppass.passes.choose_attention_kernels import choose_attention_kernels
from amppass.passes.choose_fp8 import choose_fp8
from amppass.passes.chunks.logits import chunk_logits
from amppass.passes.clean_up import clean_up
from amppass.passes.compact_state import compact_state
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
from amppass.passes.recompute.activations import recompute_activations
from amppass.passes.recompute.hints import drop_checkpoints
from amppass.passes.recompute.quantized import dequantize_where_read
from amppass.passes.recompute.to_fit import Fit, apply_masks_separately, recompute_to_fit
from amppass.passes.replace_fixed_masks import replace_fixed_masks
from amppass.passes.rows.demands import Packing
from amppass.passes.rows.pack import pack_rows
from amppass.passes.scale_operands import scale_operands
from amppass.passes.scale_seeds import scale_seeds
from amppass.passes.share_heads import share_heads
from amppass.passes.sink_unscales import sink_unscales
from amppass.passes.split_for_accumulation import (
    keep_unused_gradients,
    keep_update_alone,
    split_for_accumulation,
)
from amppass.passes.transpose_widened_convolutions import transpose_widened_convolutions
from amppass.passes.update_loss_scale import update_loss_scale
from amppass.passes.widen_late import widen_late
from amppass.user_passes import UserPass, name_for
from amppass.verify import Form

Table = dict[str, list[Pass]]
# The first stage of the second, the third and the fourth part.
OPTIMIZING, LOWERING, KERNELS = "embeddings", "short_attention", "kernels"
# From these stages on, a graph depends on whether it keeps the user's checkpoints, and on how a
# call's rows are packed. Once packed, a second forward no longer looks like the first.
HINTS, ROWS = "hints", "rows"
# The last stage of the third part. In the traces it stands for that whole part.
BUDGET = "memory_budget"
# From this stage on, the passes need every layer: they number the parameters, or choose the cuts.
EVERY_LAYER = "reductions"
_NO_REPAIRS = PrecisionPlan()
_SHARDING: list[Pass] = [
    narrow_gathers,
    gather_again,
    bucket_gathers,
    bucket_scatters,
    merge_small_sums,
]
_CUDA_KERNELS: list[Pass] = [
    spell_out_reductions,
    convert_parameters_last,
    launch_together,
    select_instead_of_stacking,
]

_CPU_KERNELS: list[Pass] = [spell_out_batch_norms, convert_parameters_last, share_update_loops]


class Target(NamedTuple):
    """How a graph is to run."""

    # Inductor gets it. Otherwise it runs op by op, maybe only once.
    fuses: bool
    runs_once: bool = False
    # Memory matters more than time.
    smallest_chunks: bool = False
    # What a budget asks for, if the graph would need more.
    fit: Fit | None = None
    # It is compiled as one graph, however long that takes, since pieces hold more.
    is_whole: bool = False


def stages_for(
    program: Program,
    options: Options,
    accumulates: bool = False,
    plan: PrecisionPlan = _NO_REPAIRS,
    flushed: frozenset[int] | None = None,
    target: Target | None = None,
    packing: Packing | None = None,
    drops_checkpoints: bool = False,
) -> Stages:
    """The passes of each stage. A stage that these options leave out has none.

    `accumulates` asks for the graph of a call that is not the last of its window. `plan` holds the
    repairs so far. `flushed` asks for the graph of a flush, with these outputs. The `target`
    is that of the options by default. A `packing` asks for the graph that takes lists of live rows.
    """
    target = target or Target(options.backend == "inductor")
    fuses, runs_once, smallest_chunks, fit, is_whole = target
    on_cuda = program.device.type == "cuda"
    dtype, steps = options.dtype or program.default_dtype, options.accumulation_steps
    scale, checks, group = options.scale_for(dtype), options.skip_nonfinite, options.process_group
    is_half, is_fp16 = dtype in HALF_DTYPES or options.fp8, dtype == torch.float16
    # An fp8 matmul gives bf16, so what bf16 would spoil stays out of it even in an fp32 step.
    narrow = dtype if dtype in HALF_DTYPES else torch.bfloat16
    repair = partial(apply_precision_plan, plan=plan, dtype=dtype, fp8=options.fp8)
    split = partial(split_for_accumulation, steps=steps, accumulates=accumulates)
    if flushed is not None:
        split = partial(keep_update_alone, outputs=flushed)
    # A call that is retried settles its own overflow.
    in_grad = program.accumulates_in_grad and not options.retries
    verdict = partial(decide_skip, in_window=steps > 1, watches=is_fp16, in_grad=in_grad)
    keep_state = partial(keep_state_exact, is_fp16=is_fp16, has_checks=checks)
    sharding, has_retries = _if(program.is_sharded, *_SHARDING), options.retries > 0
    in_range = partial(keep_results_in_range, has_retries=has_retries, has_group=bool(group))
    mixed: Table = {
        "capture": [*_if(steps > 1, keep_unused_gradients), Program.remove_dead_code],
        "heads": _if(on_cuda, share_heads),
        "masters": [
            partial(add_masters, is_compact=options.compact_state),
            pin_foreign_layouts,
            name_values,
        ],
        "widen": _if(is_half and plan.repairs, repair),
        "ranges": _if(is_half, partial(keep_out_of_range_ops, dtype=narrow)),
        "dataflow": _if(
            is_half, keep_sensitive_ops, keep_state, *_if(checks and is_fp16, in_range)
        ),
        "cast": [scale_operands, *_if(options.fp8, choose_fp8), partial(insert_casts, dtype=dtype)],
        "scale": _if(scale, scale_seeds),
        "unscale": _if(scale or checks, sink_unscales),
        "average": [partial(mark_averages, group=group.group_name, ranks=group.size())]
        if group
        else [],
        "finite_check": _if(checks, check_gradients),
        "watch": _if(checks and is_fp16, check_forward_overflow),
        "blame": _if(checks, find_skip_cause),
        "window": _if(steps > 1, split),
        "verdict": [check_operands_of_gradients, verdict, compare_exchanges],
        "check_update": _if(checks, check_updates),
        "compact": _if(options.compact_state, partial(compact_state, plan=plan)),
        "gate": [check_other_operands, partial(gate_writes, has_retries=has_retries)],
        "update_scale": _if(isinstance(scale, DynamicScale), update_loss_scale),
        "assumptions": [
            *_if(checks and is_fp16, check_results),
            partial(stop_on_offense, has_retries=has_retries),
            *_if(program.assumptions, check_launches, check_branches),
        ],
        "all_reduce": _if(group or program.groups, *sharding, insert_all_reduces),
        HINTS: _if(drops_checkpoints, drop_checkpoints),
        ROWS: [partial(pack_rows, packing=packing)],
        "attention": [replace_fixed_masks, choose_attention_kernels],
        "cleanup": [
            *_if(options.fp8, multiply_in_fp8),
            transpose_widened_convolutions,
            clean_up,
        ],
    }
    optimizing: Table = {
        "embeddings": _if(fuses, add_rows_in_place),
        "padding": _if(fuses and on_cuda, pad_matmuls),
        "chunks": [partial(chunk_logits, at_any_cost=smallest_chunks)],
        "recompute": [
            widen_late,
            partial(dequantize_where_read, fused=fuses),
            *_if(fuses, recompute_activations),
        ],
    }
    emulate = partial(emulate_half_ops, fused=fuses)
    lowering: Table = {
        "short_attention": _if(fuses and not on_cuda, unfuse_short_attention),
        "channels_last": _if(fuses, convolve_channels_last),
        "emulation": [emulate_fp8, emulate, keep_roundings] if fuses else [emulate],
        "narrow_storage": _if(
            fuses,
            *(mask_before_unpooling, store_feature_maps_narrow, read_narrow_copies),
            hold_sums_of_products,
        ),
        "cross_entropy": _if(fuses, spell_out_cross_entropy),
        "checkpoints": _if(fuses, pin_recomputation),
        "fusion": _if(fuses, spell_out_pooling, store_masks_as_bools, place_overflow_checks),
        "copies": _if(not fuses, return_without_cloning) + _if(runs_once, make_zeros_late),
        EVERY_LAYER: _if(fuses, share_reductions),
        "repeats": _if(fuses and not is_whole, mark_repeats),
    }
    kernels: Table = {
        "kernels": (_CUDA_KERNELS if on_cuda else _CPU_KERNELS)
        if fuses
        else [commit_in_place, convert_when_run],
        # Each graph that Inductor gets goes through this one, a body too.
        "inductor": _if(
            fuses,
            divide_means_by_count,
            compute_scalars_once,
            store_padded_labels,
            store_permutations,
            lower_launches,
            convert_when_run,
            state_known_sizes,
        ),
    }
    trim = _if(fit, apply_masks_separately)
    trim += [partial(recompute_to_fit, fused=fuses, fit=fit)] if fit else []
    stages = _in_form(mixed, Form.MIXED) | _in_form(optimizing | lowering, Form.OPTIMIZED)
    stages[BUDGET] = Stage(trim, Form.OPTIMIZED, skips_bodies=True)
    # Ranks put their gradients into buckets of a fixed size, whatever the layers are.
    if not (group or program.exchanges):
        stages |= _abridging(stages, HINTS if steps > 1 or options.compact_state else "ranges")
    return _with_user_passes(stages | _in_form(kernels, Form.KERNELS), options.passes or {})


def _if(applies: object, *passes: Pass) -> list[Pass]:
    return list(passes) if applies else []


def _in_form(table: Table, form: Form) -> Stages:
    return {name: Stage(passes, form) for name, passes in table.items()}


def _abridging(stages: Stages, first: str) -> Stages:
    """The stages from this one on, as far as they treat one layer like another."""
    return {
        name: stage._replace(abridges=name == first, needs_every_layer=False)
        for name, stage in between(stages, first, EVERY_LAYER).items()
    }


def _with_user_passes(ours: Stages, theirs: Mapping[str, tuple[object, ...]]) -> Stages:
    """Each of the user's passes is a stage of its own."""
    stages: Stages = {}
    for name, stage in ours.items():
        stages[name] = stage
        for function in theirs.get(name, ()):
            own = name_for(function, taken={*ours, *stages})
            stages[own] = Stage([UserPass(own, function)], stage.form, skips_bodies=True)
    return stages


def require_known_stages(options: Options) -> None:
    for stage in options.passes or ():
        known = [*up_to(stages_for(Program(), Options()), LOWERING), BUDGET]
        require(stage in known, "each key of passes", stage, f"one of {', '.join(known)}")


def first_hidden(stages: Stages) -> str:
    """The stage in front of which the traces end."""
    shows_budget = any(stage.passes for stage in between(stages, BUDGET, KERNELS).values())
    return KERNELS if shows_budget else LOWERING


def shown(mixed: Draft, stages: Stages) -> Draft:
    """`step.graph`, from the graph that the first part has left."""
    return mixed.after(between(stages, OPTIMIZING, first_hidden(stages)))


def compile_part(part: Program, backend: Backend) -> _torch.Boxed:
    """For a graph that has been cut from a step, which a user's pass need not understand."""
    stages = stages_for(part, Options(), target=Target(backend.fuses))
    return backend.compile(rewrite(part, between(stages, OPTIMIZING, KERNELS)), stages)


class Traces(Mapping[str, fx.GraphModule]):
    """The graph as captured and after each stage. Few look, so the passes are run again for it."""

    def __init__(self, captured: Program, stages: Stages, last: Draft | None) -> None:
        """`last` is the result of all these stages, if a call has needed that."""
        self._captured, self._stages = captured, up_to(stages, first_hidden(stages))
        unnamed = between(stages, LOWERING, BUDGET)
        self._names, self.last = [name for name in self._stages if name not in unnamed], last

    @functools.cached_property
    def _modules(self) -> Mapping[str, fx.GraphModule]:
        manager = PassManager(self._captured.copy())
        modules = {self._names[-1]: StepGraph.of(self.last.in_full())} if self.last else {}
        for name, stage in self._stages.items():
            if name not in modules:
                manager.run_stage(stage)
                modules |= {name: StepGraph.of(manager.program)} if name in self._names else {}
        return modules

    def __getitem__(self, name: str) -> fx.GraphModule:
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"Traces({', '.join(self)})"
