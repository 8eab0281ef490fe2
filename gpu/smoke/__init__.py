"""The smoke run: what is most likely to fail on a real GPU, and then a Llama beside stock's.

Each item runs in a process of its own, since a kernel that asserts ends the CUDA context.
"""

import re

LLAMAS = {"llama": "amppass", "llama-stock": "compile model"}
# The riskiest first.
ITEMS = (
    *("left-padding", "branch-before-embedding", "overflow-before-bce"),
    *("many-parameters", "chunks", "chunks-fp8", "reduce-overhead", *LLAMAS),
)
_LINE = re.compile(r"call (\d+): (.*)")


def line_for(call: int, seconds: float, peak_bytes: float, loss: float) -> str:
    return f"call {call}: {seconds:8.3f} s {peak_bytes / 1e9:6.2f} GB  loss {loss:6.3f}"


def side_by_side(outputs: dict[str, list[str]]) -> list[str]:
    """A table of the Llamas' calls, from the output of each part."""
    ours, stock = (
        {int(m[1]): m[2] for m in map(_LINE.match, outputs.get(f"smoke-{name}", ())) if m}
        for name in LLAMAS
    )
    rows = [(call, ours.get(call, "-"), stock.get(call, "-")) for call in sorted(ours | stock)]
    header = [("call", "amppass", "stock")] * bool(rows)
    return ["{:>4} {:>36} {:>36}".format(*row) for row in header + rows]
