"""An object and a function that capture does not follow. Each use of them is an opaque call."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from amppass.capture.base import active_rules, cannot_follow, is_capturing
from amppass.capture.guards import Proxy, Source, on_values

P = ParamSpec("P")
R = TypeVar("R")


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

    def amppass_apply(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rules = active_rules()
        if not (rules and self.amppass_uses.is_tracing()):
            return on_values(function, args, kwargs)
        if function in (str, repr, format):
            return rules.strings.token(function, *args)
        has_no_result = function in (setattr, operator.setitem, operator.delitem)
        return self.amppass_uses.use(self, function, args, kwargs, may_wait=has_no_result)

    def __getattr__(self, name: str) -> Any:
        value, uses = self.amppass_value, self.amppass_uses
        if name.startswith("amppass_") or (name.startswith("__array_") and uses.is_tracing()):
            raise AttributeError(name)
        if not uses.is_tracing():
            return getattr(value, name)
        if callable(getattr(type(value), name, None)):
            return _BoundMethod(self, name)
        return uses.use(self, getattr, (self, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)

    def __enter__(self) -> Any:
        return self.__getattr__("__enter__")()

    def __exit__(self, *error: Any) -> Any:
        return self.__getattr__("__exit__")(*error[:2], None)

    def __len__(self) -> int:
        """The step's own `len` is shadowed. Torch asks too, to see if an index is a sequence."""
        if self.amppass_uses.is_tracing():
            raise TypeError(f"the length of an {Opaque.__name__} is not known")
        return len(self.amppass_value)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        if self.amppass_uses.is_tracing():
            cannot_follow(
                "The step hands the result of an opaque call to code that amppass cannot see into.",
                "Move that line into a function of its own, which then runs in plain Python.",
            )
        return self.amppass_value.__array__(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rules = active_rules()
        return rules.call_with_objects(func, args, kwargs or {}) if rules else NotImplemented


# So an error from code in C shows that it is about a stand-in.
Opaque.__name__ = "amppass.Opaque"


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


class Host(Generic[P, R]):
    """What `amppass.host` returns."""

    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R]) -> None:
        self.__wrapped__ = function
        if not is_capturing():  # there, asking a stand-in for its name would count as using it
            functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if rules := active_rules():
            return rules.opaque.host(self.__wrapped__, args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)
