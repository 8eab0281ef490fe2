"""Printing, logging and warnings, which are put off until after the graph in every call."""

from __future__ import annotations

import functools
import io
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from amppass import _torch
from amppass.capture.base import Owner, Rules, active_rules, owner, stack
from amppass.capture.opaque import Opaque
from amppass.capture.parts import Rule

_LEVELS = {n: getattr(logging, n.upper()) for n in "debug info warning error critical".split()}
# Functions that return nothing, and are simply called after the graph has run.
_DEFERRED = [
    (torch.cuda, "synchronize"),
    (torch.cuda, "empty_cache"),
    (torch.distributed, "barrier"),
]


class Output(Rule):
    def _record(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self._effects.call(lambda a, k: function(*a, **k), args, kwargs, sees_state=False)

    def register(self, rules: Rules) -> None:
        warn = {"warn": self.warn}
        rules.substitutes["warnings"] = lambda module: types.SimpleNamespace(**vars(module) | warn)
        rules.substitutes["_warnings.warn"] = lambda _: self.warn
        rules.patches |= {slot: self._record for slot in _DEFERRED if hasattr(*slot)}
        rules.patches[logging.Logger, "isEnabledFor"] = self._is_enabled
        for name, level in (_LEVELS | {"log": None}).items():
            rules.patches[logging.Logger, name] = functools.partial(self._log, level)

    def print(self, *values: Any, file: Any = None, **kwargs: Any) -> None:
        # Formatted now, because the step may go on to change a list that it prints.
        texts = [str(value) for value in values]
        if type(file) is Opaque:  # in order with the other uses of that file
            line = io.StringIO()
            print(*texts, file=line, **kwargs)
            file.write(line.getvalue())
            file.flush() if kwargs.get("flush") else None
        else:
            self._record(print, *texts, file=file, **kwargs)

    def warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any
    ) -> None:
        if active_rules() is not self._context.rules:
            warnings.warn(message, category, stacklevel + 1)
            return
        callers = [frame for frame in stack() if owner(frame) is not Owner.AMPPASS]
        frame = callers[min(stacklevel, len(callers)) - 1]
        where = {"filename": frame.f_code.co_filename, "lineno": frame.f_lineno}
        self._record(functools.partial(_warn_at, frame.f_globals, **where), message, category)

    def _log(
        self, level: int | None, method: Any, logger: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        if level == logging.DEBUG and logger.name.startswith(_torch.SYMBOLS_LOGGER):
            return  # it comes with every step of arithmetic on a size
        caller = next((f for f in stack() if owner(f) not in (Owner.AMPPASS, Owner.STDLIB)), None)
        if caller is None or _is_diagnostic(caller):
            with self._context.paused():
                method(logger, *args, **kwargs)
            return
        error = sys.exc_info() if kwargs.get("exc_info") else None
        place = (caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name, error)
        args = args if level is None else (level, *args)
        self._record(functools.partial(_log_at, logger, place), kwargs.get("extra"), *args)

    def _is_enabled(self, method: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
        guards = self._context.guards
        with self._context.paused():
            call = f"{guards.constant(logger)}.isEnabledFor({int(level)})"
            guards.require_equal(
                guards.fetch(call, f"the level of {logger.name}"), method(logger, level)
            )
            return method(logger, level)


def _log_at(
    logger: logging.Logger, place: Any, extra: Any, level: int, message: Any, *args: Any
) -> None:
    if logger.isEnabledFor(level):
        filename, line, function, error = place
        logger.handle(
            logger.makeRecord(
                logger.name, level, filename, line, message, args, error, function, extra
            )
        )


def _is_diagnostic(caller: types.FrameType) -> bool:
    """Torch's own messages, and a library's `warning_once`, belong to the first call alone."""
    kind = owner(caller)
    return kind is Owner.TORCH or (
        kind is Owner.PACKAGE and caller.f_code.co_name.endswith("_once")
    )


def _warn_at(scope: dict[str, Any], message: Any, category: Any, **where: Any) -> None:
    shown = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        message, category or UserWarning, module=scope.get("__name__"), registry=shown, **where
    )
