"""The private parts of `DistributedDataParallel`."""

from __future__ import annotations

import weakref
from typing import Any

REBUILD_BUCKETS = "_rebuild_buckets"
# `replicate` calls these from a hook, in place of the wrapper's `forward`.
REPLICATE_CALLS = "__init__", "_pre_forward"
_HOOK = "a communication hook"


def unsupported(ddp: Any) -> str | None:
    """The feature of this wrapper that amppass cannot serve. It is cheap enough for each call."""
    held = vars(ddp)
    found = {
        "delay_all_reduce_named_params": held["_delay_all_reduce_params"],
        "its own mixed_precision": held["mixed_precision"],
        _HOOK: held.get("_comm_hooks"),
        "a communication hook for buffers": held.get("buffer_hook"),
        "Join": held["_join_config"].enable,
        "Dynamo's python_reducer": held["_use_python_reducer"],
        "require_manual_backward_finalization": held.get("_require_manual_backward_finalization"),
    }
    return next((name for name, is_used in found.items() if is_used), None)


def unsupported_from_the_start(ddp: Any) -> str | None:
    """The same for features that are set up before the first backward pass, and slow to find."""
    if any(hasattr(p, "_in_backward_optimizers") for p in ddp._module_parameters):
        return "an optimizer that runs in the backward pass"
    if any(hasattr(p, "_st_info") for p in ddp._module_parameters):
        return "tensor parallelism"
    return _HOOK if ddp._get_ddp_logging_data().get("comm_hook") else None


def reduced_parameters(ddp: Any) -> list[Any]:
    """Those that were trainable when the wrapper was made."""
    trainable = [p for p in ddp._module_parameters if p.requires_grad]
    if len(trainable) >= ddp._get_ddp_logging_data()["num_parameter_tensors"]:
        return trainable
    return [p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def reducer_for_later(ddp: Any) -> Any:
    """The reducer that the wrapper is to hold after a trace.

    With `static_graph=True` it counts its hooks in its first backward pass, and would take the
    trace for that. So one that is still new is unhooked, and a plain call makes another.
    """
    is_new = ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued
    if is_new and not isinstance(ddp.reducer, _Unhooked):
        ddp.reducer._remove_autograd_hooks()
        return _Unhooked(ddp)
    return ddp.reducer


class _Unhooked:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.ref(ddp)
        self._get_zeros_like_grad_buckets = ddp.reducer._get_zeros_like_grad_buckets

    def __getattr__(self, name: str) -> Any:
        ddp: Any = self._ddp()
        ddp.__setstate__(dict(vars(ddp)))  # as after a copy, which sends nothing
        return getattr(ddp.reducer, name)
