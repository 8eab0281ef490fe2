"""The functions that users call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch
from torch import fx

from amppass.capture import Host
from amppass.options import LossScale, MemoryBudget, Options
from amppass.pipeline import require_known_stages
from amppass.report import Comparison
from amppass.runtime.step import Step, compared, rewritten_graph

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

P = ParamSpec("P")
R = TypeVar("R")
GraphPass = Callable[[fx.GraphModule], Any]
Passes = Mapping[str, GraphPass | Sequence[GraphPass]]


@overload
def compile(
    fn: Callable[P, R],
    *,
    dtype: torch.dtype | None = ...,
    loss_scale: LossScale = ...,
    keep_fp32: Any = ...,
    skip_nonfinite: bool = ...,
    max_consecutive_skips: int | None = ...,
    retries: int = ...,
    accumulation_steps: int = ...,
    process_group: ProcessGroup | None = ...,
    backend: str = ...,
    mode: str | None = ...,
    options: dict[str, Any] | None = ...,
    passes: Passes | None = ...,
    audit: bool | int = ...,
    fallback: bool = ...,
    memory_budget: MemoryBudget = ...,
    fp8: bool = ...,
    compact_state: bool = ...,
) -> Step[P, R]: ...


@overload
def compile(
    fn: None = None,
    *,
    dtype: torch.dtype | None = ...,
    loss_scale: LossScale = ...,
    keep_fp32: Any = ...,
    skip_nonfinite: bool = ...,
    max_consecutive_skips: int | None = ...,
    retries: int = ...,
    accumulation_steps: int = ...,
    process_group: ProcessGroup | None = ...,
    backend: str = ...,
    mode: str | None = ...,
    options: dict[str, Any] | None = ...,
    passes: Passes | None = ...,
    audit: bool | int = ...,
    fallback: bool = ...,
    memory_budget: MemoryBudget = ...,
    fp8: bool = ...,
    compact_state: bool = ...,
) -> Callable[[Callable[P, R]], Step[P, R]]: ...


def compile(
    fn: Any = None,
    *,
    dtype: torch.dtype | None = None,
    loss_scale: LossScale = "auto",
    keep_fp32: Any = (),
    skip_nonfinite: bool = True,
    max_consecutive_skips: int | None = 1000,
    retries: int = 0,
    accumulation_steps: int = 1,
    process_group: ProcessGroup | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    passes: Passes | None = None,
    audit: bool | int = True,
    fallback: bool = False,
    memory_budget: MemoryBudget = None,
    fp8: bool = False,
    compact_state: bool = False,
) -> Any:
    """Compile an fp32 training step into one mixed-precision graph.

    Args:
        fn: The step. Leave it out to get a decorator.
        dtype: `torch.float16`, `torch.bfloat16`, or `torch.float32` for no casts. By default the
            device's autocast dtype.
        loss_scale: A `DynamicScale`, a fixed number or `None`. `"auto"` is dynamic for fp16 and
            none otherwise.
        keep_fp32: Modules, module classes, module name patterns or ATen ops that stay in fp32.
        skip_nonfinite: Withhold the update when a gradient is not finite.
        max_consecutive_skips: After more skips in a row, a call soon raises `AmpError`.
        retries: How often to run an overflowed batch again at the backed-off scale.
        accumulation_steps: Update on every N-th call, from the mean gradient of the N calls.
        process_group: Average gradients over this `torch.distributed` group.
        backend: `"inductor"`, or `"eager"` to run the rewritten graph op by op.
        mode: As in `torch.compile`.
        options: As in `torch.compile`.
        passes: Maps a key of `step.traces` to a function, or a list of them, that runs after that
            stage. It takes a `GraphModule`, and changes it or returns a new one.
        audit: Now and then, measure the 16-bit gradients against fp32 and repair those that are
            spoiled. An int audits every N-th call, and `False` never.
        fallback: Run a step that cannot be captured or compiled as plain PyTorch, with one warning.
        memory_budget: The most bytes that the step's tensors may hold at once, weights and
            optimizer state included. A float is a fraction of that peak without a budget.
            `"auto"` is what is free on the device, less a reserve.
        fp8: Run large matmuls in fp8.
        compact_state: Store the optimizer's large state tensors in 8 bits, and the master of a
            16-bit weight as that weight plus 8 bits.
    """
    checked = Options(
        dtype=dtype,
        loss_scale=loss_scale,
        keep_fp32=keep_fp32,
        skip_nonfinite=skip_nonfinite,
        max_consecutive_skips=max_consecutive_skips,
        retries=retries,
        accumulation_steps=accumulation_steps,
        process_group=process_group,
        backend=backend,
        mode=mode,
        options=options,
        passes=passes,
        audit=audit,
        fallback=fallback,
        memory_budget=memory_budget,
        fp8=fp8,
        compact_state=compact_state,
    )
    require_known_stages(checked)

    def decorate(function: Callable[P, R]) -> Step[P, R]:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"amppass.compile takes the step function, not {function!r}. Options go by "
                "keyword, as in @amppass.compile(dtype=torch.float16)."
            )
        return Step(function, checked)

    return decorate if fn is None else decorate(fn)


def rewrite(fn: Callable[..., Any], *args: Any, **options: Any) -> fx.GraphModule:
    """The graph that `compile(fn, **options)` would run for `fn(*args)`. Nothing is trained."""
    return rewritten_graph(compile(fn, **options), args)


def compare(step: Step[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Comparison:
    """Run `step(*args, **kwargs)` in fp32 and in mixed precision, and commit nothing.

    Returns a row for each parameter, the worst first: its `parameter` name, its gradient's
    `relative_error`, the share of it that is lost to `underflow`, and its `norm` in fp32.
    """
    if not isinstance(step, Step):
        raise TypeError(
            "amppass.compare takes a step that amppass.compile has returned, as in "
            f"compare(train_step, x, y), not a {type(step).__name__}"
        )
    return compared(step, args, kwargs)


def host(fn: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that a step calls, but that must run in plain Python.

    It runs after the graph, on real values, in order with the step's other effects. If the step
    computes with its result, it runs at its place instead. Outside a step it is called as usual.
    """
    if not callable(fn):
        raise TypeError(f"amppass.host takes a function, as in host(f)(x), not {type(fn).__name__}")
    return Host(fn)
