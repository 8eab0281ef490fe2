"""Where a step's time goes on a GPU, kernel by kernel."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

CALLS = 3


@dataclasses.dataclass
class Kernel:
    """The launches of one kernel in a step, and the time of all of them."""

    name: str
    launches: float
    milliseconds: float


def of_step(step: Callable[[], object]) -> list[Kernel]:
    """The slowest comes first. Copies and fills count as kernels."""
    with torch.profiler.profile() as profile:
        for _ in range(CALLS):
            step()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in kernels_in(profile):
        times[event.name].append(event.device_time_total / 1000)
    found = (Kernel(name, len(each) / CALLS, sum(each) / CALLS) for name, each in times.items())
    return sorted(found, key=lambda kernel: -kernel.milliseconds)


def kernels_in(profile: torch.profiler.profile) -> list[Any]:
    """The device's timeline also shows ranges, such as that of `optimizer.step`."""
    events = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return [event for event in events if not event.is_user_annotation]


def total(kernels: list[Kernel]) -> Kernel:
    launches, milliseconds = (
        sum(each.launches for each in kernels),
        sum(each.milliseconds for each in kernels),
    )
    return Kernel("all kernels", launches, milliseconds)


def table(kernels: list[Kernel], most: int) -> str:
    rows = [total(kernels), *kernels[:most]]
    return "\n".join(f"{k.milliseconds:10.3f} ms {k.launches:5.0f}x  {k.name:.150}" for k in rows)
