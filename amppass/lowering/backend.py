"""What the runtime asks of a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from amppass import _torch, ir
from amppass.ir import Program


class Prepared(NamedTuple):
    """A graph after the backend's rewrites, which may still be changed to hold less memory."""

    program: Program
    # Makes the callable, and may use the graph up. It is told whether a budget has changed it.
    finish: Callable[[Program, bool], _torch.Boxed]
    # It has logits that could be computed in chunks.
    has_logits: bool


class Backend(Protocol):
    fuses: bool

    def prepare(self, rewritten: Program, smallest_chunks: bool = False) -> Prepared: ...


def finished(prepared: Prepared, is_trimmed: bool = False) -> _torch.Boxed:
    loops = [loop for node in prepared.program.nodes if (loop := ir.notes(node).loop)]
    run = prepared.finish(prepared.program, is_trimmed)
    # The graph knows its loops by their keys alone, so the callable keeps them alive.
    return (lambda inputs, _loops=loops: run(inputs)) if loops else run  # type: ignore[misc]
