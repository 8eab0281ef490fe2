"""One bar per contender and workload: its speed as a multiple of the best peer's."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

GREYS = ("#d0d4da", "#b4bac3", "#959da9", "#737d8c", "#566070", "#3d4654")
BLUES = ("#1f6feb", "#0a3a8c")


def draw(speeds: dict[str, dict[str, list[float]]], title: str, path: Path) -> None:
    """`speeds` has, by workload and contender, the ratio in each round."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, names = figure.subplots(), list(next(iter(speeds.values())))
    width, greys, blues = 0.8 / len(names), iter(GREYS), iter(BLUES)
    for index, name in enumerate(names):
        is_ours = name.startswith("amppass")
        quartiles = [statistics.quantiles(ratios[name]) for ratios in speeds.values()]
        bars = axes.bar(
            [place - 0.4 + (index + 0.5) * width for place in range(len(speeds))],
            [median for _, median, _ in quartiles],
            width,
            yerr=list(zip(*((mid - low, high - mid) for low, mid, high in quartiles), strict=True)),
            error_kw={"linewidth": 0.8},
            color=next(blues if is_ours else greys),
            label=name,
        )
        if is_ours:
            axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set(title=title, ylabel="steps per second / best peer")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=2)
    figure.savefig(path, dpi=130)
