"""The predicted memory of a step, as a table and as a plot."""

from __future__ import annotations

import collections
import html
import itertools
import math
from collections.abc import Mapping, Sequence

from amppass.report.document import Figure, Section, Table
from amppass.report.facts import StateForm

# By kind, the bytes while each kernel runs.
Timeline = Mapping[str, Sequence[int]]
_COLOURS = ("#bcd9f7", "#d9c8f2", "#ffcf8a", "#a5e3b5")
_WIDTH, _HEIGHT, _TEXT = 480, 140, 16


def at_peak(timeline: Timeline) -> dict[str, int]:
    return dict(
        zip(timeline, max(zip(*timeline.values(), strict=True), key=sum, default=()), strict=True)
    )


def memory_section(timeline: Timeline, budget: int | None) -> Section:
    if not (peak := sum((kinds := at_peak(timeline)).values())):
        return Section("Memory", [])
    said = f"A steady call's tensors are predicted to peak at {size_text(peak)}."
    said += f" The budget is {size_text(budget)}." if budget else ""
    rows = [(kind, size_text(size)) for kind, size in kinds.items()]
    table = Table(("kind", "at the peak"), rows, numeric=[1])
    return Section("Memory", [said, table, Figure(_plot(timeline, max(peak, budget or 0), budget))])


def state_section(state: Sequence[StateForm]) -> Section:
    """Tensors are listed together if they have one key, one form and one reason."""
    alike = collections.defaultdict(list)
    for each in state:
        alike[each.name.rpartition(".")[2], each.form, each.reason].append(each)
    rows = []
    for (key, form, reason), found in alike.items():
        errors = [each.error for each in found if not math.isnan(each.error)]
        name = f"{key} of {len(found):,} parameters" if found[1:] else found[0].name
        size = size_text(sum(each.size for each in found))
        rows.append((name, form, size, f"{max(errors):.2g}" if errors else "", reason))
    table = Table(("state", "stored as", "size", "worst error", "reason"), rows, numeric=[2, 3])
    return Section("Optimizer state", [table] if rows else [])


def size_text(count: int) -> str:
    for unit, name in ((10**9, "GB"), (10**6, "MB"), (10**3, "kB")):
        if count >= unit:
            return f"{count / unit:.3g} {name}"
    return f"{count} bytes"


def _plot(timeline: Timeline, top: int, budget: int | None) -> str:
    """The kinds are stacked. A column of pixels shows the fullest moment that falls into it."""
    moments = list(zip(*timeline.values(), strict=True))
    starts = [column * len(moments) // _WIDTH for column in range(_WIDTH + 1)]
    columns = [max(moments[a : max(b, a + 1)], key=sum) for a, b in itertools.pairwise(starts)]
    shapes = []

    def height(size: int) -> str:
        return f"{_TEXT + _HEIGHT * (1 - size / top):.1f}"

    for index, (kind, colour) in reversed(list(enumerate(zip(timeline, _COLOURS, strict=True)))):
        edge = " ".join(f"{x},{height(sum(each[: index + 1]))}" for x, each in enumerate(columns))
        shapes.append(
            f'<polygon fill="{colour}" points="0,{height(0)} {edge} {_WIDTH},{height(0)}"/>'
        )
        x, y = index * _WIDTH // len(timeline), _HEIGHT + 2 * _TEXT
        shapes.append(f'<rect fill="{colour}" x="{x}" y="{y - 10}" width="10" height="10"/>')
        shapes.append(f'<text x="{x + 14}" y="{y}">{html.escape(kind)}</text>')
    if budget:
        shapes.append(
            f'<path d="M0 {height(budget)}H{_WIDTH}" stroke="#d6247f" stroke-dasharray="4"/>'
        )
    shapes.append(
        f'<text y="{_TEXT - 4}">{size_text(top)}, from the first kernel to the last</text>'
    )
    return (
        f'<svg role="img" aria-label="Memory over the step" font-size="11" width="{_WIDTH}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT + 2 * _TEXT + 4}" style="max-width:100%">'
        f"{''.join(shapes)}</svg>"
    )
