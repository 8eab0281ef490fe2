"""The report on a step: what was decided, and why."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Mapping
from pathlib import Path

from torch import fx

from amppass import ir
from amppass.errors import AmpError
from amppass.report.audit import repairs_section
from amppass.report.decisions import decisions_in, folded, runs
from amppass.report.document import Section, Table, as_html, as_text, counted, percent
from amppass.report.facts import Facts
from amppass.report.memory import at_peak, memory_section, state_section
from amppass.report.nodes import dtype_name, is_inserted, op_label
from amppass.report.page import page

# By stage, what it has done if it has changed the graph.
_SAVINGS = {
    "embeddings": "An embedding adds its gradient into that of a tied weight, row by row.",
    "padding": "A matmul's sizes are padded for the tensor cores.",
    "chunks": "The loss runs in chunks of rows, so the logits are never whole.",
    "recompute": "The backward pass computes some activations again instead of holding them.",
    "memory_budget": "The backward pass computes as much again as the budget demands.",
}


class Explanation:
    """A step as it was when `explain()` was called. Print it, show it in a notebook, or save it."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._decisions = decisions_in(facts.graph, facts.dtype) if facts.graph else []
        self._flops = sum(decision.flops for decision in self._decisions)

    @property
    def share_in_16_bits(self) -> float:
        """Of the FLOPs of matmuls, convolutions and attention. NaN if there are none yet."""
        narrow = sum(decision.flops for decision in self._decisions if decision.is_narrow)
        return narrow / self._flops if self._flops else math.nan

    @property
    def share_skipped(self) -> float:
        """Of the FLOPs of matmuls and convolutions, since nothing in the last call needed them."""
        return self._facts.share_skipped

    @property
    def peak_bytes(self) -> int:
        """The most that the tensors of a steady call are predicted to hold. 0 before any call."""
        return sum(at_peak(self._facts.memory).values())

    @property
    def start_up_seconds(self) -> dict[str, float]:
        """By stage, what all calls so far have spent tracing, rewriting, auditing and compiling."""
        return dict(self._facts.seconds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page: this report, and the graph after each pass."""
        facts = self._facts
        if facts.graph is None:
            raise AmpError(f"{facts.name} has no graph to draw yet. Call it once.")
        target = Path(path)
        target.write_text(page(facts.name, self._repr_html_(), facts.traces), encoding="utf-8")

    def __repr__(self) -> str:
        return as_text(self._sections())

    def _repr_html_(self) -> str:
        return as_html(self._sections())

    def _sections(self) -> list[Section]:
        facts = self._facts
        if facts.refusal:
            return [Section(facts.name, ["It runs as plain PyTorch.", facts.refusal])]
        if facts.graph is None:
            sections = [Section(facts.name, ["It has not run yet, so it has no graph."])]
        else:
            sections = [self._summary(facts.graph), self._modules(), _inserted(facts.graph)]
        sections += [_savings(facts), memory_section(facts.memory, facts.budget)]
        sections.append(state_section(facts.state_forms))
        calls = Table(("call", "line", "made"), list(facts.opaque_calls))
        sections.append(Section("Opaque calls", [calls] if facts.opaque_calls else []))
        outside = [
            f"{name} runs as it is after the graph, unless the call is skipped ({line}). {reason}"
            for name, line, reason in facts.outside_optimizers
        ]
        outside += ["Its state is not made compact."] * bool(outside and facts.compact_state)
        sections.append(Section("Left outside the graph", outside))
        sections += [Section("Widened at run time", facts.widened), _traces(facts)]
        sections += [_start_up(facts.seconds), _skips(facts)]
        sections.append(repairs_section(facts.repairs, facts.graph))
        sections += [facts.audit.section()] if facts.audit else []
        return [section for section in sections if section.parts]

    def _summary(self, graph: fx.Graph) -> Section:
        facts = self._facts
        parts = [
            f"{percent(self.share_in_16_bits)} of the FLOPs of matmuls, convolutions and attention "
            "run in 16 bits."
            if self._flops
            else "It has no matmul, convolution or attention."
        ]
        if in_fp8 := sum(each.flops for each in self._decisions if each.dtype == ir.FP8):
            parts[0] = parts[0].replace("16 bits.", "16 bits or fewer.")
            parts.append(f"{percent(in_fp8 / self._flops)} of them all run in fp8.")
        if facts.only_accumulates:
            parts.append("The last call only accumulated gradients, so its graph has no update.")
        size = counted(len(graph.nodes), "node")
        return Section(f"{facts.name}: {dtype_name(facts.dtype)} on {facts.device}, {size}", parts)

    def _modules(self) -> Section:
        facts, dtypes = self._facts, {decision.dtype for decision in self._decisions}
        if dtypes == {self._facts.dtype} and not (self._decisions[0].is_narrow or facts.fp8):
            return Section("Modules", ["All are in float32, which is the step's dtype."])
        rows = [
            (
                each.module or "(no module)",
                dtype_name(each.dtype),
                percent(each.flops / (self._flops or 1)),
                f"{each.reason} ({each.line})" if each.line else each.reason,
            )
            for each in folded(self._decisions)
        ]
        table = Table(("module", "dtype", "FLOPs", "reason"), rows, numeric=[2])
        return Section("Modules", [table] if rows else [])


def _inserted(graph: fx.Graph) -> Section:
    counts = collections.Counter(map(op_label, filter(is_inserted, graph.nodes)))
    listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    return Section("Inserted nodes", [listed or "None."])


def _savings(facts: Facts) -> Section:
    said = [f"{stage}: {_SAVINGS[stage]}" for stage in facts.changed_by if stage in _SAVINGS]
    if facts.padding_reader:
        said.insert(0, f"rows: Padding is computed, since this reads it: {facts.padding_reader}")
    if share := facts.share_skipped:
        said.insert(0, f"rows: The last call skipped {percent(share)} of the matmuls' FLOPs.")
    return Section("Work and memory saved", said)


def _traces(facts: Facts) -> Section:
    if not (facts.calls or facts.trace_count):
        return Section("Traces", [])
    parts: list[str | Table] = [
        f"{counted(facts.trace_count, 'trace')} in {counted(facts.calls, 'call')}."
    ]
    if facts.retrace_count > len(facts.retraces):
        parts.append(f"These are the last {len(facts.retraces)} of {facts.retrace_count} retraces.")
    calls_by_cause = collections.defaultdict(list)
    for call, cause in facts.retraces:
        calls_by_cause[" ".join(cause.split())].append(call)
    rows = [(runs(calls), cause) for cause, calls in calls_by_cause.items()]
    parts += [Table(("call", "traced again because"), rows)] if rows else []
    return Section("Traces", parts)


def _start_up(seconds: Mapping[str, float]) -> Section:
    rows = [(stage, f"{each:,.1f}") for stage, each in seconds.items()]
    rows += [("in all", f"{sum(seconds.values()):,.1f}")] * (len(rows) > 1)
    return Section("Start-up", [Table(("stage", "seconds"), rows, numeric=[1])] if rows else [])


def _skips(facts: Facts) -> Section:
    parts = [
        "There is no loss scale."
        if facts.scaling == "none"
        else f"The loss scale is {facts.scale:.10g} ({facts.scaling})."
    ]
    if not facts.skips_nonfinite:
        parts.append("No call is skipped, since skip_nonfinite is False.")
    elif facts.skipped_calls:
        parts.append(f"Skipped: {facts.skipped_calls:,} of {counted(facts.calls, 'call')}.")
    elif facts.calls and not facts.consecutive_skips:
        parts.append("No call has been skipped.")
    if facts.consecutive_skips:
        parts.append(f"Skips in a row, up to now: {facts.consecutive_skips:,}.")
    return Section("Loss scale and skips", parts + ([facts.last_skip] if facts.last_skip else []))
