"""`fully_shard`. While the step is traced, these hooks stand in for those of FSDP2.

Before a module's forward, its parameters are replaced by a `gather` of each, whose derivative is a
`scatter_sum`. The module holds them for as long as it would under FSDP2. When their memory is
freed, and when they are gathered again, is left to the passes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from amppass import _torch, ir
from amppass._torch import sharding
from amppass.capture.base import Restart, Rules, refuse
from amppass.capture.guards import Source
from amppass.capture.parts import Parts, Rule
from amppass.capture.recording import TraceContext, Values
from amppass.capture.rules.fsdp_unsynced import add_to, take_over, unsynced_of

_GROUP_SETTINGS = (
    "reduce_grads",
    "all_reduce_grads",
    "reshard_after_backward",
    "gradient_divide_factor",
)
_Slot = tuple[nn.Module, str]
# These mean the lasting parameters, even while a module holds gathered ones.
_METHODS_ON_SHARDS = "zero_grad", "requires_grad_", "state_dict", "load_state_dict"


def _settle(modules: Iterable[Any]) -> bool:
    """Take over from plain calls, and return whether they have left anything.

    An evaluation leaves the root's weights gathered, and they would go stale.
    """
    groups = [group for module in modules for group in sharding.fsdp_groups(module)]
    return sum(sharding.fsdp_reshard(group) + take_over(group) for group in groups) > 0


def _settings(module: nn.Module) -> list[Any]:
    return [
        (sharding.fsdp_reshards(module, each), sharding.fsdp_unsupported(module, each))
        for each in sharding.fsdp_groups(module)
    ]


@dataclasses.dataclass(eq=False)
class _Unit:
    """The modules of one call of `fully_shard`."""

    module: nn.Module
    # The unit around it that the step has called.
    root: _Unit | None = None
    gathered: dict[_Slot, Tensor] = dataclasses.field(default_factory=dict)
    # Those that have yet to run on these gathered weights.
    waiting: set[nn.Module] = dataclasses.field(default_factory=set)
    # `unshard()` has gathered them, and no forward pass has begun on them.
    is_prefetched: bool = False

    def reshards(self, group: Any) -> bool:
        setting = sharding.fsdp_reshards(self.module, group)
        return self.root is not None if setting is None else setting


class Fsdp(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._units: dict[Any, _Unit] = {}
        self._sharded: dict[_Slot, Tensor] = {}
        # For each module that is running, its unit and what its slots held before.
        self._running: list[tuple[_Unit, dict[_Slot, Tensor]]] = []
        self._buckets = itertools.count(1)
        # During a backward pass: the last gradient of each group that it has come to.
        self._scattered: dict[Any, _Exchange] | None = None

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
        rules.patches[FSDPModule, "unshard"] = self._unshard
        rules.patches[FSDPModule, "reshard"] = self._reshard
        if torch.distributed.is_initialized():
            rules.patches |= {(nn.Module, name): self._on_shards for name in _METHODS_ON_SHARDS}
        # This comes before any other guard, and before the walk.
        guards, known = self._context.guards, self._context.history.sharded_modules
        guards.fetch(f"{guards.constant(_settle)}({guards.constant(known)})", "a sharded module")
        _settle(known)

    def _reach(self, module: nn.Module, source: Source) -> None:
        context, groups = self._context, sharding.fsdp_groups(module)
        guards, visit = context.guards, context.reachable.visit
        context.history.sharded_modules.add(module)
        if _settle([module]):
            raise Restart
        settings = guards.converted(source, f"{guards.constant(_settings)}({source})")
        guards.require_equal(settings, _settings(module))
        _require_supported(module, source.path, context.definition)
        for index, group in enumerate(groups):
            path, tables = f"{source.path}.<FSDP {index}>", unsynced_of(group)
            held = guards.fetch(f"{guards.constant(sharding.fsdp_groups)}({source})[{index}]", path)
            visit(group, held)
            for name in _GROUP_SETTINGS:
                self._walker.mention_on(group, name)
            for name, table in tables._asdict().items():
                fetch = f"{guards.constant(unsynced_of)}({held}).{name}"
                context.history.concrete.add(f"{path}.{name}")
                visit(table, guards.fetch(fetch, f"{path}.{name}"))

    def _unit_of(self, module: nn.Module) -> _Unit:
        with self._context.paused():  # the walk does not see the names that this file mentions
            self._walker.mention_attributes(_torch.MEMBER_TABLES, in_program=False)
            return self._units.setdefault(sharding.fsdp_state(module), _Unit(module))

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unit, is_outermost = self._unit_of(module), not self._running and self._scattered is None
        with self._context.paused():
            device = sharding.fsdp_device(module)
            for inner in filter(sharding.is_fsdp, module.modules()) if is_outermost else ():
                if (each := self._unit_of(inner)) is not unit:
                    each.root = unit.root or unit
        if module not in unit.waiting:
            if not unit.is_prefetched:
                self._gather_all(unit)
            unit.waiting, unit.is_prefetched = set(sharding.fsdp_modules(module)), False
        unit.waiting.discard(module)
        self._running.append((unit, self._swap(unit.gathered)))
        if is_outermost and device.type != "cpu":
            return _torch.pytree.tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
        return args, kwargs

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        unit, before = self._running.pop()
        if self._scattered is not None or any(unit is each for each, _ in self._running):
            self._swap(before)
            return output
        unfinished = [each for each in self._units.values() if each.waiting]
        for each in [unit] * (not unit.waiting) + unfinished * (not self._running):
            each.waiting.clear()
            if any(map(each.reshards, sharding.fsdp_groups(each.module))):
                self._put_back_shards(each)
        return output

    def _unshard(self, _: Any, module: nn.Module, async_op: bool = False) -> Any:
        from torch.distributed.fsdp import UnshardHandle

        unit = self._unit_of(module)
        if not any(_held_in(slot) is whole for slot, whole in unit.gathered.items()):
            self._gather_all(unit)
            self._swap(unit.gathered)
            unit.is_prefetched = True
        return UnshardHandle() if async_op else None

    def _reshard(self, _: Any, module: nn.Module) -> None:
        unit = self._unit_of(module)
        if self._scattered is None and not any(unit is each for each, _ in self._running):
            self._put_back_shards(unit)

    def _put_back_shards(self, unit: _Unit) -> None:
        self._swap({slot: self._sharded[slot] for slot in unit.gathered})
        unit.is_prefetched = False

    def _on_shards(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._swap(self._sharded)
        try:
            return method(*args, **kwargs)
        finally:
            self._swap(before)

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        """A checkpoint inside a sharded module runs its forward again, without the hooks."""
        gathered = {slot: x for unit in self._units.values() for slot, x in unit.gathered.items()}
        before, self._scattered = self._swap(gathered), {}
        try:
            yield
        finally:
            self._swap(before)
            for unit, group in self._groups_in_backward():
                if group.reshard_after_backward:
                    self._put_back_shards(unit)
            self._scattered = None

    def _groups_in_backward(self) -> list[tuple[_Unit, Any]]:
        """All groups of each model that the backward pass has come to, used or not."""
        roots = {each.unit.root or each.unit for each in (self._scattered or {}).values()}
        units = [unit for unit in self._units.values() if (unit.root or unit) in roots]
        return [(unit, group) for unit in units for group in sharding.fsdp_groups(unit.module)]

    def late_gradients(self) -> dict[Tensor, Tensor]:
        """By parameter: what earlier passes have held back, and this one has not added to."""
        found = {}
        for unit, group in self._groups_in_backward():
            wholes, shards = unsynced_of(group)
            if group.reduce_grads and (wholes or (shards and group.all_reduce_grads)):
                last = (self._scattered or {}).get(group)
                bucket, passes = (last.bucket, last.passes) if last else (next(self._buckets), 0)
                for exchange in self._exchanges(unit, group, bucket):
                    exchange.passes = passes
                    if (gradient := exchange.reduce()) is not None:
                        found[exchange.parameter] = gradient
        return found

    def _swap(self, tensors: dict[_Slot, Tensor]) -> dict[_Slot, Tensor]:
        before = {}
        with self._context.paused():
            for (module, name), tensor in tensors.items():
                table = vars(module)[_torch.PARAMETERS]
                before[module, name] = table[name]
                self._walker.snapshots[id(table)].install(name, tensor)
        return before

    def _gather_all(self, unit: _Unit) -> None:
        policy, program = sharding.fsdp_policy(unit.module), self._context.program
        _require_supported(unit.module, "This model")  # the step may have called a setter
        if policy.param_dtype in ir.HALF_DTYPES:
            program.library_dtype = program.library_dtype or policy.param_dtype
        unit.gathered = {}
        for group in sharding.fsdp_groups(unit.module):
            for exchange in self._exchanges(unit, group, next(self._buckets)):
                with torch.enable_grad():  # the weight may outlast a `no_grad` block
                    whole = _Gather.apply(exchange.parameter, exchange, self._note_scatter)
                unit.gathered |= dict.fromkeys(exchange.shard.slots, whole)

    def _exchanges(self, unit: _Unit, group: Any, bucket: int) -> Iterator[_Exchange]:
        for index, shard in enumerate(sharding.fsdp_shards(group)):
            held = [self._sharded.setdefault(slot, _held_in(slot)) for slot in shard.slots]
            yield _Exchange(self._context, self._values, unit, group, index, shard, held[0], bucket)

    def _note_scatter(self, exchange: _Exchange) -> None:
        if self._scattered is not None:
            self._scattered[exchange.group] = exchange


def _held_in(slot: _Slot) -> Tensor:
    module, name = slot
    return vars(module)[_torch.PARAMETERS][name]


def _require_supported(module: nn.Module, subject: str, where: str | None = None) -> None:
    for group in sharding.fsdp_groups(module):
        if feature := sharding.fsdp_unsupported(module, group):
            refuse(
                f"{subject} is sharded with {feature}, which amppass cannot compile.",
                "Leave that out, or leave this step uncompiled.",
                where,
            )


@dataclasses.dataclass
class _Exchange:
    """Both ways, for one parameter in one forward pass."""

    context: TraceContext
    values: Values
    unit: _Unit
    group: Any
    index: int
    shard: sharding.Shard
    parameter: Any
    bucket: int
    # Each backward pass over one forward has a bucket of its own.
    passes: int = 0

    def _emit(self, op: Any, tensor: Tensor, *rest: Any) -> Tensor:
        group = self.shard.group
        given = self.values.read(tensor), group.group_name, group.size(), self.shard.dim, *rest
        node = self.context.program.emit(op, *given)
        notes = ir.notes(node)
        notes.bucket, notes.place = (self.bucket, self.passes), self.index
        if op is ir.scatter_sum:  # also one that follows the engine, to share a bucket
            notes.phase = "backward"
        notes.reshards = self.unit.reshards(self.group)
        return self.values.tensor(node)

    def gather(self) -> Tensor:
        with self.context.internal(ir.gather):
            whole, spec = (
                self._emit(ir.gather, self.parameter, self.shard.length),
                self.shard.gathered_spec,
            )
            return sharding.distributed(whole, spec) if spec else whole

    def scatter(self, gradient: Any) -> Tensor | None:
        self.passes += 1
        if spec := self.shard.gathered_spec:
            gradient = gradient.redistribute(placements=spec.placements).to_local()
        add_to(unsynced_of(self.group).wholes, self.index, gradient)
        return self.reduce() if self.group.reduce_grads else None

    def reduce(self) -> Tensor | None:
        """What is due for `.grad`, of all that has been held back."""
        wholes, shards = unsynced_of(self.group)
        if self.index in wholes:
            add_to(shards, self.index, self._mean(wholes.pop(self.index)))
        if self.index not in shards or (self.shard.replicas and not self.group.all_reduce_grads):
            return None
        mean = shards.pop(self.index)
        with self.context.paused():
            return sharding.distributed(mean, sharding.spec_of(self.parameter))

    def _mean(self, whole: Tensor) -> Tensor:
        shard = self.shard
        count = shard.group.size() * (shard.replicas.size() if shard.replicas else 1)
        with self.context.internal():
            policy = sharding.fsdp_policy(self.unit.module)
            wire = policy.reduce_dtype or policy.param_dtype or torch.float32
            wire = torch.float64 if whole.dtype == torch.float64 else wire
            replicas = shard.replicas.group_name if shard.replicas else ""
            total = self._emit(ir.scatter_sum, whole, shard.group.rank(), replicas, wire)
        return total / (self.group.gradient_divide_factor or count)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, exchange: _Exchange, note: Callable[[_Exchange], None]
    ) -> Tensor:
        ctx.exchange, ctx.note = exchange, note
        return exchange.gather()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, None, None]:
        ctx.note(ctx.exchange)
        return ctx.exchange.scatter(gradient), None, None


def _with_last_three(hook: Callable[..., Any], *_: Any) -> Callable[..., Any]:
    """FSDP's hook is a method, or a function around one."""
    return lambda *args: hook(*args[-3:])
