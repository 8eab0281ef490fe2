"""What the card can do, and what a call launches: from the profiler, or the simulator's log."""

import pytest
import torch

from gpu import simulator

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
HAS_BF16, HAS_FP8 = CAPABILITY >= (8, 0), CAPABILITY >= (8, 9)
needs_sm80 = pytest.mark.skipif(
    not HAS_BF16, reason="flash and cuDNN attention need compute capability 8.0"
)
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="fp8 matmuls need compute capability 8.9")


def _events(step, batch):
    with torch.profiler.profile() as profile:
        step(*batch)
        torch.cuda.synchronize()
    return profile.events()


def kernels(step, batch):
    if not simulator.is_running():
        on_device = torch.autograd.DeviceType.CUDA
        return [event.name for event in _events(step, batch) if event.device_type == on_device]
    from gpu.simulator import stream

    stream.log.clear()
    step(*batch)
    return [launch.name for launch in stream.log for _ in range(launch.count)]


def graph_replays(step, batch):
    if not simulator.is_running():
        return sum(event.name == "cudaGraphLaunch" for event in _events(step, batch))
    from gpu.simulator import stream

    before = stream.replays.value
    step(*batch)
    return stream.replays.value - before
