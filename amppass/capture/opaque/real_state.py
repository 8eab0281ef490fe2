"""Lets an opaque call run in the middle of a trace, when the user's objects hold stand-ins."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amppass import _torch
from amppass.capture.base import outside_capture
from amppass.capture.opaque.sites import Watcher
from amppass.capture.recording import RealTensors, TraceContext, Values, tensors_in
from amppass.capture.state import MISSING, DictSnapshot, SequenceSnapshot, Snapshot, Walker

_GRAD: Any = Tensor.grad
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_KEEP_STATISTICS = ("batch_norm", "instance_norm")
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")


class Entangled(BaseException):
    """The call shares gradients or tensors with the graph, so it cannot be opaque."""


class RealState(Watcher):
    def __init__(
        self, context: TraceContext, tensors: RealTensors, values: Values, walker: Walker
    ) -> None:
        self._context, self._tensors, self._values = context, tensors, values
        self._walker = walker
        # By the id of a snapshot: what its object holds for the trace, while that is put away.
        self._put_away: dict[int, dict[Any, Any]] = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """The user's objects are as the call of the step found them."""
        with contextlib.ExitStack() as undo:
            for snapshot in reversed(self._walker.snapshots.values()):
                self._put_away[id(snapshot)] = snapshot.read()
                undo.callback(snapshot.restore, self._put_away[id(snapshot)])
                snapshot.restore(snapshot.original)
            for touched in self._tensors.touched.values():
                if touched.grad:
                    undo.callback(setattr, touched.tensor, "grad", touched.tensor.grad)
                    touched.tensor.grad = touched.grad.initial
            undo.enter_context(outside_capture())
            yield

    def run(self, function: Callable[[], Any], operands: Sequence[Any]) -> Any:
        inputs = {_address(buffer.real): buffer.is_written for buffer in self._values.inputs}
        touched = self._tensors.touched.values()
        tripwire = _Tripwire(inputs, {id(each.tensor) for each in touched if each.grad})
        histories = [(x, x.grad_fn) for x in operands if isinstance(x, Tensor)]
        logs = [
            (proxy.amppass_value, proxy.amppass_source) for proxy in self._context.reachable.unread
        ]
        saved: list[Snapshot] = [DictSnapshot(*each) for each in logs if isinstance(each[0], dict)]
        saved += [SequenceSnapshot(*each) for each in logs if isinstance(each[0], (list, deque))]
        try:
            with tripwire:
                result = function()
            own = {id(x) for x, history in histories if x.grad_fn is history}
            made = [*_torch.pytree.tree_leaves(result), *(x for x, _ in histories)]
            if any(isinstance(x, Tensor) and x.grad_fn and id(x) not in own for x in made):
                raise Entangled("makes a tensor that needs a gradient")
        except Entangled:
            tripwire.undo_writes()
            for snapshot in saved:
                snapshot.restore(snapshot.original)
            raise
        return result

    def note_lasting_changes(self) -> None:
        """The step has not named these slots yet, so it will find them as the call left them."""
        for snapshot in self._walker.snapshots.values():
            for key, value in snapshot.changes(snapshot.original).items():
                for table in (snapshot.original, snapshot.initial, self._put_away[id(snapshot)]):
                    table.pop(key, None) if value is MISSING else table.update({key: value})


class _Tripwire(TorchFunctionMode):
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
        addresses = list(map(_address, tensors))
        if name != "__get__" and any(map(self._inputs.get, addresses)):
            raise Entangled("reaches a tensor that the step has written")
        writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        statistics = tensors[1:] if name in _KEEP_STATISTICS else []
        for tensor in [*tensors[:writes], *(x for x in statistics if not x.requires_grad)]:
            if writes and _address(tensor) in self._inputs:
                raise Entangled("writes to a tensor that the step reads")
            if id(tensor) not in self._saved and tensor.layout == torch.strided:
                self._saved[id(tensor)] = tensor, tensor.detach().clone()
        return func(*args, **kwargs)


def _address(tensor: Tensor) -> int:
    with _torch.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        return _torch.storage_address(tensor) if is_dense else id(tensor)
