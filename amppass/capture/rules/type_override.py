"""A stand-in for a type whose constructor the trace has to see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class TypeOverride(type):
    """Makes a shadow of a type, such as `float`, pass for the type itself."""

    real_type: type
    convert: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.convert(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.real_type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.real_type)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real_type

    def __hash__(cls) -> int:
        return hash(cls.real_type)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real_type, name)


def type_override(kind: type, convert: Callable[..., Any], name: str = "") -> TypeOverride:
    return TypeOverride(
        name or kind.__name__, (), {"real_type": kind, "convert": staticmethod(convert)}
    )
