"""`fully_shard`. While the step is traced, these hooks stand in for those of FSDP2.

Before a module's forward, its parameters are replaced by a `gather` of each, whose derivative is a
`scatter_sum`. When the gathered weights die and come back is left to the passes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amppass import _torch, ir
from amppass._torch import sharding
from amppass.capture.base import Restart, Rules, refuse
from amppass.capture.guards import Source
from amppass.capture.recording import TraceContext, Values
from amppass.capture.state import Walker

# By FSDP's group of parameters: the whole gradients that `set_requires_gradient_sync(False)` has
# kept on this rank, by their place in the group.
_unsynced: weakref.WeakKeyDictionary[Any, dict[int, Tensor]] = weakref.WeakKeyDictionary()
_Slot = tuple[nn.Module, str]


def reshard(modules: Iterable[Any]) -> None:
    """A plain evaluation leaves the root's weights gathered, and they would go stale."""
    for module in modules:
        if not all(group.is_sharded for group in sharding.fsdp_groups(module)):
            module.reshard()


def _unsynced_of(group: Any) -> dict[int, Tensor]:
    return _unsynced.setdefault(group, {})


def _settings(module: nn.Module) -> list[Any]:
    return [
        (
            sharding.fsdp_reshards(module, each),
            each.gradient_divide_factor,
            sharding.fsdp_unsupported(each),
        )
        for each in sharding.fsdp_groups(module)
    ]


@dataclasses.dataclass
class _Unit:
    """The modules of one call of `fully_shard`."""

    gathered: dict[_Slot, Tensor] = dataclasses.field(default_factory=dict)
    # Those that have yet to run on these gathered weights.
    waiting: set[nn.Module] = dataclasses.field(default_factory=set)


class Fsdp:
    def __init__(self, context: TraceContext, values: Values, walker: Walker) -> None:
        self._context, self._values, self._walker = context, values, walker
        self._units: dict[Any, _Unit] = {}
        self._sharded: dict[_Slot, Tensor] = {}
        # For each module that is running, what its slots held before.
        self._running: list[dict[_Slot, Tensor]] = []
        self._buckets = itertools.count(1)

    def register(self, rules: Rules) -> None:
        if not (states := sys.modules.get(sharding.FSDP_STATE_MODULE)):
            return
        from torch.distributed.fsdp import FSDPModule

        rules.objects[FSDPModule] = self._reach
        for name, hook in zip(sharding.FSDP_HOOKS, (self._before, self._after), strict=True):
            stand_in = _with_last_three(hook)
            rules.patches[states.FSDPState, name] = stand_in
            rules.substitutes[f"{states.__name__}.FSDPState.{name}"] = functools.partial(
                _with_last_three, hook
            )
        rules.patches |= {(FSDPModule, name): _nothing for name in ("unshard", "reshard")}
        # This comes before any other guard, and before the walk.
        guards, known = self._context.guards, self._context.history.sharded_modules
        guards.fetch(f"{guards.constant(reshard)}({guards.constant(known)})", "a sharded module")
        reshard(known)

    def _reach(self, module: nn.Module, source: Source) -> None:
        context, groups = self._context, sharding.fsdp_groups(module)
        guards, visit = context.guards, context.reachable.visit
        context.history.sharded_modules.add(module)
        if not all(group.is_sharded for group in groups):
            raise Restart
        settings = guards.converted(source, f"{guards.constant(_settings)}({source})")
        guards.require_equal(settings, _settings(module))
        for index, group in enumerate(groups):
            if feature := sharding.fsdp_unsupported(group):
                refuse(
                    f"{source.path} is sharded with {feature}, which amppass cannot compile.",
                    "Leave that out of fully_shard, or leave this step uncompiled.",
                    context.definition,
                )
            path = f"{source.path}.<FSDP {index}>"
            held = guards.fetch(f"{guards.constant(sharding.fsdp_groups)}({source})[{index}]", path)
            visit(group, held)
            self._walker.mention_on(group, "reduce_grads")
            table = guards.fetch(f"{guards.constant(_unsynced_of)}({held})", f"{path}.unsynced")
            context.history.concrete.add(table.path)
            visit(_unsynced_of(group), table)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        with self._context.paused():  # the walk does not see the names that this file mentions
            self._walker.mention_attributes(_torch.MEMBER_TABLES, in_program=False)
            state, device = sharding.fsdp_state(module), sharding.fsdp_device(module)
        unit, is_root = self._units.setdefault(state, _Unit()), not self._running
        if module not in unit.waiting:
            unit.gathered = self._gather_all(module, is_root)
            unit.waiting = set(sharding.fsdp_modules(module))
        unit.waiting.discard(module)
        self._running.append(self._swap(unit.gathered))
        if is_root and device.type != "cpu":
            return _torch.pytree.tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
        return args, kwargs

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        self._swap(self._running.pop())
        for unit in () if self._running else self._units.values():
            unit.waiting.clear()
        return output

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        """A checkpoint inside a sharded module runs its forward again, without the hooks."""
        gathered = {slot: x for unit in self._units.values() for slot, x in unit.gathered.items()}
        before, running, self._running = self._swap(gathered), self._running, [{}]
        try:
            yield
        finally:
            self._swap(before)
            self._running = running

    def _swap(self, tensors: dict[_Slot, Tensor]) -> dict[_Slot, Tensor]:
        before = {}
        with self._context.paused():
            for (module, name), tensor in tensors.items():
                table = vars(module)[_torch.PARAMETERS]
                before[module, name] = table[name]
                self._walker.snapshots[id(table)].install(name, tensor)
        return before

    def _gather_all(self, module: nn.Module, is_root: bool) -> dict[_Slot, Tensor]:
        gathered: dict[_Slot, Tensor] = {}
        policy, program = sharding.fsdp_policy(module), self._context.program
        if policy.param_dtype in ir.HALF_DTYPES:
            program.library_dtype = program.library_dtype or policy.param_dtype
        for group in sharding.fsdp_groups(module):
            reshards, bucket = sharding.fsdp_reshards(module, group), next(self._buckets)
            wire = policy.reduce_dtype or policy.param_dtype or torch.float32
            for index, shard in enumerate(sharding.fsdp_shards(group)):
                holder, name = slot = shard.slots[0]
                parameter = self._sharded.setdefault(slot, vars(holder)[_torch.PARAMETERS][name])
                exchange = _Exchange(
                    *(self._context, self._values, group, index, shard, parameter, bucket, wire),
                    reshards=not is_root if reshards is None else reshards,
                )
                gathered |= dict.fromkeys(shard.slots, _Gather.apply(parameter, exchange))
        return gathered


@dataclasses.dataclass
class _Exchange:
    """Both ways, for one parameter in one forward pass."""

    context: TraceContext
    values: Values
    group: Any
    index: int
    shard: sharding.Shard
    parameter: Any
    bucket: int
    wire: torch.dtype
    reshards: bool
    # Each backward pass over one forward has a bucket of its own.
    passes: int = 0

    def _emit(self, op: Any, tensor: Tensor, *rest: Any) -> Tensor:
        group = self.shard.group
        given = self.values.read(tensor), group.group_name, group.size(), self.shard.dim, *rest
        node = self.context.program.emit(op, *given)
        ir.notes(node).bucket, ir.notes(node).reshards = (self.bucket, self.passes), self.reshards
        return self.values.tensor(node)

    def gather(self) -> Tensor:
        with self.context.internal(ir.gather):
            whole, spec = (
                self._emit(ir.gather, self.parameter, self.shard.length),
                self.shard.gathered_spec,
            )
            return sharding.distributed(whole, spec) if spec else whole

    def scatter(self, gradient: Any) -> Tensor | None:
        shard, kept = self.shard, _unsynced_of(self.group)
        self.passes += 1
        if shard.gathered_spec:
            gradient = gradient.redistribute(placements=shard.gathered_spec.placements).to_local()
        if self.index in kept:
            gradient = kept.pop(self.index) + gradient
        if not self.group.reduce_grads:
            kept[self.index] = gradient
            return None
        count = shard.group.size() * (shard.replicas.size() if shard.replicas else 1)
        with self.context.internal():
            replicas = shard.replicas.group_name if shard.replicas else ""
            wire = torch.float64 if gradient.dtype == torch.float64 else self.wire
            total = self._emit(ir.scatter_sum, gradient, shard.group.rank(), replicas, wire)
        mean = total / (self.group.gradient_divide_factor or count)
        with self.context.paused():
            return sharding.distributed(mean, sharding.spec_of(self.parameter))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, exchange: _Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.gather()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, None]:
        return ctx.exchange.scatter(gradient), None


def _with_last_three(hook: Callable[..., Any], *_: Any) -> Callable[..., Any]:
    """FSDP's hook is a method, or a function around one."""
    return lambda *args: hook(*args[-3:])


def _nothing(*_: Any, **__: Any) -> None:
    """The passes decide when weights are gathered."""
