"""Tensor subclasses that wrap other tensors, as a DTensor or a quantized weight does."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from amppass._torch.sharding import local_of

# The static method of `Tensor` through which Python makes one.
CONSTRUCTOR = "_make_wrapper_subclass"


def empty_wrapper(kind: Any, like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """It has the sizes and strides of `like`, and no memory."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=dtype, device=device
    )


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wrapper(value: Any) -> bool:
    """Whether it says what it is made of. A nested tensor does too, but has no plain sizes."""
    kind = type(value)
    if not (hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")):
        return False
    if not (issubclass(kind, Tensor) and has_own_dispatch(kind)):
        return False
    with torch._C.DisableTorchFunction():
        return not value.is_nested


def is_compound(value: Any) -> bool:
    """Whether it is a wrapper whose value no one tensor holds, as a DTensor's local one does."""
    return is_wrapper(local_of(value))


class Form(NamedTuple):
    """All of a wrapper but its parts."""

    kind: Any
    metadata: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def around(self, parts: dict[str, Any]) -> Tensor:
        shape = torch.Size(self.shape)
        return self.kind.__tensor_unflatten__(parts, self.metadata, shape, self.strides)


def take_apart(wrapper: Any) -> tuple[dict[str, Any], Form]:
    """The parts are by attribute. Not all are tensors: a DTensor may list its mesh."""
    names, metadata = wrapper.__tensor_flatten__()
    form = Form(type(wrapper), metadata, tuple(wrapper.shape), wrapper.stride())
    return {name: getattr(wrapper, name) for name in names}, form


def inner_tensors(wrapper: Any) -> dict[str, Tensor]:
    parts = ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])
    return {name: part for name, part in parts if isinstance(part, Tensor)}


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """Those in a wrapper at any depth, or else the tensor itself."""
    if not is_wrapper(tensor):
        return [tensor]
    return [each for inner in inner_tensors(tensor).values() for each in plain_tensors(inner)]
