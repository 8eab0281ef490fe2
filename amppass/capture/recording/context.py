"""What one trace writes to, and the switch that keeps amppass's own code out of the trace."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from amppass import _torch, ir
from amppass.capture.base import History, Rules, chosen_by, running_line
from amppass.capture.guards import Guards, Reachable, Source
from amppass.capture.recording.provenance import Provenance
from amppass.options import Options


class TraceContext:
    def __init__(self, definition: str, options: Options, history: History) -> None:
        # The line that defines the step, which is shown where no other line is known.
        self.definition, self.history = definition, history
        self.program, self.guards, self.rules = ir.Program(), Guards(), Rules()
        self.reachable = Reachable(self.guards, history)
        self.provenance = Provenance(definition, options, self.reachable.modules)
        self.may_fall_back = options.fallback
        self.is_running, self._thread = False, threading.get_ident()
        self.literals: list[tuple[str, str]] = []
        # Those that are assigned to a named slot are kept apart, by its holder's path and its name.
        self.assigned_literals: dict[tuple[str, str], list[tuple[str, str]]] = {}

    def note_literal(self, value: Any) -> None:
        """The trace holds this outside the graph, where a later trace can compare it."""
        if isinstance(value, (int, float, str)) and "0x" not in (text := repr(value)):
            self.literals.append((text, running_line() or self.definition.strip()))

    def file_literals(self, start: int, slot: tuple[str, str]) -> None:
        """The literals from this place on are those of an assignment."""
        self.assigned_literals.setdefault(slot, []).extend(self.literals[start:])
        del self.literals[start:]

    def update_owners(self) -> set[Source | None]:
        """Return where the optimizers are, including objects of the user's that act as one."""
        updaters = map(self.reachable.source_of, self.provenance.updaters.values())
        return {*updaters, *(source for _, source in self.reachable.optimizers)}

    def is_tracing(self) -> bool:
        """Whether the caller is the step itself, and neither our own code nor another thread."""
        return threading.get_ident() == self._thread and self.is_running

    def while_tracing(self, original: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
        """A function that is `traced` for the step, and `original` for any other caller."""
        return chosen_by(self.is_tracing, original, traced)

    @contextlib.contextmanager
    def without_modes(self) -> Iterator[None]:
        running, self.is_running = self.is_running, False
        try:
            with _torch.DisableTorchFunction(), _torch.disable_dispatch_modes():
                yield
        finally:
            self.is_running = running

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Run code of our own, which is neither recorded nor watched."""
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with self.without_modes():
                yield
        finally:
            sys.setprofile(profile)

    @contextlib.contextmanager
    def internal(self, op: Any = None, operands: Sequence[Any] = ()) -> Iterator[None]:
        """Paused, and the nodes that are added come from the line that the step is at."""
        with self.paused():
            self.program.origin = self.provenance.meta(op, operands[0].device if operands else None)
            yield
