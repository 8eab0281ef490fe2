"""The options of a step, checked when they are given."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

from amppass import _torch

FP32 = torch.finfo(torch.float32)


def require(holds: bool, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool) and math.isfinite(value)


def is_count(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < 2**63


def require_scale(name: str, value: Any) -> None:
    fits = is_number(value) and FP32.tiny <= value <= FP32.max
    require(fits, name, value, "a positive number in the range of float32")


@dataclasses.dataclass(frozen=True)
class DynamicScale:
    """A loss scale that backs off on overflow and grows after a run of clean calls.

    This is only a description: each step that is given it keeps its own state.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**24
    hysteresis: int = 1

    def __post_init__(self) -> None:
        for name in ("init_scale", "min_scale", "max_scale"):
            require_scale(name, getattr(self, name))
        for name in ("growth_interval", "hysteresis"):
            count = getattr(self, name)
            require(is_count(count, 1), name, count, "a positive integer")
        growth, backoff = self.growth_factor, self.backoff_factor
        require(is_number(growth) and growth > 1, "growth_factor", growth, "above 1")
        require(is_number(backoff) and 0 < backoff < 1, "backoff_factor", backoff, "in (0, 1)")
        require(
            self.min_scale <= self.init_scale <= self.max_scale,
            "init_scale",
            self.init_scale,
            f"between min_scale ({self.min_scale:g}) and max_scale ({self.max_scale:g})",
        )


LossScale = DynamicScale | float | Literal["auto"] | None
MemoryBudget = int | float | Literal["auto"] | None


def is_aten_op(value: Any) -> bool:
    return isinstance(value, (_torch.OpOverload, type(torch.ops.aten.mm)))


def _is_keepable(value: Any) -> bool:
    is_module_class = isinstance(value, type) and issubclass(value, nn.Module)
    return is_module_class or isinstance(value, (nn.Module, str)) or is_aten_op(value)


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `amppass.compile`."""

    dtype: torch.dtype | None = None
    loss_scale: LossScale = "auto"
    keep_fp32: Any = ()
    skip_nonfinite: bool = True
    max_consecutive_skips: int | None = 1000
    retries: int = 0
    accumulation_steps: int = 1
    process_group: Any = None
    backend: str = "inductor"
    mode: str | None = None
    options: dict[str, Any] | None = None
    passes: Mapping[str, Any] | None = None
    audit: bool | int = True
    fallback: bool = False
    memory_budget: MemoryBudget = None
    fp8: bool = False
    compact_state: bool = False

    def __post_init__(self) -> None:
        dtypes = (None, torch.float16, torch.bfloat16, torch.float32)
        expected = "torch.float16, torch.bfloat16 or torch.float32"
        require(self.dtype in dtypes, "dtype", self.dtype, expected)
        self._check_keep_fp32()
        self._check_counts()
        self._check_scale()
        self._check_backend()
        self._check_passes()
        budget = self.memory_budget
        is_fraction = isinstance(budget, float) and 0 < budget <= 1
        is_known = budget is None or (isinstance(budget, str) and budget == "auto")
        expected = 'an int of bytes, a float in (0, 1], "auto" or None'
        require(is_known or is_count(budget, 1) or is_fraction, "memory_budget", budget, expected)
        for name in ("fp8", "compact_state", "fallback"):
            value = getattr(self, name)
            require(isinstance(value, bool), name, value, "True or False")
        if self.fallback and (self.accumulation_steps > 1 or self.process_group is not None):
            raise ValueError(
                "fallback cannot go with accumulation_steps or process_group: the plain step "
                "would update on every call, from its own gradient alone"
            )

    def _check_keep_fp32(self) -> None:
        given = self.keep_fp32
        single = _is_keepable(given) or not isinstance(given, Iterable)
        object.__setattr__(self, "keep_fp32", (given,) if single else tuple(given))
        for entry in self.keep_fp32:
            expected = "a module, a module class, a name pattern or an op such as torch.ops.aten.mm"
            require(_is_keepable(entry), "each entry of keep_fp32", entry, expected)

    def _check_counts(self) -> None:
        limit, steps, group = (
            self.max_consecutive_skips,
            self.accumulation_steps,
            self.process_group,
        )
        require(
            limit is None or is_count(limit, 0),
            "max_consecutive_skips",
            limit,
            "an integer of 0 or more, or None",
        )
        require(is_count(self.retries, 0), "retries", self.retries, "an integer of 0 or more")
        require(is_count(steps, 1), "accumulation_steps", steps, "a positive integer")
        audits = isinstance(self.audit, bool) or is_count(self.audit, 1)
        require(audits, "audit", self.audit, "True, False or a positive integer")
        if self.retries and steps > 1:
            raise ValueError(
                "retries cannot go with accumulation_steps: a window's earlier batches are gone"
            )
        is_group = group is None or isinstance(group, torch.distributed.ProcessGroup)
        require(is_group, "process_group", group, "a torch.distributed group that this rank is in")

    def _check_scale(self) -> None:
        scale, skips = self.loss_scale, self.skip_nonfinite
        if is_number(scale):
            require_scale("loss_scale", scale)
        else:
            known = scale in (None, "auto") or isinstance(scale, DynamicScale)
            require(known, "loss_scale", scale, '"auto", a DynamicScale, a number or None')
        require(isinstance(skips, bool), "skip_nonfinite", skips, "True or False")
        if self.dtype or scale != "auto":
            self.scale_for(self.dtype or torch.float32)

    def _check_backend(self) -> None:
        backend = self.backend
        require(backend in ("inductor", "eager"), "backend", backend, '"inductor" or "eager"')
        if self.mode is None and self.options is None:
            return
        if backend != "inductor":
            raise ValueError('mode and options are settings of Inductor: use backend="inductor"')
        require(isinstance(self.options, (dict, type(None))), "options", self.options, "a dict")
        try:
            _torch.inductor_config(self.mode, self.options)
        except RuntimeError as error:
            cause = str(error).split(", known options")[0]
            raise ValueError(f"{cause} (mode and options are those of torch.compile)") from None

    def _check_passes(self) -> None:
        given = {} if self.passes is None else self.passes
        require(isinstance(given, Mapping), "passes", given, 'a dict, such as {"cast": my_pass}')
        passes = {
            stage: tuple(each) if isinstance(each, (list, tuple)) else (each,)
            for stage, each in given.items()
        }
        for stage, functions in passes.items():
            expected = "a function that takes a GraphModule, or a list of them"
            require(all(map(callable, functions)), f"passes[{stage!r}]", given[stage], expected)
        object.__setattr__(self, "passes", passes)

    def scale_for(self, dtype: torch.dtype) -> DynamicScale | float | None:
        """`loss_scale`, with "auto" decided."""
        scale = self.loss_scale
        if isinstance(scale, str):
            scale = DynamicScale() if dtype == torch.float16 else None
        if isinstance(scale, DynamicScale) and not self.skip_nonfinite:
            raise ValueError(
                "skip_nonfinite=False cannot go with a dynamic loss scale, which finds its level "
                "by overflowing: give loss_scale a number or None"
            )
        if self.retries and not isinstance(scale, DynamicScale):
            raise ValueError(
                "retries needs a scale that can back off: pass loss_scale=DynamicScale()"
            )
        return scale
