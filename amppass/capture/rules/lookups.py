"""Functions that look up what the walk cannot reach through any slot.

These are the ones under `functools.lru_cache`, and those that return state of Python's or torch's.
The guard code makes the same call, so the result is followed like the value of an attribute.
"""

from __future__ import annotations

import decimal
import functools
import logging
import multiprocessing
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from amppass.capture.base import PROGRAM, Owner, Rules, caller, module_owner
from amppass.capture.guards import Known, Source
from amppass.capture.parts import Rule
from amppass.capture.state import CONSTANTS, LRU_CACHE

_GETTERS = [
    *((logging, "getLogger"), (threading, "current_thread"), (multiprocessing, "current_process")),
    *((logging.Logger, "getEffectiveLevel"), (threading, "main_thread"), (decimal, "getcontext")),
    *((sys, "getrecursionlimit"), (torch, "initial_seed"), (torch, "get_num_threads")),
    *((torch, "get_float32_matmul_precision"), (torch, "are_deterministic_algorithms_enabled")),
]


class Lookups(Rule):
    def register(self, rules: Rules) -> None:
        rules.objects[LRU_CACHE] = self._stand_in
        rules.patches |= dict.fromkeys(_GETTERS, self._get)
        for getter in (getattr(*slot) for slot in _GETTERS):
            rules.substitutes[f"{getter.__module__}.{getter.__qualname__}"] = self._following

    def _following(self, getter: Any) -> Any:
        return self._context.while_tracing(getter, functools.partial(self._get, getter))

    def _get(self, getter: Any, *args: Any, **kwargs: Any) -> Any:
        """A library asks for its own purposes, which cost no guard."""
        if caller() is not Owner.USER:
            return getter(*args, **kwargs)
        source = Source(self._context.guards.constant(getter), getter.__name__)
        return self._call(getter, source, args, kwargs)

    def _stand_in(self, cached: Any, source: Source) -> Any:
        if module_owner(cached.__module__) not in PROGRAM:
            return cached
        stand_in = self._context.while_tracing(
            cached, lambda *args, **kwargs: self._call(cached, source, args, kwargs)
        )
        for name in ("cache_clear", "cache_info"):
            call = functools.partial(self._context.rules.opaque.host, getattr(cached, name), (), {})
            setattr(stand_in, name, call)
        return stand_in

    def _call(self, function: Any, source: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [self._known(each) for each in (*args, *kwargs.values())]
        known = [each for each in given if each]
        if len(known) < len(given):  # or the cache would keep tensors of the trace
            return getattr(function, "__wrapped__", function)(*args, **kwargs)
        guards, named = self._context.guards, dict(zip(kwargs, known[len(args) :], strict=True))
        code = f"{source}({Known.as_arguments(known[: len(args)], named)})"
        with self._context.paused(), self._parts.real_state.restored():
            result = guards.value_now(code)
        if module_owner(function.__module__) is Owner.PACKAGE and isinstance(result, CONSTANTS):
            return result  # a library has asked what is installed
        path = f"{source.path}({', '.join(each.path for each in known)})"
        return self._parts.reader.visit(result, guards.fetch(code, path, source))

    def _known(self, value: Any) -> Known | None:
        source = self._context.reachable.source_of(value)
        if source and not issubclass(type(value), Tensor):
            return Known(str(source), value, source.path)
        return self._parts.reader.known(value)
