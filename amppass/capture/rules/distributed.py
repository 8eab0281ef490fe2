"""`DistributedDataParallel` and the step's own collectives, as nodes. Tracing sends nothing."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.nn.parallel import DistributedDataParallel

from amppass import _torch, ir
from amppass.capture.base import Rules, refuse
from amppass.capture.recording import TraceContext, Values
from amppass.capture.rules.sparse import Sparse
from amppass.capture.state import Walker

_SETTINGS = (
    "module process_group require_backward_grad_sync require_forward_param_sync broadcast_buffers "
    "find_unused_parameters parameters_to_ignore device_ids"
)


class Distributed:
    def __init__(
        self, context: TraceContext, values: Values, walker: Walker, sparse: Sparse
    ) -> None:
        self._context, self._reachable, self._values = context, context.reachable, values
        self._walker, self._sparse, self._program = walker, sparse, context.program
        # By id: the parameters of the wrapped models that have run.
        self.wrapped: set[int] = set()
        # The models whose gradients the next backward pass averages.
        self._due: dict[int, Any] = {}
        self._last_average: fx.Node | None = None

    def register(self, rules: Rules) -> None:
        self._values.is_bookkeeping = self._is_bookkeeping
        rules.patches[DistributedDataParallel, "forward"] = self._forward
        if not dist.is_available():
            return
        rules.functions |= {
            dist.all_reduce: self._all_reduce,
            dist.broadcast: self._broadcast,
            dist.all_gather: self._all_gather,
            dist.all_gather_into_tensor: self._all_gather,
        }

    def _is_bookkeeping(self, tensor: Tensor) -> bool:
        """The reducer's hooks still run in the backward pass, and tick off parameters in this."""
        at_parameter = hasattr(_torch.current_autograd_node(), "variable")
        is_hidden = self._reachable.source_of(tensor) is None
        return bool(self.wrapped) and at_parameter and is_hidden and tensor.dtype == torch.int32

    def _forward(self, _: Any, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._context.paused():  # the walk does not see the names that this file mentions
            self._walker.mention_attributes(_torch.MEMBER_TABLES, in_program=False)
        for name in (*_SETTINGS.split(), _torch.DDP_HOOKS):
            self._walker.reach_attribute(ddp, name)
        with self._context.internal():
            if _torch.ddp_is_customized(ddp):
                refuse(
                    "This DistributedDataParallel has a communication hook, a Join or its own "
                    "mixed precision.",
                    "Remove it: amppass averages the gradients itself, in fp32.",
                )
        if ddp.broadcast_buffers and ddp.require_forward_param_sync:
            self._broadcast_buffers(ddp)
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = _torch.pytree.tree_map_only(
                Tensor, lambda x: x.to(device), (args, kwargs)
            )
        with self._context.paused():
            reducer = _Reducer(functools.partial(self._due.__setitem__, id(ddp), ddp))
            self._walker.override(self._walker.snapshots[id(vars(ddp))], "reducer", reducer)
        self.wrapped.update(map(id, _managed(ddp, ddp.module.named_parameters())))
        self._program.groups[ddp.process_group.group_name] = ddp.process_group.size()
        result = ddp.module(*args, **kwargs)
        ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync:
            self._due[id(ddp)] = ddp
        return result

    @torch.no_grad()
    def _broadcast_buffers(self, ddp: Any) -> None:
        by_kind = collections.defaultdict(list)
        for buffer in _managed(ddp, ddp.module.named_buffers()):
            by_kind[buffer.dtype, buffer.device].append(buffer)
        for buffers in by_kind.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            flat = self._collective(ir.collectives.broadcast, flat, 0, group=ddp.process_group)
            received = self._values.read(flat)
            for node in (received, *received.all_input_nodes):
                ir.notes(node).syncs_buffers = True
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.data.copy_(part.view_as(buffer))

    @torch.no_grad()
    def after_backward(self, reached: set[int]) -> None:
        """As DDP does, average all that `.grad` holds, with what `no_sync()` has put there."""
        for key, ddp in list(self._due.items()):
            managed = _managed(ddp, ddp.module.named_parameters())
            parameters = [p for p in reversed(managed) if p.requires_grad]
            if reached.isdisjoint(map(id, parameters)):
                continue
            del self._due[key]
            if ddp.find_unused_parameters:
                self._average_with_unused(parameters, ddp.process_group)
                continue
            for parameter in parameters:
                if parameter.grad is not None:
                    self._average_grad(parameter, ddp.process_group)

    def _average_grad(self, parameter: Any, group: Any) -> None:
        if parameter.grad.is_sparse:
            parameter.grad = self._sparse.through_dense(
                parameter.grad, lambda x: self._average(x, group)
            )
        else:
            parameter.grad.copy_(self._average(parameter.grad, group))

    def _average_with_unused(self, parameters: list[Any], group: Any) -> None:
        """Every rank sends every gradient. One that no rank has made stays `None`: a branch."""
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        used = torch.tensor([float(p.grad is not None) for p in parameters], device=grads[0].device)
        *grads, used = [self._average(each, group) for each in (*grads, used)]
        for parameter, grad, is_used in zip(parameters, grads, used > 0, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = grad
            elif is_used:
                parameter.grad.copy_(grad)

    def _average(self, tensor: Tensor, group: Any) -> Tensor:
        """As early as can be, so that it travels during the backward pass, but in a fixed order."""
        with self._context.internal():
            node = self._values.read(tensor)
            with self._program.after(max(node, self._last_average or node)):
                self._last_average = self._program.emit(
                    ir.average, node, group.group_name, group.size()
                )
            return self._values.tensor(self._last_average)

    def _collective(self, op: Any, tensor: Tensor, *args: Any, group: Any) -> Tensor:
        group = group or dist.group.WORLD
        tensor = tensor.detach().contiguous()
        with self._context.internal():
            node = self._program.emit(
                op.default, self._values.read(tensor), *args, group.group_name
            )
            return self._values.tensor(self._program.emit(ir.collectives.wait_tensor.default, node))

    def _all_reduce(self, _: Any, tensor: Tensor, op: Any, group: Any, async_op: bool) -> Any:
        kind = next(
            name
            for name in ("SUM", "AVG", "MIN", "MAX", "PRODUCT")
            if op == getattr(dist.ReduceOp, name)
        )
        tensor.data.copy_(
            self._collective(ir.collectives.all_reduce, tensor, kind.lower(), group=group)
        )
        return _Done() if async_op else None

    def _broadcast(
        self, _: Any, tensor: Tensor, src: Any, group: Any, async_op: bool, group_src: Any = None
    ) -> Any:
        group = group or dist.group.WORLD
        root = dist.get_group_rank(group, src) if group_src is None else group_src
        tensor.data.copy_(self._collective(ir.collectives.broadcast, tensor, root, group=group))
        return _Done() if async_op else None

    def _all_gather(self, _: Any, out: Any, tensor: Tensor, group: Any, async_op: bool) -> Any:
        ranks = dist.get_world_size(group)
        flat = self._collective(
            ir.collectives.all_gather_into_tensor, tensor.flatten(), ranks, group=group
        )
        targets = [out] if isinstance(out, Tensor) else out
        for target, part in zip(targets, flat.chunk(len(targets)), strict=True):
            target.data.copy_(part.view(target.shape))
        return _Done() if async_op else None


class _Reducer:
    """For code that announces a backward pass itself, as Lightning's manual optimization does."""

    def __init__(self, on_backward: Callable[[], None]) -> None:
        self._on_backward = on_backward
        setattr(self, _torch.DDP_REBUILD_BUCKETS, lambda: False)

    def prepare_for_backward(self, outputs: Any) -> None:
        self._on_backward()


class _Done:
    """The handle of a collective. The graph itself waits where the result is needed."""

    def wait(self, timeout: Any = None) -> bool:
        return True


def _managed(ddp: Any, named: Any) -> list[Tensor]:
    return [tensor for name, tensor in named if name not in ddp.parameters_to_ignore]
