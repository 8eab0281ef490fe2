"""Sharded steps on CUDA: on NCCL with up to two GPUs, and on torch's fake group with any."""

import on_gpus
import pytest
import ranks
import torch
import torch.distributed as dist
from sharded_runs import Model, compiler, sharded, trainer
from support import BF16, nodes
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from gpu import simulator


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    count = min(torch.cuda.device_count(), 2)
    return ranks.launch(on_gpus, tmp_path_factory.mktemp("ranks"), count, device="cuda")


@pytest.mark.skipif(simulator.is_running(), reason="the simulated GPU has no NCCL")
@pytest.mark.parametrize("name", on_gpus.SCENARIOS)
def test_on_nccl(results, name):
    ranks.assert_passed(results, name)


@pytest.mark.slow
def test_the_compiled_step_sends_what_its_graph_does_in_that_order():
    names = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_reduce")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model, x = sharded(Model(), init_device_mesh("cuda", (2,))), torch.ones(4, 6).long().cuda()
        update = trainer(model)[0]
        update(x)
        step = compiler(dtype=BF16, backend="inductor", audit=False)(update)
        step(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step(x)
    finally:
        dist.destroy_process_group()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    events = [event.name for event in events if event.name.startswith("_c10d_functional::")]
    sent = [name for event in events for name in names if name in event]
    planned = sorted((node, name) for name in names for node in nodes(step.graph, name))
    assert sent == [name for _, name in planned]
