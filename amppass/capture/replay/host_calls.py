"""Calls that are recorded during the trace, and made after every run of the graph."""

from __future__ import annotations

import functools
import logging
import sys
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

import torch

from amppass.capture.base.frames import Owner, owner, refuse, running_tracer, stack
from amppass.capture.guards.builder import Source
from amppass.capture.guards.proxy import Proxy
from amppass.capture.replay.reconstruction import Call, once
from amppass.capture.replay.side_effects import When

if TYPE_CHECKING:
    from amppass.capture.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")


class Host(Generic[P, R]):
    """What `amppass.host` returns."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        self.__wrapped__ = function
        if not running_tracer():  # there, asking a stand-in for its name would count as using it
            functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        tracer = running_tracer()
        if tracer is None:
            return self.__wrapped__(*args, **kwargs)
        return tracer.host_calls.record(_call, self.__wrapped__, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class Pending(Proxy):
    """The result of a host call. The step can return it or store it, but not use it."""

    __slots__ = ()


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _refuse_use() -> None:
    refuse(
        "The step uses the result of a host call, which is made only after the graph has run.",
        "Use the result inside the host function, or compute it before the call and pass it in.",
    )


class HostCalls:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def record(
        self, function: Any, *args: Any, when: When = When.ALWAYS, sees_state: bool = True
    ) -> Any:
        tracer = self._tracer
        with tracer.internal():
            if sees_state:  # so the assignments that the step has made so far go first
                tracer.effects.flush()
            arguments = tracer.templates.plan_now(args)

            @once
            def result(call: Call) -> Any:
                return function(*arguments(call))

            tracer.effects.add(lambda _: None, result, when=when, stores=False)
            pending = Pending(object(), Source("", "a host call"), _refuse_use)
            tracer.templates.define(pending, result)
        return pending

    def _record_output(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self.record(functools.partial(_call, function), args, kwargs, sees_state=False)

    def print(self, *values: Any, file: Any = None, **kwargs: Any) -> None:
        # Formatted now, because the step may go on to change a list that it prints.
        for value in values:
            if isinstance(value, types.SimpleNamespace):  # its repr is written in C
                self._tracer.mention_on(value, None)
        texts = [str(value) for value in values]
        if file is None or file is sys.stdout or file is sys.stderr:
            self._record_output(
                _print_to, "stderr" if file is sys.stderr else "stdout", *texts, **kwargs
            )
        else:
            self._record_output(print, *texts, file=file, **kwargs)

    def warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *_: Any, **__: Any
    ) -> None:
        if running_tracer() is not self._tracer:
            warnings.warn(message, category, stacklevel + 1)
            return
        callers = [frame for frame in stack() if owner(frame) is not Owner.AMPPASS]
        frame = callers[min(stacklevel, len(callers)) - 1]
        where = {"filename": frame.f_code.co_filename, "lineno": frame.f_lineno}
        self._record_output(
            functools.partial(_warn_at, frame.f_globals, **where), message, category
        )

    def patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        levels = {
            n: getattr(logging, n.upper())
            for n in ("debug", "info", "warning", "error", "critical")
        }
        plain = [
            (torch.cuda, "synchronize"),
            (torch.cuda, "empty_cache"),
            (torch.distributed, "barrier"),
        ]
        return [
            *(
                (logging.Logger, name, self._logging(getattr(logging.Logger, name), level))
                for name, level in (levels | {"log": None}).items()
            ),
            (
                logging.Logger,
                "isEnabledFor",
                functools.partial(self._is_enabled, logging.Logger.isEnabledFor),
            ),
            *(
                (holder, name, functools.partial(self._record_output, getattr(holder, name)))
                for holder, name in plain
                if hasattr(holder, name)
            ),
        ]

    def _logging(self, method: Callable[..., None], level: int | None) -> Callable[..., None]:
        def log(logger: logging.Logger, *args: Any, **kwargs: Any) -> None:
            callers = (f for f in stack() if owner(f) not in (Owner.AMPPASS, Owner.STDLIB))
            caller = next(callers, None)
            if caller is None or _is_diagnostic(caller):
                with self._tracer.paused():
                    method(logger, *args, **kwargs)
                return
            error = sys.exc_info() if kwargs.get("exc_info") else None
            place = (caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name, error)
            args = args if level is None else (level, *args)
            self._record_output(
                functools.partial(_log_at, logger, place), kwargs.get("extra"), *args
            )

        return log

    def _is_enabled(self, method: Callable[..., bool], logger: logging.Logger, level: int) -> bool:
        guards = self._tracer.guards
        with self._tracer.paused():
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


def _print_to(stream: str, *texts: str, **kwargs: Any) -> None:
    print(*texts, file=getattr(sys, stream), **kwargs)
