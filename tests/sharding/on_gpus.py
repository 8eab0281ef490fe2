"""FSDP2 on NCCL, with a process for each GPU. tests/gpu/test_nccl.py starts them."""

import functools

import ranks
import torch
from sharded_runs import (
    assert_follows,
    compiler,
    in_parallel,
    mesh_of,
    sharded,
    tokens,
    trainer,
    training,
)
from support import BF16, FP16

import amppass

SCENARIOS = {}
scenario = ranks.registering(SCENARIOS)


@scenario
def fp32_ends_with_the_weights_of_fully_shard(rank):
    assert_follows(training(sharded), 1e-4)


@scenario
def bf16_on_inductor_follows(rank):
    assert_follows(training(sharded), 0.03, dtype=BF16, backend="inductor")


@scenario
def tensor_parallelism(rank):
    make = functools.partial(in_parallel, mesh_of())
    assert_follows(training(make, functools.partial(tokens, rank=0), clips=False), 1e-4)


@scenario
def an_infinity_on_one_rank_skips_all(rank):
    scale = amppass.DynamicScale(64.0)
    step = compiler(dtype=FP16, backend="inductor", loss_scale=scale)(trainer(sharded())[0])
    for factor in (1.0, 1.0, 1.0 if rank else torch.inf):
        step(tokens(0), torch.tensor(factor))
    assert step.skipped and step.get_scale() == 32.0


if __name__ == "__main__":
    ranks.main(SCENARIOS)
