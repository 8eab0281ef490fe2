"""The order of the passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import fx

from amppass.ir import HALF_DTYPES, Program
from amppass.options import DynamicScale, Options
from amppass.passes import window
from amppass.passes.all_reduce import insert_all_reduces, mark_gradients
from amppass.passes.assumptions import branch_probe, check_assumptions
from amppass.passes.attention import choose_attention_kernels
from amppass.passes.blame import find_culprit
from amppass.passes.cast import insert_casts
from amppass.passes.check_update import check_updates
from amppass.passes.cleanup import clean_up
from amppass.passes.dataflow import keep_sensitive_ops
from amppass.passes.finite_check import insert_finite_checks
from amppass.passes.gate import gate_writes
from amppass.passes.masters import add_masters
from amppass.passes.ranges import find_ranges
from amppass.passes.scale import scale_seeds
from amppass.passes.unscale import sink_unscales
from amppass.passes.update_scale import insert_scale_update
from amppass.passes.verdict import settle_flag
from amppass.passes.watch import watch_forward
from amppass.passes.widen import widen_sites
from amppass.verify import Verifier

__all__ = ["Traces", "branch_probe", "passes_for", "rewrite"]

Passes = dict[str, Callable[[Program], None] | None]


def passes_for(
    program: Program,
    options: Options,
    accumulates: bool,
    widened: frozenset[str],
    flushed: frozenset[int] | None = None,
) -> Passes:
    """Each pass by name, with None for one that these options leave out.

    `accumulates` asks for the graph of a call that is not the last of its window. `widened` are the
    sites that have overflowed fp16. `flushed` asks for the graph of a flush, with these outputs.
    """
    dtype, group, steps = (
        options.dtype_on(program.device),
        options.process_group,
        options.accumulation_steps,
    )
    scale, checks = options.scale_for(dtype), options.skip_nonfinite
    is_fp16 = dtype == torch.float16
    split = partial(window.split, steps=steps, accumulates=accumulates)
    if flushed is not None:
        split = partial(window.flush, outputs=flushed)
    return {
        "capture": Program.remove_dead_code,
        "masters": add_masters,
        "widen": partial(widen_sites, sites=widened) if is_fp16 else None,
        "ranges": partial(find_ranges, dtype=dtype) if dtype in HALF_DTYPES else None,
        "dataflow": keep_sensitive_ops if dtype in HALF_DTYPES else None,
        "cast": partial(insert_casts, dtype=dtype),
        "scale": scale_seeds if scale else None,
        "unscale": sink_unscales if scale or checks else None,
        "average": group and partial(mark_gradients, group=group.group_name, ranks=group.size()),
        "finite_check": insert_finite_checks if checks else None,
        "watch": watch_forward if checks and is_fp16 else None,
        "blame": find_culprit if checks else None,
        "window": split if steps > 1 else None,
        "verdict": partial(settle_flag, in_window=steps > 1, watches=is_fp16),
        "check_update": check_updates if checks else None,
        "gate": gate_writes if checks else None,
        "update_scale": insert_scale_update if isinstance(scale, DynamicScale) else None,
        "assumptions": check_assumptions if program.assumptions else None,
        "all_reduce": insert_all_reduces if group or program.groups else None,
        "attention": choose_attention_kernels,
        "cleanup": clean_up,
    }


def rewrite(captured: Program, passes: Passes, before: str | None = None) -> Program:
    """A copy that has been through the passes, or through those in front of the one named."""
    program, verifier = captured.copy(), Verifier()
    for name, run in passes.items():
        if name == before:
            break
        if run:
            run(program)
            verifier.check(program, f"the {name} pass")
    return program


class Traces(Mapping[str, fx.GraphModule]):
    """The graph as captured and after each pass. Few look, so the passes are run again for it."""

    def __init__(self, captured: Program, passes: Passes) -> None:
        self._captured, self._passes = captured, passes

    @functools.cached_property
    def _modules(self) -> dict[str, fx.GraphModule]:
        program, modules = self._captured.copy(), {}
        for name, run in self._passes.items():
            if run:
                run(program)
            modules[name] = program.copy().module()
        return modules

    def __getitem__(self, name: str) -> fx.GraphModule:
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __repr__(self) -> str:
        return f"Traces({', '.join(self)})"
