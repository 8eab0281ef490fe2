"""Keeps a CUDA graph's inputs at their addresses, whatever the user's loop does between calls.

Inductor records the graph again whenever an input that it uses in place has a new address. That is
right for a rare move, such as a loaded checkpoint. But `zero_grad()` frees the gradients, and a
loop may replace a weight or a buffer each time round. Such an input gets a stand-in that never
moves. The input is copied there before each replay, and back afterwards if the graph writes to it.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from amppass import _torch, ir
from amppass.ir import Program

# A stand-in takes memory, so this many recordings come first, and one more for so many calls.
RECORDINGS, CALLS_FOR_A_RECORDING = 3, 1000


class Addresses:
    """Inputs are known by their positions. `static` are those that Inductor uses in place."""

    def __init__(self, program: Program, static: Sequence[int]) -> None:
        nodes, written = program.inputs, {write.args[0] for write in program.writes}
        self._in_place = [i for i in static if ir.val(nodes[i]).is_cuda]
        self._written = {i for i in self._in_place if nodes[i] in written}
        # The master of a gradient has the same name.
        names = {ir.notes(node).source for node in nodes if ir.notes(node).role == "grad"}
        self._gradients = {i for i in self._in_place if ir.notes(nodes[i]).source in names}
        # The addresses of the inputs in each recording, from the newest to the oldest.
        self._recorded: list[list[int | None]] = []
        self._moving: list[int] = []
        self._stand_ins: dict[Any, Tensor] = {}
        self._calls = 0

    def keeping(self, run: _torch.Boxed) -> _torch.Boxed:
        def run_at_known_addresses(inputs: list[Any]) -> Sequence[Any]:
            self._watch(inputs)
            if not self._moving:
                return run(inputs)
            given = inputs.copy()
            for i in self._moving:
                given[i] = self._stand_in(i, inputs[i])
            _copy((given[i], inputs[i]) for i in self._moving)
            outputs = run(given.copy())
            _copy((inputs[i], given[i]) for i in self._moving if i in self._written)
            return outputs

        return run_at_known_addresses

    def _watch(self, inputs: list[Any]) -> None:
        self._calls += 1
        if any(_torch.are_at_addresses(inputs, each, self._in_place) for each in self._recorded):
            return
        now = [x.data_ptr() if isinstance(x, Tensor) else None for x in inputs]
        self._recorded.insert(0, now)
        if len(self._recorded) > RECORDINGS + self._calls // CALLS_FOR_A_RECORDING:
            moved = {i for i in self._in_place if any(old[i] != now[i] for old in self._recorded)}
            # Gradients are freed together, though the allocator may put some back where they were.
            moved |= self._gradients if moved & self._gradients else set()
            self._moving += sorted(moved)
            self._in_place = [i for i in self._in_place if i not in moved]
            self._recorded = [now]

    def _stand_in(self, position: int, x: Tensor) -> Tensor:
        if (key := (position, x.shape, x.stride())) not in self._stand_ins:
            with torch.inference_mode(False):
                self._stand_ins[key] = x.new_empty_strided(x.shape, x.stride())
        return self._stand_ins[key]


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Into the first of each pair, with one launch for each dtype."""
    alike: dict[Any, tuple[list[Tensor], list[Tensor]]] = collections.defaultdict(lambda: ([], []))
    for target, source in pairs:
        targets, sources = alike[target.dtype]
        targets.append(_unexpanded(target))
        sources.append(_unexpanded(source))
    for targets, sources in alike.values():
        _torch.copy_all(targets, sources)


def _unexpanded(x: Tensor) -> Tensor:
    """Torch refuses to write to a tensor whose elements share memory."""
    if all(strides := x.stride()):
        return x
    sizes = [n if stride else min(n, 1) for n, stride in zip(x.shape, strides, strict=True)]
    return x.as_strided(sizes, strides)
