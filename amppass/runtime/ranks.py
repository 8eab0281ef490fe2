"""Gives all ranks the same precision plan."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import torch

from amppass import _torch
from amppass.ir import PrecisionPlan


def shared_plan(plan: PrecisionPlan, groups: Iterable[str], device: torch.device) -> PrecisionPlan:
    """With the repairs of every rank. All must call this at the same point."""
    for name in groups:
        texts = gather_texts(json.dumps(plan.as_data()), _torch.process_group(name), device)
        shared = PrecisionPlan.from_data(entry for text in texts for entry in json.loads(text))
        plan = dataclasses.replace(plan, repairs=shared.repairs)
    return plan


def gather_texts(text: str, group: Any, device: torch.device) -> list[str]:
    """Each rank's text, padded with spaces.

    `all_gather_object` would send from the current CUDA device, which may be another rank's.
    """
    data = text.encode()
    longest = torch.tensor([len(data)], device=device)
    torch.distributed.all_reduce(longest, torch.distributed.ReduceOp.MAX, group)
    mine = torch.tensor(list(data.ljust(int(longest))), dtype=torch.uint8, device=device)
    gathered = [torch.empty_like(mine) for _ in range(group.size())]
    torch.distributed.all_gather(gathered, mine, group)
    return [bytes(each.tolist()).decode() for each in gathered]
