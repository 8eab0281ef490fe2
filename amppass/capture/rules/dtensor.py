"""DTensor, whose own dispatch turns each op into local ones and collectives. Those are recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from amppass import _torch, ir
from amppass.capture.base import Rules
from amppass.capture.parts import Rule
from amppass.capture.rules.scalar_arguments import needs_rewrite


class DTensors(Rule):
    def register(self, rules: Rules) -> None:
        if _torch.sharding.dtensor_class():
            methods = [*_torch.sharding.sharding_rules(), (DeviceMesh, "__getitem__")]
            rules.patches |= dict.fromkeys(methods, self._unrecorded)
            rules.patches[_torch.sharding.collective_wrapper()] = _wait
            rules.functions[Tensor.lerp_] = functools.partial(_lerp, rules)
            # Reading a value sends nothing in plain PyTorch, so one rank may do it alone.
            for function in (Tensor.__bool__, Tensor.__int__):
                rules.functions[function] = functools.partial(_on_local, rules.functions[function])

    def _unrecorded(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._context.paused():
            return original(*args, **kwargs)


def _wait(_: Any, sent: Tensor) -> Tensor:
    return ir.collectives.wait_tensor(sent)


def _lerp(rules: Rules, func: Any, state: Tensor, end: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The state of a 16-bit parameter is fp32, and DTensor rejects that mix of dtypes."""
    given = state, end.to(state.dtype) if _torch.sharding.is_dtensor(end) else end, *args
    if needs_rewrite(func, given, kwargs):
        return rules.call_with_numbers(func, given, kwargs)
    return func(*given, **kwargs)


def _on_local(handler: Callable[..., Any], func: Any, tensor: Any) -> Any:
    return handler(func, tensor.to_local() if _torch.sharding.is_dtensor(tensor) else tensor)
