"""Tells `explain()` how each tensor of an optimizer's state is stored, and why."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from amppass import ir
from amppass.ir.precision_plan import POSITIVE, ROOTED, SIGNED
from amppass.passes.analysis.state_codes import slots_of
from amppass.report.facts import StateForm
from amppass.report.nodes import dtype_name
from amppass.runtime.launch import Launcher

_FORMS = {
    SIGNED: ("8 bits with a sign", "it may be negative"),
    POSITIVE: ("8 bits without a sign", "it is never negative"),
    ROOTED: ("8 bits without a sign", "its root is taken"),
}


def state_forms(launcher: Launcher, errors: Mapping[str, float]) -> Iterator[StateForm]:
    captured, codes = launcher.trace.program, launcher.plan.codes
    slots = slots_of(captured)
    held = {ir.notes(n).source: n for n in captured.inputs if ir.notes(n).role == "optimizer"}
    for name, node in (held | {name: old or new for name, (old, new) in slots.items()}).items():
        value, code = ir.val(node), codes.get(name, "the step does not update it in place")
        form, size = dtype_name(value.dtype), value.numel() * value.itemsize
        if code in _FORMS and ir.is_compactable(value):
            form, reason = _FORMS[code]
            size = value.numel() + 4 * ir.group_count(value.numel())
        elif value.numel() <= ir.SMALL:
            reason = "it is small" if value.ndim else "it is a single number, such as a count"
        elif name not in slots:
            reason = "it belongs to a tensor subclass"
        else:
            reason = "it is not one block of float32" if code in _FORMS else code
        yield StateForm(name, form, size, reason, errors.get(name, math.nan))
