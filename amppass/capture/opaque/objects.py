"""The stand-in for an object that capture does not follow. Each use of it is an opaque call."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

from amppass.capture.base import active_rules, cannot_follow
from amppass.capture.guards import Proxy, Source


class Uses(Protocol):
    def is_tracing(self) -> bool: ...

    def use(
        self, holder: Opaque, function: Any, args: Any, kwargs: Any, may_wait: bool = False
    ) -> Any: ...


class Opaque(Proxy):
    __slots__ = ("amppass_depends_on", "amppass_shares", "amppass_uses")

    def __init__(self, value: Any, source: Source, uses: Uses) -> None:
        super().__init__(value, source, self.__array__)
        self.amppass_uses = uses
        # For an array: the tensor whose memory it shares.
        self.amppass_shares: Any = None
        # For a sparse or nested tensor: the tensors that its gradient would flow back to.
        self.amppass_depends_on: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        value, uses = self.amppass_value, self.amppass_uses
        if name.startswith("amppass_") or (name.startswith("__array_") and uses.is_tracing()):
            raise AttributeError(name)
        if not uses.is_tracing():
            return getattr(value, name)
        if callable(getattr(type(value), name, None)):
            return _BoundMethod(self, name)
        return uses.use(self, getattr, (self, name), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("amppass_"):
            object.__setattr__(self, name, value)
        else:
            _operate(self, setattr, self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, *error: Any) -> Any:
        return self.__getattr__("__exit__")(*error[:2], None)

    def __len__(self) -> int:
        """The step's own `len` is shadowed. Torch asks too, to see if an index is a sequence."""
        if self.amppass_uses.is_tracing():
            raise TypeError("the length of an Opaque object is not known")
        return len(self.amppass_value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        if self.amppass_uses.is_tracing():
            cannot_follow(
                "The step hands the result of an opaque call to code that amppass cannot see into.",
                "Move that line into a function of its own, which then runs in plain Python.",
            )
        return self.amppass_value.__array__(*args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return _operate(self, function, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _operate(self, function, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rules = active_rules()
        return rules.call_with_objects(func, args, kwargs or {}) if rules else NotImplemented

    def __format__(self, spec: str) -> str:
        return _text(self, format, spec)

    def __str__(self) -> str:
        return _text(self, str)

    def __repr__(self) -> str:
        return _text(self, repr)


class _BoundMethod:
    def __init__(self, holder: Opaque, name: str) -> None:
        self._holder, self.__name__ = holder, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        holder = self._holder
        return holder.amppass_uses.use(holder, self.__name__, args, kwargs, may_wait=True)

    def __reduce__(self) -> Any:
        """The step may hand it on, as a callback."""
        return getattr, (self._holder, self.__name__)


def holds_opaque(values: Any) -> bool:
    return any(
        type(value) is Opaque or (type(value) in (list, tuple) and holds_opaque(value))
        for value in values
    )


def _operate(holder: Opaque, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if holder.amppass_uses.is_tracing():
        has_no_result = function in (setattr, operator.setitem, operator.delitem)
        return holder.amppass_uses.use(holder, function, args, kwargs, may_wait=has_no_result)
    return function(*(x.amppass_value if type(x) is Opaque else x for x in args), **kwargs)


def _text(holder: Opaque, render: Callable[..., str], *spec: str) -> str:
    rules = active_rules()
    if rules and holder.amppass_uses.is_tracing():
        return rules.token(render, holder, *spec)
    return render(holder.amppass_value, *spec)


def _method(function: Any, reflected: bool = False, plain: Any = None) -> Any:
    """Python takes only a `plain` value from some methods, and that holds the trace to it."""

    def method(self: Opaque, *others: Any) -> Any:
        result = _operate(self, function, *((*others, self) if reflected else (self, *others)))
        return plain(result) if plain else result

    return functools.wraps(function, ("__name__",), ())(method)


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    _function = getattr(operator, f"__{_name}__")
    setattr(Opaque, f"__{_name}__", _method(_function))
    setattr(Opaque, f"__r{_name}__", _method(_function, reflected=True))
    setattr(Opaque, f"__i{_name}__", _method(getattr(operator, f"__i{_name}__")))
for _name in "lt le gt ge eq ne neg pos abs invert contains getitem setitem delitem".split():
    setattr(Opaque, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (bool, iter, next, reversed, round):
    setattr(Opaque, f"__{_function.__name__}__", _method(_function))
for _function in (hash, int, operator.index):
    setattr(Opaque, f"__{_function.__name__}__", _method(_function, plain=int))
Opaque.__float__ = _method(float, plain=float)  # type: ignore[attr-defined]
