"""Objects that take the place of a slot's value while the step is traced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from amppass.capture.base import is_capturing
from amppass.capture.guards.builder import Source

_PROTOCOLS = (
    "call iter next len bool contains getitem setitem delitem enter exit str repr format hash "
    "eq ne lt le gt ge add radd mul rmul mod sub rsub truediv rtruediv neg matmul reversed "
    "float int index array fspath pow rpow floordiv rfloordiv rmod rmatmul abs round invert and or"
)


class Proxy:
    """Can be passed around and stored. Any use of it calls `on_use`, which raises.

    Other threads share the slot, and for them it acts as the value.
    """

    __slots__ = ("amppass_on_use", "amppass_source", "amppass_value")

    def __init__(self, value: Any, source: Source, on_use: Callable[[], Any]) -> None:
        self.amppass_value, self.amppass_source, self.amppass_on_use = value, source, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.amppass_value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.amppass_value, name)
        if is_capturing():
            self.amppass_on_use()
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("amppass_"):
            object.__setattr__(self, name, value)
        else:
            self.__getattr__("__setattr__")(name, value)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            self.amppass_on_use()
        if name == "__bool__":
            return bool(self.amppass_value)
        return getattr(self.amppass_value, name)(*args, **kwargs)

    return method


for _name in _PROTOCOLS.split():
    setattr(Proxy, f"__{_name}__", _forward(f"__{_name}__"))
