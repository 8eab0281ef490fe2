"""Functions under `functools.lru_cache`, whose results the walk cannot reach through any slot.

The guard code asks the cache, so what it returns is followed like the value of an attribute.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from amppass.capture.base import PROGRAM, Owner, Rules, module_owner
from amppass.capture.guards import Source
from amppass.capture.opaque import RealState
from amppass.capture.recording import TraceContext
from amppass.capture.state import CONSTANTS, Known, Reader


class CachedFunctions:
    def __init__(self, context: TraceContext, reader: Reader, state: RealState) -> None:
        self._context, self._reader, self._state = context, reader, state

    def register(self, rules: Rules) -> None:
        rules.cached_function = self._stand_in

    def _stand_in(self, cached: Any, source: Source) -> Any:
        if module_owner(cached.__module__) not in PROGRAM:
            return cached

        @functools.wraps(cached)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if self._context.is_tracing():
                return self._call(cached, source, args, kwargs)
            return cached(*args, **kwargs)

        for name in ("cache_clear", "cache_info"):
            call = functools.partial(self._context.rules.call_host, getattr(cached, name), (), {})
            setattr(stand_in, name, call)
        return stand_in

    def _call(self, cached: Any, source: Source, args: Any, kwargs: dict[str, Any]) -> Any:
        given = [self._known(each) for each in (*args, *kwargs.values())]
        known = [each for each in given if each]
        if len(known) < len(given):  # or the cache would keep tensors of the trace
            return cached.__wrapped__(*args, **kwargs)
        guards = self._context.guards
        keywords = [""] * len(args) + [f"**{{{name!r}: " for name in kwargs]
        codes = (f"{k}{x.code}{'}' * bool(k)}" for k, x in zip(keywords, known, strict=True))
        code = f"{source}({', '.join(codes)})"
        with self._context.paused(), self._state.restored():
            result = guards.value_now(code)
        if module_owner(cached.__module__) is not Owner.USER and isinstance(result, CONSTANTS):
            return result  # a library has asked what is installed
        path = f"{source.path}({', '.join(each.path for each in known)})"
        return self._reader.visit(result, guards.fetch(code, path, source))

    def _known(self, value: Any) -> Known | None:
        source = self._context.reachable.source_of(value)
        if source and not issubclass(type(value), Tensor):
            return Known(str(source), value, source.path)
        return self._reader.known(value)
