"""The meshes of two dimensions, and a checkpoint from two ranks."""

import datetime
import functools
import sys
import time

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sharded_runs import (
    assert_follows,
    compiler,
    in_parallel,
    mesh_of,
    resumable,
    sharded,
    tokens,
    trainer,
    training,
)
from support import BF16, FP16, THOROUGH, assert_same, whole
from torch.distributed.device_mesh import DeviceMesh

import amppass

SCENARIOS = {}
scenario = ranks.registering(SCENARIOS)


@scenario
def hybrid_sharding(rank):
    make = functools.partial(sharded, mesh=mesh_of(2, 2, names=("replicate", "shard")))
    assert_follows(training(make, calls=2))


@scenario
def sharding_with_tensor_parallelism(rank):
    mesh = mesh_of(2, 2, names=("data", "tensor"))

    def make():
        return sharded(in_parallel(mesh["tensor"], layers=1), mesh["data"])

    run = training(make, functools.partial(tokens, rank=rank // 2), calls=2, clips=False)
    assert_follows(run)
    if THOROUGH:
        assert_follows(run, 0.005, dtype=FP16, loss_scale=256.0)
        assert_follows(run, 0.03, dtype=BF16, backend="inductor")


@scenario
def a_checkpoint_of_two_ranks_loads(rank):
    step, state = resumable()
    dcp.load(state, checkpoint_id=f"{sys.argv[1]}/checkpoint")
    for call in range(3, 5):
        step(tokens(call, rank=0))
    want = torch.load(f"{sys.argv[1]}/went_on_0.pt")
    assert_same((whole(state["model"].state_dict()), step.get_scale()), want, 1e-4)


@scenario
def masters_and_an_open_window_of_two_ranks_load(rank):
    step, state = resumable(torch.bfloat16, accumulation_steps=2)
    dcp.load(state, checkpoint_id=f"{sys.argv[1]}/in_16_bits")
    got, want = whole(step.state_dict()), torch.load(f"{sys.argv[1]}/in_16_bits/whole_0.pt")
    assert_same(got["masters"], want["masters"])
    assert_same(got["window"]["sums"], want["window"]["sums"])


@scenario
def a_refusal_on_one_rank_ends_the_others_within_the_timeout(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    update, _ = trainer(sharded(mesh=DeviceMesh.from_group(group, "cpu")))

    @compiler()
    def step(x):
        if rank == 3:
            torch.manual_seed(0)
        return update(x)

    start = time.monotonic()
    with pytest.raises(RuntimeError) as error:
        step(tokens(0))
    assert isinstance(error.value, amppass.CaptureError) == (rank == 3)
    assert time.monotonic() - start < 100
    dist.barrier()


if __name__ == "__main__":
    ranks.main(SCENARIOS)
