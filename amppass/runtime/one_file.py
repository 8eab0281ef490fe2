"""A step's state for a library that has one rank write it to a file, and every rank read that."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from amppass import _torch
from amppass._torch.sharding import is_dtensor
from amppass.runtime.ranks import gather_texts


def is_asked_by_accelerate() -> bool:
    """For a method of the step. Accelerate has no hook around the objects that it saves."""
    return sys._getframe(2).f_globals.get("__name__") == "accelerate.checkpointing"


def of_all_ranks(
    saved: dict[str, Any], groups: Iterable[str], device: torch.device
) -> dict[str, Any]:
    """The dict with whole tensors, which loads on any rank of any number.

    All ranks must call this if weights are sharded or a window is open. Only the first rank of each
    machine gets the whole tensors, since no other writes.
    """
    window = saved["window"]
    for name in groups if window["position"] else ():
        window = _mean_window(window, _torch.process_group(name), device)
    masters = _gathered(saved["masters"])
    return saved | {"masters": masters, "window": window | {"sums": _gathered(window["sums"])}}


def _gathered(table: Mapping[str, Any]) -> dict[str, Tensor]:
    gathered = dict(table)
    for name in sorted(name for name in table if is_dtensor(table[name])):
        part = table[name]
        whole = part.to(part.device_mesh.device_type).full_tensor()
        if dist.get_rank() == 0 or os.environ.get("LOCAL_RANK", "0") == "0":
            gathered[name] = whole.cpu()
    return gathered


def _mean_window(window: dict[str, Any], group: Any, device: torch.device) -> dict[str, Any]:
    """The window ends in a mean over the ranks, so each may go on from the mean so far."""
    sums = dict(window["sums"])
    own = {n: (x.shape, str(x.dtype)) for n, x in sums.items() if not is_dtensor(x)}
    parts = list(map(json.loads, gather_texts(json.dumps(window | {"sums": own}), group, device)))
    for name, (shape, dtype) in sorted(
        {name: kind for part in parts for name, kind in part["sums"].items()}.items()
    ):
        if name not in sums:  # only other ranks have used this parameter
            sums[name] = torch.zeros(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))
        sums[name] = (sums[name].to(device) / len(parts)).contiguous()
        dist.all_reduce(sums[name], group=group)
    flags = {flag: all(part[flag] for part in parts) for flag in ("finite", "fits")}
    loss_sum = sum(part["loss_sum"] for part in parts) / len(parts)
    return window | flags | {"loss_sum": loss_sum, "sums": sums}
