"""What an audit has measured, and the repairs that audits have made."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from amppass import ir
from amppass.ir import Repair
from amppass.ir.flops import flops_of
from amppass.report.document import Section, Table, as_html, as_text, percent
from amppass.report.nodes import dtype_name

_REMEDIES = {"widen": "in float32", "scale": "on operands that are scaled by powers of two"}
_TARGETS_SHOWN = 6


class LayerError(NamedTuple):
    """The relative error, by norm, of the gradients of one module's parameters."""

    layer: str
    before: float
    after: float


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """What `step.audit()` returns. It prints as a table."""

    dtype: torch.dtype
    # The number of the training call that it came before.
    call: int
    layers: tuple[LayerError, ...] = ()
    repairs: tuple[Repair, ...] = ()
    # Why nothing was measured, if nothing was.
    left_out: str | None = None
    # The relative error that fp8 adds to each matmul's result. The layers are measured without it.
    in_fp8: tuple[tuple[str, float], ...] = ()

    def __repr__(self) -> str:
        return as_text([self.section()])

    def _repr_html_(self) -> str:
        return as_html([self.section()])

    def section(self) -> Section:
        title = (
            f"Audit before call {self.call}: gradients in {dtype_name(self.dtype)} against float32"
        )
        if self.left_out:
            return Section(title, [f"Nothing was measured, because {self.left_out}."])
        columns = 3 if self.repairs else 2
        worst_first = sorted(self.layers, key=lambda each: each.before, reverse=True)
        rows = [(name, *map(_error, errors))[:columns] for name, *errors in worst_first]
        table = Table(("layer", "relative error", "after repair")[:columns], rows, numeric=[1, 2])
        said = [f"Repaired: {describe_repair(each)}" for each in self.repairs]
        worst = sorted(self.in_fp8, key=lambda each: each[1], reverse=True)
        rows = [(name, _error(error)) for name, error in worst]
        fp8 = [Table(("matmul", "error that fp8 adds"), rows, numeric=[1])] if rows else []
        return Section(title, [*(said or ["It made no repair."]), table, *fp8])


def _error(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "not finite"


def _targets(repair: Repair) -> str:
    more = len(repair.targets) - _TARGETS_SHOWN
    return ", ".join(repair.targets[:_TARGETS_SHOWN]) + (f" and {more} more" if more > 0 else "")


def describe_repair(repair: Repair) -> str:
    if repair.action == "widen_state":
        return (
            f"this optimizer state stays in float32 from now on, because {repair.cause}: "
            f"{_targets(repair)}. The worst update's relative error was {_error(repair.before)}."
        )
    if repair.action == "leave_fp8":
        return (
            f"{_targets(repair)} no longer runs in fp8, because {repair.cause} ({repair.where}). "
            f"Its relative error was {_error(repair.before)}."
        )
    return (
        f"16 bits spoil a gradient, because {repair.cause} ({repair.where}). From now on these run "
        f"{_REMEDIES[repair.action]}: {_targets(repair)}. The worst layer's relative error was "
        f"{_error(repair.before)}, and is now {_error(repair.after)}."
    )


def repairs_section(repairs: Sequence[Repair], graph: fx.Graph | None) -> Section:
    """A repair costs the FLOPs of this graph that it runs in fp32."""
    flops = {n: count for n in (graph.nodes if graph else ()) if (count := flops_of(n))}
    wide = [node for node in flops if ir.val(node.args[0]).itemsize > 2]
    parts = []
    for repair in repairs:
        cost = sum(flops[node] for node in wide if repair.action == "widen" and repair.covers(node))
        share = percent(cost / (sum(flops.values()) or 1))
        has_cost = bool(flops) and repair.action in _REMEDIES
        parts.append(describe_repair(repair) + f" That widens {share} of the FLOPs." * has_cost)
    return Section("Repairs", parts)
