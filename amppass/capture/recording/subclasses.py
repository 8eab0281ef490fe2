"""The two kinds of tensor subclass that a step can use. A value of the graph has no class.

1. A wrapper has its own dispatch and can be flattened, as a DTensor or a quantized weight. Each op
   is handed back to it, and the ops on its inner tensors are recorded. Those tensors are the
   graph's inputs and outputs, and a wrapper that the step hands out is put together around them.
2. Another class may change what torch's functions do, as torchvision's `Mask` does. The step can
   be given such a tensor, but only an opaque call that comes before the graph can make one.
"""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

from torch import Tensor

from amppass import _torch
from amppass.capture.base import active_rules, cannot_follow

# By id. Its inner tensors cannot tell: a transpose that the step makes may share the user's.
_made_in_a_trace: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def make_wrapper(constructor: Any, *args: Any, **kwargs: Any) -> Tensor:
    made = constructor(*args, **kwargs)
    if _torch.wrappers.is_wrapper(made):
        _made_in_a_trace[id(made)] = made
    return made


def is_fake(value: Any) -> bool:
    """Whether it is a tensor that exists only in a trace."""
    value = _torch.sharding.local_of(value)
    return isinstance(value, _torch.FakeTensor) or id(value) in _made_in_a_trace


def overrides_functions(kind: Any) -> bool:
    """A parameter and a fake tensor switch the hook off. A wrapper's hook is traced."""
    own = getattr(kind.__torch_function__, "__func__", None)
    is_usual = own in (None, vars(Tensor)["__torch_function__"].__func__)
    return not (is_usual or _torch.wrappers.has_own_dispatch(kind))


def cannot_hold(kind: type) -> NoReturn:
    cannot_follow(
        f"The step makes a tensor of the class {kind.__name__}, and a graph holds only plain ones.",
        "Make it before the call, or move these lines into a function that returns plain tensors.",
    )


def needs_plain_tensor(wrapper: Tensor) -> NoReturn:
    """For a torch call that capture makes by itself, and so cannot hand back to the wrapper."""
    if rules := active_rules():
        rules.escalation.use_real_kernel()
    cannot_follow(
        f"The step uses a {type(wrapper).__name__} where amppass needs an ordinary tensor.",
        "Convert it to one first, as dequantize() does for a quantized tensor.",
    )
