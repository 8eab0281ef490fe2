"""Notices when an opaque call reaches, by itself, a tensor whose present value is in the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amppass import _torch
from amppass.capture.recording import tensors_in

_GRAD: Any = Tensor.grad
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_KEEP_STATISTICS = ("batch_norm", "instance_norm")
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class Entangled(BaseException):
    """The call shares gradients or tensors with the graph, so it cannot be opaque."""


class Tripwire(TorchFunctionMode):
    """Stops a call before it does to a tensor what belongs into the graph."""

    def __init__(self, inputs: dict[int, bool], new_grads: set[int]) -> None:
        """`inputs` says, by the address of each input's memory, whether the step has written it."""
        super().__init__()
        self._inputs, self._new_grads = inputs, new_grads
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def undo_writes(self) -> None:
        """The call will be traced after all, and must not have moved running statistics."""
        with torch.no_grad():
            for tensor, before in reversed(self._saved.values()):
                if tensor.shape == before.shape:
                    tensor.data.copy_(before)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _BACKWARDS or (func == _GRAD.__get__ and id(args[0]) in self._new_grads):
            raise Entangled("works with gradients")
        tensors = tensors_in((*args, *kwargs.values()))
        addresses = list(map(address_of, tensors))
        if name != "__get__" and any(map(self._inputs.get, addresses)):
            raise Entangled("reaches a tensor that the step has written")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        statistics = tensors[1:] if name in _KEEP_STATISTICS else []
        for tensor in [*tensors[:writes], *(x for x in statistics if not x.requires_grad)]:
            if writes and address_of(tensor) in self._inputs:
                raise Entangled("writes to a tensor that the step reads")
            if id(tensor) not in self._saved and tensor.layout == torch.strided:
                self._saved[id(tensor)] = tensor, tensor.detach().clone()
        return func(*args, **kwargs)


def address_of(tensor: Tensor) -> int:
    with _torch.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        return _torch.storage_address(_torch.untransformed(tensor)) if is_dense else id(tensor)
