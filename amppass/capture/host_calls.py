"""Calls that are recorded during the trace, and made after every run of the graph."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from amppass.capture.frames import Owner, owner, stack
from amppass.capture.templates import Call

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer


class HostCalls:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.calls: list[Callable[[Call], Any]] = []

    def record(self, function: Any, *args: Any, **kwargs: Any) -> None:
        with self._tracer.internal():
            arguments = self._tracer.templates.snapshot((args, kwargs))

        def replay(call: Call) -> None:
            args, kwargs = arguments(call)
            function(*args, **kwargs)

        self.calls.append(replay)

    def print(self, *values: Any, file: Any = None, **kwargs: Any) -> None:
        # Formatted now, because the step may go on to change a list that it prints.
        texts = [str(value) for value in values]
        stream = (
            "stderr" if file is sys.stderr else "stdout" if file in (None, sys.stdout) else None
        )
        if stream:
            self.record(_print_to, stream, *texts, **kwargs)
        else:
            self.record(print, *texts, file=file, **kwargs)

    def patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        levels = ("debug", "info", "warning", "error", "critical", "log")
        return [
            *(
                (logging.Logger, name, self._logging(getattr(logging.Logger, name)))
                for name in levels
            ),
            *(
                (torch.cuda, name, functools.partial(self.record, getattr(torch.cuda, name)))
                for name in ("synchronize", "empty_cache")
            ),
        ]

    def _logging(self, method: Callable[..., None]) -> Callable[..., None]:
        def log(logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
            callers = (f for f in stack() if owner(f) not in (Owner.AMPPASS, Owner.STDLIB))
            caller = next(callers, None)
            if caller and owner(caller) is not Owner.USER and _is_diagnostic(logger, caller):
                with self._tracer.paused():
                    method(logger, *args, **kwargs)
            else:
                self.record(functools.partial(method, logger), *args, **kwargs)

        return log


def _is_diagnostic(logger: logging.Logger, caller: Any) -> bool:
    """Torch's own messages, and a library's `warning_once`, belong to the first call alone."""
    return owner(caller) is Owner.TORCH or caller.f_code.co_name.endswith("_once")


def _print_to(stream: str, *texts: str, **kwargs: Any) -> None:
    print(*texts, file=getattr(sys, stream), **kwargs)
