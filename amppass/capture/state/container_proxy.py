"""A container whose contents are not guarded: a growing log, a long schedule, a NumPy array.

The guard code reads just what the step reads of it, and the step's changes are made after the
graph. Any use that its `Access` cannot follow makes it an ordinary container again.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from amppass.capture.base import is_capturing
from amppass.capture.guards import Known, Proxy, Source, on_values, show
from amppass.capture.recording import TraceContext
from amppass.capture.symbolic import TOKEN, Number, Numbers, is_plain_number

_OF_A_CONTAINER = (bool, iter, operator.contains, operator.getitem, operator.setitem)
_CONSTANTS = (type(None), type(...), bool, bytes, type)


class ContainerProxy(Proxy):
    """What the step holds in place of such a container."""

    __slots__ = ("amppass_access",)

    def amppass_apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_capturing():
            return on_values(function, args, kwargs)
        if function in _OF_A_CONTAINER:
            return function(self.amppass_access, *args[1:])
        if any(hasattr(type(arg), "amppass_uses") for arg in args):
            return NotImplemented  # an opaque object takes over
        return self.amppass_access.operate(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.amppass_value, name)
        return self.amppass_access.member(name) if is_capturing() else found

    def __len__(self) -> int:
        return self.amppass_access.plain_length() if is_capturing() else len(self.amppass_value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__getattr__("__reduce_ex__")(protocol)


class Reader:
    """Carries values between the step and the guard code, which reads the real containers."""

    def __init__(self, context: TraceContext, numbers: Numbers) -> None:
        self.context, self._reachable, self.numbers = context, context.reachable, numbers

    def visit(self, value: Any, source: Source) -> Any:
        with self.context.paused():
            return self._reachable.visit(value, source)

    def input(self, value: Any, source: Source) -> Any:
        """A number out of a container is an input from the start."""
        if not is_plain_number(value):
            return self.visit(value, source)
        return self.numbers.changing(value, source)

    def known(self, value: Any) -> Known | None:
        """None if it depends on the graph, or is nothing that can be handed to the guard code."""
        value = self.numbers.of_size(value)
        kind = type(value)
        if kind is ContainerProxy:
            return value.amppass_access.whole()
        if kind is Proxy and isinstance(value.amppass_value, str):
            source = value.amppass_source
            return Known(str(source), value.amppass_value, source.path, changes=True)
        if kind is Number:
            with self.context.internal():
                early = self.numbers.ahead_of_launch(value.expr)
            if type(early) is not Number or not (source := early.expr.source):
                return None
            return Known(str(source), early.expr.hint, source.path, changes=True)
        if kind in (tuple, list, slice):
            return self._known_parts(value)
        if issubclass(kind, str):
            is_constant = not TOKEN.search(value)
        else:
            is_constant = issubclass(kind, _CONSTANTS) or is_plain_number(value)
            if kind.__module__ in ("numpy", "numpy.dtypes"):
                is_constant, value = True, copy.copy(value)  # the step may go on to write to it
        value = getattr(value, "real_type", value) if issubclass(kind, type) else value
        if not is_constant:
            return None
        path = repr(value) if issubclass(kind, str) else show(value)  # it may name a saved tensor
        return Known(self.context.guards.constant(value), value, path)

    def _known_parts(self, value: Any) -> Known | None:
        is_slice = type(value) is slice
        found = list(map(self.known, (value.start, value.stop, value.step) if is_slice else value))
        parts = [part for part in found if part]
        if len(parts) < len(found):
            return None
        codes, values = "".join(f"{p.code}, " for p in parts), [part.value for part in parts]
        changes = any(part.changes for part in parts)
        if is_slice:
            path = ":".join("" if part.value is None else part.path for part in parts)
            return Known(f"slice({codes})", slice(*values), path.removesuffix(":"), changes)
        path = ", ".join(part.path for part in parts)
        if type(value) is list:
            return Known(f"[{codes}]", values, f"[{path}]", changes)
        return Known(f"({codes})", tuple(values), path, changes)


class Access:
    """The uses of one container in one trace. Here they all give up."""

    # The methods of the container that a subclass stands in for.
    METHODS: tuple[str, ...] = ()

    def __init__(
        self, reader: Reader, real: Any, source: Source, give_up: Callable[[], NoReturn]
    ) -> None:
        self._reader, self._guards = reader, reader.context.guards
        self._real, self._source, self.give_up = real, source, give_up
        # The calls that have not been made effects yet: of a method by its name, or of a function.
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []
        self.is_changed = self.is_overwritten = False

    def proxy(self) -> ContainerProxy:
        proxy: Any = ContainerProxy(self._real, self._source, self.give_up)
        proxy.amppass_access = self
        return proxy

    def member(self, name: str) -> Any:
        return getattr(self, name) if name in self.METHODS else self.give_up()

    def _unfollowed(self, *args: Any) -> Any:
        self.give_up()

    __bool__ = __contains__ = __iter__ = __getitem__ = __setitem__ = _unfollowed
    operate = length = reduced = _unfollowed

    def plain_length(self) -> int:
        """For torch's code, such as a `DataLoader`'s. Only a data set is likely to keep it."""
        if self._source.path not in self._reader.context.history.data_sets:
            self.give_up()
        return int(self.length())

    def whole(self) -> Known | None:
        """The container as the call finds it, unless the step has changed it."""
        known = Known(str(self._source), self._real, self._source.path, changes=True)
        return None if self.is_changed else known

    def tensor(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An input of the graph, which the guard code makes from the real container."""
        convert = functools.partial(torch.as_tensor, dtype=dtype, device="cpu")
        path = f"tensor({self._source.path})"
        return self._reader.visit(*self._call(convert, [self.whole() or self.give_up()], path))

    def _call(
        self, function: Any, args: list[Known], path: str = "", /, **kwargs: Known
    ) -> tuple[Any, Source]:
        """Have the guard code make a call. Returns the result for this trace, and its variable."""
        try:
            with self._reader.context.paused():
                value = function(
                    *(x.value for x in args), **{k: x.value for k, x in kwargs.items()}
                )
        except Exception:  # the step may catch it, and no guard would say that it comes again
            self.give_up()
        parent = self._source if function is operator.getitem else None
        return value, self._guards.call(function, args, kwargs, path, parent)
