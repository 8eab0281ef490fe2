"""Times the stages of a step's start, and says what a long wait is for."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import gc
import logging
import time
from collections.abc import Iterator

logger = logging.getLogger(__name__)

TRACING, REWRITING, AUDITING, COMPILING = "tracing", "rewriting", "auditing", "compiling"
# In seconds. A call that has waited this long says what for, and then again at this interval.
PATIENCE, INTERVAL = 5.0, 20.0

_active: contextvars.ContextVar[Progress | None] = contextvars.ContextVar("progress", default=None)


class Progress:
    """Of one step. It is entered for the time of each call."""

    def __init__(self, name: str) -> None:
        self.name, self.seconds = name, collections.defaultdict[str, float](float)
        self.stage: str | None = None
        self.reason = ""
        self._start = self._switched = self._last_said = 0.0
        # The stages and reasons that this call has warned of.
        self._said: set[tuple[str | None, str]] = set()

    def __enter__(self) -> None:
        self._start, self._token = time.monotonic(), _active.set(self)
        self._collects = gc.isenabled()

    def __exit__(self, failure: object, *_: object) -> None:
        _active.reset(self._token)
        if failure:  # an interrupt may have cut the end of a stage short
            self.switch_to(None, "")
            if self._collects:
                gc.enable()
        if self._said and not failure:
            waited = time.monotonic() - self._start
            logger.warning("amppass: this call of %s took %.0f s", self.name, waited)
        self._said.clear()

    def switch_to(self, stage: str | None, reason: str) -> None:
        now = time.monotonic()
        if self.stage:
            self.seconds[self.stage] += now - self._switched
        self.stage, self.reason, self._switched = stage, reason, now

    def say(self, how_far: str, is_long: bool) -> None:
        now = time.monotonic()
        is_long |= now - self._start >= PATIENCE
        if is_long:
            self._last_said = now
            self._said.add((self.stage, self.reason))
        parts = f"{self.stage} {self.name}", self.reason, how_far and f"({how_far})", "..."
        level = logging.WARNING if is_long else logging.INFO
        logger.log(level, "amppass: %s", " ".join(filter(None, parts)))

    @property
    def is_due(self) -> bool:
        now, is_news = time.monotonic(), (self.stage, self.reason) not in self._said
        return now - self._start >= PATIENCE and (is_news or now - self._last_said >= INTERVAL)


@contextlib.contextmanager
def stage(name: str, reason: str = "") -> Iterator[None]:
    """The time goes to the outermost stage, unless it is spent compiling.

    In a message, the `reason` follows the name of the step. The collector waits meanwhile: it would
    go through a graph's many objects again and again, and the ops of a finalizer that it ran would
    join a trace, ours or Inductor's.
    """
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        if (progress := _active.get()) and (name == COMPILING or not progress.stage):
            undo.callback(progress.switch_to, progress.stage, progress.reason)
            progress.switch_to(name, reason)
        yield


def is_due() -> bool:
    """Whether the call has become slow, and has not said so lately."""
    return bool((progress := _active.get()) and progress.stage and progress.is_due)


def tick(how_far: str = "") -> None:
    """Called often during a stage."""
    if is_due():
        announce(how_far, is_long=True)


def announce(how_far: str, is_long: bool) -> None:
    """In front of work that cannot tick. It is a warning if that work or the call is long."""
    if (progress := _active.get()) and progress.stage:
        progress.say(how_far, is_long)
