"""Hugging Face Accelerate, whose own mixed precision the step takes over.

Its `autocast` is ignored like any other, and gives the step its default dtype. Its `GradScaler` is
hidden from the trace, and its optimizer learns of a skip from the graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from amppass import ir
from amppass.capture.base import Rules, refuse
from amppass.capture.guards import Source
from amppass.capture.parts import Parts, Rule
from amppass.capture.replay import CallValues

DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16}
SKIP_FLAG = "_is_overflow"
_OPEN_LOADERS = "_dataloader_references_ref"
# A count of epochs changes long after all else has settled, which would cost one more trace.
_COUNTERS = [
    ("transformers.trainer_callback", "TrainerState"),
    ("lightning.pytorch.loops.progress", "_BaseProgress"),
    ("pytorch_lightning.loops.progress", "_BaseProgress"),
]


def unsupported_setting(accelerator: Any) -> str | None:
    """The setting of an `Accelerator` that amppass cannot serve, if it has one."""
    kind = accelerator.distributed_type.value
    if kind == "FSDP":
        plugin = accelerator.state.fsdp_plugin
        if not accelerator.is_fsdp2:
            return "FSDP1 (fsdp_version=1)"
        if "CPU" in type(plugin.cpu_offload).__name__:
            return "FSDP's cpu_offload"
    elif kind != "NO" and not kind.startswith("MULTI_"):
        return f"distributed_type={kind}"
    if accelerator.mixed_precision not in DTYPES:
        return f"mixed_precision={accelerator.mixed_precision!r}"
    sizes = (
        name
        for name in ("cp_size", "sp_size")
        if getattr(accelerator.parallelism_config, name, 1) > 1
    )
    return next((f"the {name} of parallelism_config" for name in sizes), None)


class Accelerate(Rule):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.scaler: torch.amp.GradScaler | None = None
        self._shortened: set[int] = set()
        # The optimizers that have updated in this call, each with the flag of the graph.
        self._flags: list[tuple[Any, torch.Tensor]] = []

    def register(self, rules: Rules) -> None:
        modules = ((sys.modules.get(module), name) for module, name in _COUNTERS)
        rules.counters = tuple(getattr(module, name) for module, name in modules if module)
        if accelerate := sys.modules.get("accelerate"):
            rules.objects[accelerate.Accelerator] = self._reach_accelerator
            rules.objects[accelerate.optimizer.AcceleratedOptimizer] = self._reach_optimizer
            rules.objects[accelerate.scheduler.AcceleratedScheduler] = self._reach_scheduler
            rules.objects[accelerate.state.GradientState] = self._reach_gradient_state

    def _reach_accelerator(self, accelerator: Any, source: Source) -> None:
        if setting := unsupported_setting(accelerator):
            refuse(
                f"{source.path} is set up with {setting}, which amppass cannot serve.",
                "Use one process, DDP or FSDP2, in fp32, fp16 or bf16.",
            )
        self._context.program.library_dtype = DTYPES[accelerator.mixed_precision]
        self._hide_scaler(accelerator)
        self._pretend(accelerator, "unscale_gradients", lambda *_, **__: None)
        self._walker.mention_on(accelerator, "gather_for_metrics")
        gather = functools.partial(self._gather, accelerator.gather_for_metrics, accelerator)
        self._pretend(accelerator, "gather_for_metrics", gather)

    def _gather(
        self, gather: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """It asks for the end of the data first, which matters only if there are rows to cut."""
        self._walker.reach_attribute(accelerator, "gradient_state")
        state = accelerator.gradient_state
        if state.remainder > 0:
            return gather(*args, **kwargs)
        loaders = getattr(state, _OPEN_LOADERS)
        self._pretend(state, _OPEN_LOADERS, [None])
        try:
            return gather(*args, **kwargs)
        finally:
            self._pretend(state, _OPEN_LOADERS, loaders)

    def _reach_optimizer(self, optimizer: Any, source: Source) -> None:
        self._hide_scaler(optimizer)
        self._walker.mention_on(optimizer, "step")
        step = functools.partial(self._step, optimizer.step, optimizer, source)
        self._pretend(optimizer, "step", step)

    def _reach_scheduler(self, scheduler: Any, source: Source) -> None:
        self._walker.mention_on(scheduler, "step")
        self._pretend(scheduler, "step", functools.partial(self._schedule, scheduler.step))

    def _reach_gradient_state(self, state: Any, source: Source) -> None:
        """Only the last of its loaders counts. Each one that is left early stays in the list."""
        if id(vars(state)) in self._shortened:  # all instances share one `__dict__`
            return
        self._shortened.add(id(vars(state)))
        access = f".{_OPEN_LOADERS}[-1]"
        held = self._context.guards.fetch(f"{source}{access}", source.path + access, source)
        last = self._context.reachable.visit(vars(state)[_OPEN_LOADERS][-1], held)
        self._pretend(state, _OPEN_LOADERS, [last])

    def _hide_scaler(self, holder: Any) -> None:
        if holder.scaler is not None and holder.scaler.is_enabled():
            self.scaler = holder.scaler
            self._pretend(holder, "scaler", None)

    def _pretend(self, holder: Any, name: str, value: Any) -> None:
        self._walker.override(self._walker.snapshots[id(vars(holder))], name, value)

    def _step(
        self, step: Callable[..., Any], optimizer: Any, source: Source, /, *args: Any, **kwargs: Any
    ) -> Any:
        result = step(*args, **kwargs)
        with self._context.paused():
            self._context.rules.accumulates_in_grad = True
            if not optimizer.gradient_state.sync_gradients:
                return result
            self._effects.add(_note_skip, self._templates.source(source), lambda call: call)
        with self._context.internal():
            node = self._context.program.scalar(False, torch.bool, torch.device("cpu"))
            ir.notes(node).is_skip = True
            self._flags.append((optimizer, flag := self._values.tensor(node)))
            self._pretend(optimizer, SKIP_FLAG, flag)
        return result

    def _schedule(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It takes the path of an applied update, which needs no branch: a skip withholds it."""
        with self._context.paused():
            for optimizer, _ in self._flags:
                self._pretend(optimizer, SKIP_FLAG, False)
        result = step(*args, **kwargs)
        with self._context.paused():
            for optimizer, flag in self._flags:
                self._pretend(optimizer, SKIP_FLAG, flag)
        return result


def _note_skip(optimizer: Any, call: CallValues) -> None:
    """The flag stays a tensor, so the host waits only if someone asks."""
    setattr(optimizer, SKIP_FLAG, False if call.skipped is None else call.skipped)
