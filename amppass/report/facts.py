"""All that a report knows of a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import fx

from amppass.ir import Repair
from amppass.report.audit import Audit


class Retrace(NamedTuple):
    call: int
    cause: str


class StateForm(NamedTuple):
    """How one tensor of an optimizer's state is stored."""

    name: str
    form: str
    size: int
    reason: str
    # That of its weight's update in the last audit, or NaN.
    error: float


@dataclasses.dataclass(frozen=True)
class Facts:
    name: str
    # The graph of the last call, and its dtype and device. None before the first call.
    graph: fx.Graph | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    fp8: bool = False
    compact_state: bool = False
    traces: Mapping[str, fx.GraphModule] = dataclasses.field(default_factory=dict)
    # The stages that have added nodes to the graph of a steady call.
    changed_by: tuple[str, ...] = ()
    # The last call was not the last of its window, so its graph has no update.
    only_accumulates: bool = False

    # Of the FLOPs of its matmuls and convolutions, in the last call.
    share_skipped: float = 0.0
    # The line that reads the padding, if the step has to compute that.
    padding_reader: str | None = None

    # By kind, the bytes that are predicted while each kernel runs. Then the limit, if there is one.
    memory: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    budget: int | None = None
    # Under `compact_state`.
    state_forms: tuple[StateForm, ...] = ()

    # Why the step has fallen back to plain PyTorch, if it has.
    refusal: str | None = None
    # Each opaque call's name and line, and when it is made.
    opaque_calls: tuple[tuple[str, str, str], ...] = ()
    # Each optimizer that runs after the graph, with its line and the reason.
    outside_optimizers: tuple[tuple[str, str, str], ...] = ()

    calls: int = 0
    # By stage, the time that all calls have spent on anything but training.
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    trace_count: int = 0
    # The latest retraces, and how many there were in all.
    retraces: tuple[Retrace, ...] = ()
    retrace_count: int = 0

    # "dynamic", "fixed" or "none".
    scaling: str = "none"
    scale: float = 1.0
    skips_nonfinite: bool = True
    consecutive_skips: int = 0
    skipped_calls: int = 0
    # A sentence on what was first to be non-finite.
    last_skip: str | None = None
    # A line for each layer that was widened at run time.
    widened: tuple[str, ...] = ()
    # The last audit, and what all audits have repaired.
    audit: Audit | None = None
    repairs: tuple[Repair, ...] = ()
