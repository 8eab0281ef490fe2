"""Calls that are recorded during the trace, and made after every run of the graph."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from amppass import _torch
from amppass.capture.base import PROGRAM, Rules, active_rules, innermost_line, is_capturing, owner
from amppass.capture.guards import Proxy, Source
from amppass.capture.recording import TraceContext
from amppass.capture.replay.reconstruction import CallValues, Templates, once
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
    """The result of a call that is made after the graph. The step can return it or store it.

    Any other use starts the trace over, with the call made at its place.
    """

    __slots__ = ()
    amppass_comes_later = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        is_the_step = owner(sys._getframe(1)) in PROGRAM
        return self.amppass_on_use() if is_the_step and is_capturing() else Pending

    def __getattr__(self, name: str) -> Any:
        return self.amppass_on_use() if is_capturing() else getattr(self.amppass_value, name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = _torch.pytree.tree_leaves((args, kwargs))
        return next(each for each in leaves if type(each) is Pending).amppass_on_use()


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


class HostCalls:
    def __init__(self, context: TraceContext, templates: Templates, effects: Effects) -> None:
        self._context, self._templates, self._effects = context, templates, effects

    def register(self, rules: Rules) -> None:
        rules.call_host = self._call_host

    def _call_host(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__ if type(function) is types.FunctionType else "a host function"
        place = f"{name} at {innermost_line()}"
        if place in self._context.history.in_graph:
            return self._context.rules.call_in_place(name, function, args, kwargs)
        return self.record(_call, function, args, kwargs, place=place)

    def record(
        self,
        function: Any,
        *args: Any,
        when: When = When.ALWAYS,
        sees_state: bool = True,
        place: str = "",
    ) -> Any:
        """`place` names the call, in case the step turns out to need its result."""
        with self._context.internal():
            if sees_state:  # so the assignments that the step has made so far go first
                self._effects.flush()
            arguments = self._templates.plan_now(args)

            @once
            def result(call: CallValues) -> Any:
                return function(*arguments(call))

            self._effects.add(lambda _: None, result, when=when, stores=False)
            needed = functools.partial(self._context.history.move_into_graph, place)
            pending = Pending(object(), Source("", "a host call"), needed)
            self._templates.define(pending, result)
        return pending

    def record_output(self, function: Any, *args: Any, **kwargs: Any) -> None:
        self.record(functools.partial(_call, function), args, kwargs, sees_state=False)
