"""Calls that are recorded during the trace, and made after every run of the graph."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from amppass.capture.base import Rules, active_rules, is_capturing, refuse
from amppass.capture.guards import Proxy, Source
from amppass.capture.recording import TraceContext
from amppass.capture.replay.reconstruction import Call, Templates, once
from amppass.capture.replay.side_effects import Effects, When

P = ParamSpec("P")
R = TypeVar("R")


class Host(Generic[P, R]):
    """What `amppass.host` returns."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        self.__wrapped__ = function
        if not is_capturing():  # there, asking a stand-in for its name would count as using it
            functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        rules = active_rules()
        if rules is None:
            return self.__wrapped__(*args, **kwargs)
        return rules.call_host(self.__wrapped__, args, kwargs)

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
    def __init__(self, context: TraceContext, templates: Templates, effects: Effects) -> None:
        self._context, self._templates, self._effects = context, templates, effects

    def register(self, rules: Rules) -> None:
        rules.call_host = functools.partial(self.record, _call)

    def record(
        self, function: Any, *args: Any, when: When = When.ALWAYS, sees_state: bool = True
    ) -> Any:
        with self._context.internal():
            if sees_state:  # so the assignments that the step has made so far go first
                self._effects.flush()
            arguments = self._templates.plan_now(args)

            @once
            def result(call: Call) -> Any:
                return function(*arguments(call))

            self._effects.add(lambda _: None, result, when=when, stores=False)
            pending = Pending(object(), Source("", "a host call"), _refuse_use)
            self._templates.define(pending, result)
        return pending

    def record_output(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self.record(functools.partial(_call, function), args, kwargs, sees_state=False)
