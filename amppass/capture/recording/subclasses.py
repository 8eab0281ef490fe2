"""Tensors of a class that changes what torch's functions do, such as torchvision's `Mask`.

The step can be given one. A value of the graph has no class, so only an opaque call that comes
before the graph can make one.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from amppass.capture.base import cannot_follow


def overrides_functions(kind: Any) -> bool:
    """A parameter, a fake tensor and a DTensor switch the hook off with a C function."""
    own = getattr(kind.__torch_function__, "__func__", None)
    return own not in (None, vars(Tensor)["__torch_function__"].__func__)


def cannot_hold(kind: type) -> NoReturn:
    cannot_follow(
        f"The step makes a tensor of the class {kind.__name__}, and a graph holds only plain ones.",
        "Make it before the call, or move these lines into a function that returns plain tensors.",
    )
