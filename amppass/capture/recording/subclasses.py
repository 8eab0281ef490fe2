"""Tensors of a class that changes what torch's functions do, such as torchvision's `Mask`.

The step can be given one. A value of the graph has no class, so only an opaque call that comes
before the graph can make one.
"""

from __future__ import annotations

import itertools
from typing import NoReturn

from torch import Tensor, nn

from amppass import _torch
from amppass.capture.base import cannot_follow

_PLAIN = (Tensor, nn.Parameter, _torch.FakeTensor)


def overrides_functions(kind: type) -> bool:
    own = itertools.takewhile(lambda base: base not in _PLAIN, kind.__mro__)
    return any("__torch_function__" in vars(base) for base in own)


def cannot_hold(kind: type) -> NoReturn:
    cannot_follow(
        f"The step makes a tensor of the class {kind.__name__}, and a graph holds only plain ones.",
        "Make it before the call, or move these lines into a function that returns plain tensors.",
    )
