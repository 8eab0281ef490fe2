"""`DistributedDataParallel` and the step's own collectives, as nodes. Tracing sends nothing."""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.nn.parallel import DistributedDataParallel

from amppass import _torch, ir
from amppass._torch import ddp as private
from amppass.capture.base import Rules, innermost_line, refuse
from amppass.capture.guards import Source
from amppass.capture.parts import Parts, Rule
from amppass.capture.replay import Effect
from amppass.capture.rules.sparse import Sparse

_SETTINGS = (
    "module process_group require_backward_grad_sync require_forward_param_sync broadcast_buffers "
    "forward_sync_buffers find_unused_parameters static_graph parameters_to_ignore device_ids"
)
# By wrapper with `static_graph=True`: the names of the parameters that any rank uses.
_in_use: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def _hidden_settings(ddp: Any) -> tuple[str | None, frozenset[str] | None]:
    return private.unsupported(ddp), _in_use.get(ddp)


@dataclasses.dataclass
class _Due:
    """A wrapper that has announced a backward pass, and the parameters that have had theirs."""

    ddp: Any
    reached: set[int] = dataclasses.field(default_factory=set)
    # The parameters that the last backward pass has left without a gradient, and its line.
    missing: list[str] = dataclasses.field(default_factory=list)
    where: str = ""


class Distributed(Rule):
    def __init__(self, parts: Parts, sparse: Sparse) -> None:
        super().__init__(parts)
        self._reachable = parts.context.reachable
        self._sparse, self._program = sparse, parts.context.program
        # By id: the parameters of the wrapped models that have run.
        self.wrapped: set[int] = set()
        # The models whose gradients the next backward pass averages.
        self._due: dict[int, _Due] = {}
        # By the id of a wrapper that has run: where it was found.
        self._sources: dict[int, Source] = {}
        # By id: the parameters that those wrappers were made to average.
        self._reduced: set[int] = set()
        self._last_average: fx.Node | None = None

    def register(self, rules: Rules) -> None:
        self._values.is_bookkeeping = self._is_bookkeeping
        rules.patches[DistributedDataParallel, "forward"] = self._forward
        for name in private.REPLICATE_CALLS:
            rules.patches[DistributedDataParallel, name] = _refuse_replicate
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
        for name in _SETTINGS.split():
            self._walker.reach_attribute(ddp, name)
        with self._context.internal():
            if id(ddp) not in self._sources:
                self._guard(ddp)
                self._replace_reducer(ddp)
            if torch.is_grad_enabled() and id(ddp) in self._due:
                _require_complete(self._due[id(ddp)])
        if ddp.broadcast_buffers and ddp.require_forward_param_sync:
            self._broadcast_buffers(ddp)
        if ddp.device_ids:
            device = torch.device(ddp.device_type, ddp.device_ids[0])
            args, kwargs = _torch.pytree.tree_map_only(
                Tensor, lambda x: x.to(device), (args, kwargs)
            )
        self.wrapped.update(map(id, _managed(ddp, ddp.module.named_parameters()).values()))
        self._program.groups[ddp.process_group.group_name] = ddp.process_group.size()
        result = ddp.module(*args, **kwargs)
        ddp.require_forward_param_sync = torch.is_grad_enabled() and ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync:
            self._announce(ddp)
        return result

    def _guard(self, ddp: Any) -> None:
        guards, source = self._context.guards, self._reachable.source_of(ddp)
        assert source
        self._sources[id(ddp)] = source
        if feature := private.unsupported(ddp) or private.unsupported_from_the_start(ddp):
            refuse(
                f"{source.path} is a DistributedDataParallel with {feature}, which amppass cannot "
                "compile.",
                "Remove that, since amppass averages the gradients itself, or leave this step "
                "uncompiled.",
            )
        settings = guards.converted(source, f"{guards.constant(_hidden_settings)}({source})")
        guards.require_equal(settings, _hidden_settings(ddp))

    def _replace_reducer(self, ddp: Any) -> None:
        snapshot = self._walker.snapshots[id(vars(ddp))]
        self._reduced.update(map(id, private.reduced_parameters(ddp)))
        snapshot.original["reducer"] = private.reducer_for_later(ddp)
        self._walker.override(snapshot, "reducer", _Reducer(functools.partial(self._announce, ddp)))

    def _announce(self, ddp: Any) -> None:
        self._due[id(ddp)] = _Due(ddp)

    def finish(self) -> None:
        for due in self._due.values():
            _require_complete(due)

    @torch.no_grad()
    def _broadcast_buffers(self, ddp: Any) -> None:
        by_kind = collections.defaultdict(list)
        for buffer in _managed(ddp, ddp.module.named_buffers()).values():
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
        """As DDP does, average all that `.grad` holds, with what `no_sync()` has put there.

        Which parameters travel follows from the wrapper alone, so it is the same on every rank.
        """
        for key, due in list(self._due.items()):
            ddp, parameters = due.ddp, self._parameters(due.ddp)
            if reached.isdisjoint(map(id, parameters.values())):
                continue
            due.reached |= reached
            due.missing = [name for name, p in parameters.items() if id(p) not in due.reached]
            allows_unused = ddp.find_unused_parameters or ddp.static_graph
            if due.missing and not allows_unused:  # another backward pass may yet reach them
                due.where = innermost_line()
                continue
            del self._due[key]
            if ddp.static_graph:
                self._average_static(ddp, parameters)
            elif ddp.find_unused_parameters:
                self._average_those_in_use(parameters, ddp.process_group)
            else:
                self._average_all(parameters, ddp.process_group)

    def _parameters(self, ddp: Any) -> dict[str, Any]:
        """In the order in which they are sent. One that was frozen after the wrap still counts."""
        managed = reversed(_managed(ddp, ddp.module.named_parameters()).items())
        return {name: p for name, p in managed if p.requires_grad or id(p) in self._reduced}

    def _mean_grad(self, parameter: Any, group: Any) -> Tensor:
        grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if grad.is_sparse:
            return self._sparse.through_dense(grad, lambda x: self._average(x, group))
        return self._average(grad, group)

    def _average_all(self, parameters: dict[str, Any], group: Any) -> None:
        for parameter in parameters.values():
            _store_grad(parameter, self._mean_grad(parameter, group))

    def _average_those_in_use(self, parameters: dict[str, Any], group: Any) -> frozenset[str]:
        """Every rank sends every gradient. One that no rank has made stays `None`: a branch."""
        means = {name: self._mean_grad(p, group) for name, p in parameters.items()}
        own = [float(p.grad is not None) for p in parameters.values()]
        shares = self._average(torch.tensor(own, device=next(iter(means.values())).device), group)
        in_use = [name for name, is_used in zip(means, shares > 0, strict=True) if is_used]
        for name in in_use:
            _store_grad(parameters[name], means[name])
        return frozenset(in_use)

    def _average_static(self, ddp: Any, parameters: dict[str, Any]) -> None:
        """The first exchange shows what the ranks use, so later ones need no branch."""
        with self._context.paused():
            in_use = _in_use.get(ddp)
        if in_use is None:
            found = self._average_those_in_use(parameters, ddp.process_group)
            with self._context.paused():
                args = self._templates.source(self._sources[id(ddp)]), lambda _: found
                # A call in mid-window exchanges nothing, and so learns nothing.
                self._effects.effects.append(Effect(_in_use.__setitem__, args, counts_updates=True))
            return
        if new := [n for n, p in parameters.items() if n not in in_use and p.grad is not None]:
            refuse(
                f"{new[-1]} gets a gradient, which it did not on any rank in the first backward "
                "pass of this DistributedDataParallel with static_graph=True.",
                "Pass find_unused_parameters=True in place of static_graph=True.",
            )
        self._average_all({n: p for n, p in parameters.items() if n in in_use}, ddp.process_group)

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
        setattr(self, private.REBUILD_BUCKETS, lambda: False)

    def prepare_for_backward(self, outputs: Any) -> None:
        self._on_backward()


class _Done:
    """The handle of a collective. The graph itself waits where the result is needed."""

    def wait(self, timeout: Any = None) -> bool:
        return True


def _managed(ddp: Any, named: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in named if name not in ddp.parameters_to_ignore}


def _store_grad(parameter: Any, grad: Tensor) -> None:
    if parameter.grad is None or parameter.grad.is_sparse:
        parameter.grad = grad
    else:
        parameter.grad.copy_(grad)


def _require_complete(due: _Due) -> None:
    if due.missing:
        more = f" and {len(due.missing) - 1} more" if due.missing[1:] else ""
        refuse(
            f"The backward pass makes no gradient for {due.missing[-1]}{more}, and "
            "DistributedDataParallel expects one for each parameter.",
            "Pass it find_unused_parameters=True, or static_graph=True if each rank always uses "
            "the same parameters.",
            due.where,
        )


def _refuse_replicate(*_: Any, **__: Any) -> None:
    refuse(
        "The step runs a model under replicate(), or makes a DistributedDataParallel.",
        "Wrap the model in DistributedDataParallel before the step.",
    )
