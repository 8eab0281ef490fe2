"""What a step says when its memory runs out: what it needs, and which option would make it fit."""

from __future__ import annotations

from amppass import ir
from amppass.options import Options
from amppass.passes.analysis.timeline import STATE
from amppass.report.memory import at_peak, size_text
from amppass.runtime.versions import Versions

# Of what compact state takes in fp32.
_COMPACT_SHARE = (1 + 4 / ir.GROUP) / 4


def advice(name: str, versions: Versions, options: Options, room: int) -> str:
    """`room` is what the step's tensors can have, those that exist included."""
    kinds = at_peak(versions.timeline())
    peak, listed = sum(kinds.values()), (f"{size_text(n)} of {kind}" for kind, n in kinds.items())
    said = f"{name} needs about {size_text(peak)} at its peak: {', '.join(listed)}."
    said += f" There is room for {size_text(room)}."
    if peak <= room:
        return (
            f"{said} So workspaces, fragmentation or another process have taken the rest. Set a "
            "memory_budget below that peak."
        )
    least = versions.least_peak()
    saved = 0 if options.compact_state else int(kinds[STATE] * (1 - _COMPACT_SHARE))
    budget, compact = 'memory_budget="auto"', "compact_state=True"
    peaks = {budget: least, compact: peak - saved, f"{compact} and {budget}": least - saved}
    if options.memory_budget == "auto":
        peaks = {compact: least - saved}
    for option, need in peaks.items():
        if need <= room:
            return (
                f"{said} It would fit with {option}, which can take it down to {size_text(need)}."
            )
    return (
        f"{said} No option takes it below {size_text(least - saved)}. Use a smaller batch with "
        "accumulation_steps, store the weights in bfloat16, or shard the model."
    )
