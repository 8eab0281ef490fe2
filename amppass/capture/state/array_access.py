"""What a step can do with a NumPy array that it holds as a `ContainerProxy`.

The guard code repeats what the step computes from arrays, so the results are inputs. An array that
is indexed by a value of the graph is indexed in the graph.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from amppass.capture.base import running_line
from amppass.capture.guards import Known, Source
from amppass.capture.state.container_proxy import Access, ContainerProxy, Reader
from amppass.capture.symbolic import Number

CONVERSIONS = ("array", "asarray", "ascontiguousarray")
# Functions and methods that change none of their arguments, short of an `out`.
_PURE = frozenset(
    "add sub mul truediv floordiv mod pow matmul and_ or_ xor lt le gt ge eq ne neg abs invert "
    "all any argmax argmin argsort astype clip concatenate copy cumsum dot expand_dims flatten "
    "flip hstack interp item max mean min moveaxis nonzero prod ravel repeat reshape roll round "
    "squeeze stack std sum swapaxes take tile tolist transpose var vstack where".split()
).union(CONVERSIONS)
_MOST_ITEMS_IN_A_LOOP = 1024


class Array(Access):
    def member(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "T", "dtype"):
            value, source = self._call(
                getattr, self._arguments(name), f"{self._source.path}.{name}"
            )
            if name == "dtype":
                self._guards.require_equal(source, value)
                return value
            return self._result(value, source) if name == "T" else self._reader.visit(value, source)
        is_short_row = self._real.ndim == 1 and len(self._real) <= _MOST_ITEMS_IN_A_LOOP
        if name == "tolist" and is_short_row and self._real.dtype.kind in "iuf":
            return lambda: [item.item() for item in self]
        if name not in _PURE:
            self.give_up()
        method = getattr(type(self._real), name)
        return lambda *args, **kwargs: self.operate(method, (self.proxy(), *args), kwargs)

    def _arguments(self, *more: Any) -> list[Known]:
        return [self._reader.known(each) or self.give_up() for each in (self.proxy(), *more)]

    def operate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_pure = function.__name__ in _PURE or isinstance(function, sys.modules["numpy"].ufunc)
        given = [self._reader.known(each) or self.give_up() for each in args]
        named = {key: self._reader.known(each) or self.give_up() for key, each in kwargs.items()}
        if not is_pure or "out" in kwargs:
            self.give_up()
        return self._result(*self._call(function, given, "", **named))

    def _result(self, value: Any, source: Source) -> Any:
        if not isinstance(value, sys.modules["numpy"].ndarray):
            return self._reader.input(value, source)
        if not value.ndim:
            return self._reader.input(value[()], Source(f"{source}[()]", source.path))
        # If the step needs the result itself, it needs this array itself.
        return Array(self._reader, value, source, self.give_up).proxy()

    def length(self) -> Any:
        return self._reader.visit(*self._call(len, self._arguments()))

    def reduced(self, function: Any) -> Any:
        return self._result(*self._call(function, self._arguments()))

    def __iter__(self) -> Iterator[Any]:
        if len(self._real) > _MOST_ITEMS_IN_A_LOOP:
            self.give_up()
        return iter([self[index] for index in range(self.length())])

    def __setitem__(self, index: Any, value: Any) -> None:
        history = self._reader.context.history
        if self._source.path not in history.opaque and self._reader.context.reachable.source_of(
            self._real
        ):
            history.make_opaque(self._source.path, has_effect=True)
        self.give_up()

    def __getitem__(self, index: Any) -> Any:
        if known := self._reader.known(index):
            return self._result(*self._call(operator.getitem, [*self._arguments(), known]))
        return _in_graph(self, self.tensor()[index])


class ArrayInGraph(Access):
    """A part of an array that depends on the graph. It is on its way to becoming a tensor."""

    METHODS = ("astype", "copy")

    def __init__(self, of: Access, value: Tensor) -> None:
        example = sys.modules["numpy"].empty(0, str(value.dtype).removeprefix("torch."))
        super().__init__(of._reader, example, Source("", of._source.path), of.give_up)
        self._value = value

    def whole(self) -> None:
        return None

    def tensor(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._value.to(dtype or self._value.dtype)

    def astype(self, dtype: Any) -> Any:
        name = sys.modules["numpy"].dtype(getattr(dtype, "real_type", dtype)).name
        return _in_graph(self, self._value.to(getattr(torch, name), copy=True))

    def operate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        join = {"stack": torch.stack, "concatenate": torch.cat}.get(function.__name__)
        if (
            not join
            or not all(type(each) is ContainerProxy for each in args[0])
            or kwargs.keys() - {"axis"}
        ):
            self.give_up()
        parts = [each.amppass_access.tensor() for each in args[0]]
        return _in_graph(self, join(parts, *args[1:], *kwargs.values()))

    def copy(self) -> Any:
        return _in_graph(self, self._value.clone())

    def __getitem__(self, index: Any) -> Any:
        return _in_graph(self, self._value[index])


def converting(reader: Reader, function: Any) -> Callable[..., Any]:
    """A version of `np.array` or its like, which would ask a stand-in for its contents."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        data = args[0] if args else None
        parts: Any = data if type(data) in (list, tuple) else [data]
        line = f"an array at {running_line()}"
        is_known = (
            type(x) is ContainerProxy or (type(x) is Number and x.expr.source) for x in parts
        )
        if not (parts and all(is_known)) or line in reader.context.history.concrete:
            return function(*args, **kwargs)
        give_up = functools.partial(reader.context.history.restart_without, line)
        return Array(reader, None, Source("", ""), give_up).operate(function, args, kwargs)

    return convert


def _in_graph(of: Access, value: Tensor) -> Any:
    return ArrayInGraph(of, value).proxy() if value.ndim else value.item()
