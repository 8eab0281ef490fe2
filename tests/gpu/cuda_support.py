"""What a call launches, from the profiler on a GPU and from the log on the simulated one."""

import torch

from gpu import simulator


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
