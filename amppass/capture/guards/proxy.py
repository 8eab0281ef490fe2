"""Objects that take the place of a slot's value while the step is traced."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from amppass import _torch
from amppass.capture.base import PROGRAM, is_capturing, owner
from amppass.capture.guards.builder import Source


class Proxy:
    """Can be passed around and stored. Any use of it calls `on_use`, which raises.

    A subclass follows some uses instead. Other threads share the slot, and for them it acts as the
    value.
    """

    __slots__ = ("amppass_on_use", "amppass_source", "amppass_value")

    def __init__(self, value: Any, source: Source, on_use: Callable[[], Any]) -> None:
        self.amppass_value, self.amppass_source, self.amppass_on_use = value, source, on_use

    def amppass_apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Every operator, builtin and NumPy function that gets this object comes here."""
        return self.amppass_on_use() if is_capturing() else on_values(function, args, kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.amppass_value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.amppass_value, name)
        return self.amppass_on_use() if is_capturing() else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("amppass_"):
            object.__setattr__(self, name, value)
        else:
            self.amppass_apply(setattr, (self, name, value), {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.amppass_apply(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.amppass_apply(function, args, kwargs)


class Pending(Proxy):
    """The result of a call that is made after the graph, so not even its type is known."""

    __slots__ = ()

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


def on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def value(x: Any) -> Any:
        if type(x) in (list, tuple) and any(issubclass(type(each), Proxy) for each in x):
            return type(x)(map(value, x))
        return x.amppass_value if issubclass(type(x), Proxy) else x

    return function(*map(value, args), **{key: value(each) for key, each in kwargs.items()})


def _define(name: str, function: Any, reflected: bool = False, plain: Any = None) -> None:
    """Python takes only a `plain` value from some methods, and that holds the trace to it."""

    def method(self: Proxy, *others: Any) -> Any:
        result = self.amppass_apply(function, (*others, self) if reflected else (self, *others), {})
        return plain(result) if plain else result

    setattr(Proxy, f"__{name}__", method)


def _forward(name: str) -> None:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            self.amppass_on_use()
        return getattr(self.amppass_value, name)(*args, **kwargs)

    setattr(Proxy, name, method)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    _define(_name, getattr(operator, f"__{_name}__"))
    _define(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"))
for _name in "lt le gt ge eq ne neg pos abs invert contains getitem setitem delitem".split():
    _define(_name, getattr(operator, _name))
_function: Any
for _function in (bool, iter, next, reversed, round, str, repr, format):
    _define(_function.__name__, _function)
for _function in (hash, int, operator.index, float):
    _define(_function.__name__, _function, plain=float if _function is float else int)
for _name in ("__call__", "__len__", "__enter__", "__exit__", "__array__", "__fspath__"):
    _forward(_name)
